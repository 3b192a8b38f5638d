"""A tool's rate as a limit on the server: one slot, which decays at that rate.

More slots would let a burst through on top of the rate. The limit is read before each request for
the slot, as a request that Prefect denies starts the slot's decay anew.
"""

import hashlib
import math
import re
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from toolsched.backends.prefect.channel import AnswerLost
from toolsched.backends.prefect.declared_rates import declare
from toolsched.backends.prefect.limits import LIMITS_PATH, REFUSED, ServerLimit
from toolsched.backends.prefect.request_queue import Priority
from toolsched.backends.prefect.server import Server
from toolsched.runtime.protocols import RateStatus
from toolsched.values.text import utf8

_SOONEST = 0.02
_DECLARE_SECONDS = 60

# For each rate, the limit's id and decay that it has let stand, and until when.
_let_stand: dict["ServerRate", tuple[str, float, float]] = {}


def rate_limit_name(tool: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", tool)[:100]
    suffix = "" if plain == tool else f"_{hashlib.sha256(utf8(tool)).hexdigest()[:8]}"
    return f"toolsched-rate:{plain}{suffix}"


@dataclass(frozen=True)
class ServerRate:
    """A `RateLimit`. `per_second` is the limit's rate, unless an operator has edited that."""

    server: Server
    name: str
    per_second: float

    def look(self) -> Future[RateStatus]:
        return self.server.start(self._look())

    def take(self) -> Future[RateStatus]:
        return self.server.start(self._take())

    async def _look(self) -> RateStatus:
        channel, limits = self.server.channel, self.server.limits
        while not (limit := await limits.find(self.name, Priority.LEASE)):
            body = {"name": self.name, "limit": 1, "slot_decay_per_second": self.per_second}
            path, made_by_another = f"{LIMITS_PATH}/", [HTTPStatus.CONFLICT]
            await channel.request(
                "POST", path, body, priority=Priority.LEASE, expect=made_by_another
            )
        if self._should_declare(limit):
            found = limit.slot_decay_per_second
            if await declare(channel, limit, self.per_second):
                limit.slot_decay_per_second = self.per_second
            # While two versions of the code run, the slower rate holds: the faster one is declared
            # again only after a while, and the slower one at once.
            stands = min(found, limit.slot_decay_per_second)
            _let_stand[self] = limit.id, stands, time.monotonic() + _DECLARE_SECONDS
        return _status(limit)

    def _should_declare(self, limit: ServerLimit) -> bool:
        id_, stands, until = _let_stand.get(self, ("", 0, 0))
        if id_ != limit.id:
            return True
        decay = limit.slot_decay_per_second
        return decay != self.per_second and (decay != stands or time.monotonic() > until)

    async def _take(self) -> RateStatus:
        status = await self._look()
        if not status.is_free:
            return status
        body = {"names": [self.name], "slots": 1, "mode": "rate_limit"}
        ask = partial(self.server.channel.request, priority=Priority.LEASE, only_once=True)
        try:
            answer = await ask("POST", f"{LIMITS_PATH}/increment", body, expect=REFUSED)
        except AnswerLost:
            return RateStatus(False, _SOONEST)
        return status if answer.is_success else RateStatus(False, _SOONEST)


def _status(limit: ServerLimit) -> RateStatus:
    if not limit.active:  # an operator has switched it off
        return RateStatus(True, 0)
    if not (limit.slot_decay_per_second and limit.limit):  # or has stopped the tool
        return RateStatus(False, math.inf)
    interval, free = 1 / limit.slot_decay_per_second, limit.limit - limit.active_slots
    if free > 0:
        return RateStatus(True, interval if free == 1 else 0)
    # The server's clock may differ from this one, so it is trusted only within the interval.
    left = limit.updated.timestamp() + interval - time.time()
    return RateStatus(False, max(min(left, interval), interval / 10, _SOONEST))

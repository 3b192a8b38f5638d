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
from datetime import datetime
from functools import partial
from http import HTTPStatus
from typing import Any

from toolsched.backends.prefect.channel import AnswerLost
from toolsched.backends.prefect.limits import LIMITS_PATH
from toolsched.backends.prefect.request_queue import Priority
from toolsched.backends.prefect.server import Server
from toolsched.runtime.protocols import RateStatus
from toolsched.values.text import utf8

_REFUSED = (422, 423)  # it has no slots or no decay; its slots are taken
_SOONEST = 0.02


def rate_limit_name(tool: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", tool)[:100]
    suffix = "" if plain == tool else f"_{hashlib.sha256(utf8(tool)).hexdigest()[:8]}"
    return f"toolsched-rate:{plain}{suffix}"


@dataclass(frozen=True)
class ServerRate:
    """A `RateLimit`. `per_second` only makes a missing limit: one that exists is the operator's."""

    server: Server
    name: str
    per_second: float

    def look(self) -> Future[RateStatus]:
        return self.server.start(self._look())

    def take(self) -> Future[RateStatus]:
        return self.server.start(self._take())

    async def _look(self) -> RateStatus:
        ask = partial(self.server.channel.request, priority=Priority.LEASE)
        path = f"{LIMITS_PATH}/{self.name}"
        found = await ask("GET", path, expect=[HTTPStatus.NOT_FOUND])
        if found.status_code == HTTPStatus.NOT_FOUND:
            body = {"name": self.name, "limit": 1, "slot_decay_per_second": self.per_second}
            await ask("POST", f"{LIMITS_PATH}/", body, expect=[HTTPStatus.CONFLICT])
            found = await ask("GET", path)
        return _status(found.json())

    async def _take(self) -> RateStatus:
        status = await self._look()
        if not status.is_free:
            return status
        body = {"names": [self.name], "slots": 1, "mode": "rate_limit"}
        ask = partial(self.server.channel.request, priority=Priority.LEASE, only_once=True)
        try:
            answer = await ask("POST", f"{LIMITS_PATH}/increment", body, expect=_REFUSED)
        except AnswerLost:
            return RateStatus(False, _SOONEST)
        return status if answer.is_success else RateStatus(False, _SOONEST)


def _status(limit: dict[str, Any]) -> RateStatus:
    if not limit["active"]:  # an operator has switched it off
        return RateStatus(True, 0)
    if not (limit["slot_decay_per_second"] and limit["limit"]):  # or has stopped the tool
        return RateStatus(False, math.inf)
    interval, free = 1 / limit["slot_decay_per_second"], limit["limit"] - limit["active_slots"]
    if free > 0:
        return RateStatus(True, interval if free == 1 else 0)
    # The server's clock may differ from this one, so it is trusted only within the interval.
    left = datetime.fromisoformat(limit["updated"]).timestamp() + interval - time.time()
    return RateStatus(False, max(min(left, interval), interval / 10, _SOONEST))

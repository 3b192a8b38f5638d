"""Keeps a tool's attempts to its rate, for every batch, thread and event loop of the process.

Attempts are spaced evenly, so no stretch of time holds more than its share. One call at a time has
the token, from `take` until `start`, and the next interval counts from that start. A call that is
refused waits in line. Only the first in line watches the clock, and asks any server.
"""

import math
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, field

from toolsched.core.calls import Outcome
from toolsched.core.errors import ServerError
from toolsched.runtime.job import Refused
from toolsched.runtime.protocols import RateLimit, RateStatus
from toolsched.threads import clear_after_fork, new_future, wait_done

_TURN_SECONDS = 0.25  # how long others wait for a call that is slow to use its turn
_LOOK_SECONDS = 2  # how soon a wait notices that an operator has changed the limit


@dataclass(eq=False)
class _RateQueue:
    lock: threading.Lock = field(default_factory=threading.Lock)
    waiting: OrderedDict["Throttle", Future[None]] = field(default_factory=OrderedDict)
    holder: "Throttle | None" = None
    free_at: float = -math.inf  # when there may be a token, or when the holder's goes stale
    called_at: float = -math.inf  # when one last left the line, to be admitted again

    def opens_at(self) -> float:
        return max(self.free_at, self.called_at + _TURN_SECONDS)

    def hand_to(self, holder: "Throttle | None", seconds: float) -> None:
        self.holder, self.free_at, self.called_at = holder, time.monotonic() + seconds, -math.inf
        self.wake_the_first()

    def wake_the_first(self) -> None:
        if (bell := next(iter(self.waiting.values()), None)) and not bell.done():
            bell.set_result(None)


_lines: dict[object, _RateQueue] = {}
clear_after_fork(_lines)


class Throttle:
    """One call's dealings with its tool's rate. Without a `limit`, that is the process's alone."""

    def __init__(self, tool: str, per_second: float, limit: RateLimit | None) -> None:
        self._line = _lines.setdefault(limit or (tool, per_second), _RateQueue())
        self._limit = limit
        self._interval = 1 / per_second
        self._has_had_a_turn = False

    async def take(self) -> bool:
        """Try for the token. However the call goes on, `start` or `leave` must follow."""
        line = self._line
        with line.lock:
            now = time.monotonic()
            is_next = self._has_had_a_turn or (not line.waiting and now >= line.opens_at())
            if not is_next or now < line.free_at:
                return False
            line.hand_to(self, math.inf)
            self._has_had_a_turn = True
        if self._limit:
            status = await _answer(self._limit.take())
            if not status.is_free:
                with line.lock:
                    line.hand_to(None, self._capped(status.seconds))
                return False
            self._interval = status.seconds
        with line.lock:
            line.hand_to(self, max(_TURN_SECONDS, self._interval / 4))
        return True

    def start(self) -> bool:
        """Spend the token on an attempt that starts now, unless the call has none or a stale one.

        Other processes count from when it was taken, so a late start could crowd theirs.
        """
        line = self._line
        with line.lock:
            if line.holder is not self or (self._limit and time.monotonic() > line.free_at):
                return False
            line.hand_to(None, self._capped(self._interval))
        self._has_had_a_turn = False
        return True

    async def wait(self) -> None:
        """Wait in line until a token is likely. A call that has lost its turn goes to the front."""
        line = self._line
        with line.lock:
            line.waiting[self] = new_future()
            line.waiting.move_to_end(self, last=not self._has_had_a_turn)
        try:
            await self._reach_the_front()
            while self._limit and not (status := await _answer(self._limit.look())).is_free:
                with line.lock:
                    if time.monotonic() >= line.free_at:  # or a call has taken the token meanwhile
                        line.hand_to(None, self._capped(status.seconds))
                await self._reach_the_front()
            self._has_had_a_turn = True
        finally:
            with line.lock:
                del line.waiting[self]
                line.called_at = time.monotonic() if self._has_had_a_turn else line.called_at
                line.wake_the_first()

    def leave(self) -> None:
        """The call will make no more attempts."""
        with self._line.lock:
            if self._line.holder is self:
                self._line.hand_to(None, 0)

    async def _reach_the_front(self) -> None:
        line = self._line
        while True:
            with line.lock:
                is_first = next(iter(line.waiting)) is self
                left = line.opens_at() - time.monotonic() if is_first else math.inf
                bell = line.waiting[self] = new_future()
            if left <= 0:
                return
            await wait_done(bell, None if left == math.inf else left)

    def _capped(self, seconds: float) -> float:
        return min(seconds, _LOOK_SECONDS) if self._limit else seconds


async def _answer(asked: Future[RateStatus]) -> RateStatus:
    await wait_done(asked)
    try:
        return asked.result()
    except ServerError as error:
        raise Refused(Outcome.skipped(f"its rate limit could not be checked: {error}")) from None

"""Decides which request goes to the server next, and how many are in flight.

On SQLite, requests that overlap fail each other, and the same work takes many times as long. A
database server, or one that is far away, gains from some overlap. So the width starts at one,
grows slowly while requests queue and succeed, and falls back at the first sign of a clash.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import IntEnum

_WIDEST = 4
_WIDEN_AFTER = 100


class Priority(IntEnum):
    """What has begun goes first, so that an overloaded server still finishes conversations."""

    HOLDER = 0  # of a lease, or halfway to one
    LEASE = 1
    START = 2
    RECORD = 3


# So that none starves, each gets a turn this often. Records cost the server many times their
# request, and while it works at them on SQLite, most other writes fail.
_SECONDS_WITHOUT_A_TURN = {Priority.LEASE: 0.25, Priority.START: 0.5, Priority.RECORD: 10}


class RequestQueue:
    def __init__(self) -> None:
        self.width = 1
        self._in_flight = self._successes = 0
        self._queues = [deque[asyncio.Future[None]]() for _ in Priority]
        self._passed_over_since = dict.fromkeys(Priority, 0.0)

    @asynccontextmanager
    async def take(self, priority: Priority) -> AsyncIterator[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if not self._queues[priority]:
            self._passed_over_since[priority] = time.monotonic()
        self._queues[priority].append(turn)
        self._hand_out()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._in_flight -= 1
                # Soon, and not now: a protocol's next request may outrank what is waiting.
                turn.get_loop().call_soon(self._hand_out)

    def succeeded(self) -> None:
        self._successes += any(self._queues)
        if self._successes >= _WIDEN_AFTER:
            self.width, self._successes = min(self.width + 1, _WIDEST), 0

    def clashed(self) -> None:
        self.width, self._successes = 1, 0

    def _hand_out(self) -> None:
        while self._in_flight < self.width and (
            waiting := [p for p in Priority if self._queues[p]]
        ):
            now, since = time.monotonic(), self._passed_over_since
            overdue = (p for p in waiting[1:] if now - since[p] > _SECONDS_WITHOUT_A_TURN[p])
            priority = next(overdue, waiting[0])
            since[priority], turn = now, self._queues[priority].popleft()
            if not turn.done():
                self._in_flight += 1
                turn.set_result(None)

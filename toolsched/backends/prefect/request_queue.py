"""Decides which request goes to the server next, and how many are in flight.

On SQLite, requests that overlap fail each other, and the same work takes many times as long. A
database server, or one that is far away, gains from some overlap. So the width starts at one,
grows slowly while requests queue and succeed, and falls back at the first sign of a clash.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import IntEnum

_WIDEST = 4
_WIDEN_AFTER = 100
_LONG_WAIT_SECONDS = 0.1
_BACKLOG_SECONDS = 1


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
    """Requests waiting for their turn, in order of priority and then of arrival."""

    def __init__(self) -> None:
        self.width = 1
        self._successes = 0
        self._in_flight = Counter[Priority]()
        self._queues = [deque[asyncio.Future[None]]() for _ in Priority]
        self._passed_over_since = dict.fromkeys(Priority, 0.0)
        self._pauses = Counter[Priority]()
        self._backlog_at = -math.inf

    @property
    def has_backlog(self) -> bool:
        """Whether turns have lately had to wait for each other's requests."""
        return time.monotonic() - self._backlog_at < _BACKLOG_SECONDS

    @asynccontextmanager
    async def take(self, priority: Priority, *, is_retry: bool = False) -> AsyncIterator[None]:
        """Wait for a turn, and keep it for the block. A retry keeps its place at the front."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        queue, began = self._queues[priority], time.monotonic()
        if not queue:
            self._passed_over_since[priority] = began
        queue.insert(0 if is_retry else len(queue), turn)
        self._hand_out()
        try:
            await turn
            if priority is Priority.LEASE and time.monotonic() - began > _LONG_WAIT_SECONDS:
                self._backlog_at = time.monotonic()
            yield
        finally:
            if not turn.cancelled():
                self._in_flight[priority] -= 1
                # Soon, and not now: a protocol's next request may outrank what is waiting.
                turn.get_loop().call_soon(self._hand_out)

    def succeeded(self) -> None:
        self._successes += any(self._queues)
        if self._successes >= _WIDEN_AFTER:
            self.width, self._successes = min(self.width + 1, _WIDEST), 0

    def pause(self, priority: Priority, seconds: float) -> None:
        """After a setback, hold back the requests of this priority and of lower ones."""
        self.width, self._successes = 1, 0
        self._pauses[priority] += 1
        asyncio.get_running_loop().call_later(seconds, self._resume, priority)

    def _resume(self, priority: Priority) -> None:
        self._pauses[priority] -= 1
        self._hand_out()

    def _hand_out(self) -> None:
        while ready := [p for p in Priority if self._queues[p] and self._may_go(p)]:
            now, since = time.monotonic(), self._passed_over_since
            overdue = (p for p in ready[1:] if now - since[p] > _SECONDS_WITHOUT_A_TURN[p])
            priority = next(overdue, ready[0])
            since[priority], turn = now, self._queues[priority].popleft()
            if not turn.done():
                self._in_flight[priority] += 1
                turn.set_result(None)

    def _may_go(self, priority: Priority) -> bool:
        if any(self._pauses[each] for each in Priority if each <= priority):
            return False
        # A record that the server is slow to take holds up only other records.
        ignored = 0 if priority is Priority.RECORD else self._in_flight[Priority.RECORD]
        return self._in_flight.total() - ignored < self.width

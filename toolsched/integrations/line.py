"""Puts calls back in message order, when a framework hands them over in another."""

import math
import threading
from concurrent.futures import Future

from toolsched.threads import new_future, wait_done


class Line:
    """The positions of the calls that have yet to be submitted. Any thread may use it.

    A framework may hold a call back for good, so one that has not come is awaited only so long.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gone: dict[int, Future[None]] = {}
        self._present: set[int] = set()

    def __len__(self) -> int:
        return len(self._gone)

    def expect(self, position: int) -> None:
        with self._lock:
            self._gone.setdefault(position, new_future())

    def arrive(self, position: int) -> None:
        with self._lock:
            self._gone.setdefault(position, new_future())
            self._present.add(position)

    def leave(self, position: int) -> None:
        with self._lock:
            self._present.discard(position)
            gone = self._gone.pop(position, None)
        if gone:
            gone.set_result(None)

    async def reach_front(self, position: int, patience: float) -> None:
        """Wait for the calls before this one, and give up on those that outlast `patience`."""
        while await self.moves(patience, position):
            pass
        with self._lock:
            ahead = [each for each in self._gone if each < position]
            absent = [each for each in ahead if each not in self._present]
        for each in absent:
            self.leave(each)
        if ahead:
            await self.reach_front(position, patience)

    async def moves(self, patience: float, before: float = math.inf) -> bool:
        """Wait for the last call `before` a position to leave. False if none does."""
        with self._lock:
            last = max((each for each in self._gone if each < before), default=None)
            if last is None:
                return False
            gone, is_present = self._gone[last], last in self._present
        return await wait_done(gone, None if is_present else patience) or last in self._present

"""How long a batch will still wait for people."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class WaitBudget:
    """It runs out only while a call waits, and no faster if several do."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._left = seconds
        self._clock = clock
        self._lock = threading.Lock()
        self._waiting = 0
        self._counted_to = 0.0

    @contextmanager
    def spending(self) -> Iterator[float]:
        """Gives the seconds that are left for a wait within the block."""
        try:
            yield self._count(+1)
        finally:
            self._count(-1)

    def _count(self, change: int) -> float:
        with self._lock:
            now = self._clock()
            if self._waiting:
                self._left = max(0.0, self._left - (now - self._counted_to))
            self._waiting += change
            self._counted_to = now
            return self._left

"""Tells a slow store from a dead one.

File systems report nothing while a block is on the wire, which on a slow link takes longer than
any sensible timeout. So a quiet transfer is waited for while the store answers a small request
beside it, and for no longer than the slowest link would need.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from toolsched.threads import start_thread

_SLOWEST_BYTES_PER_SECOND = 50_000


def patience(timeout: float, size: int) -> float:
    """The most seconds that a transfer of `size` bytes may take."""
    return timeout + size / _SLOWEST_BYTES_PER_SECOND


class Pulse:
    """The signs of life of one operation, which has `in_flight` bytes on their way."""

    def __init__(self, timeout: float, in_flight: int = 0) -> None:
        self.in_flight = in_flight
        self._timeout = timeout
        self.beat()

    def beat(self) -> None:
        """Note that the operation has made progress."""
        self._moved = self._heard = time.monotonic()

    def wait_for(self, operation: Future[Any], ping: Callable[[], None]) -> bool:
        """Wait for the operation, and say whether it ended before it had to be given up."""
        pinging: Future[None] | None = None
        while (left := self._deadline() - time.monotonic()) > 0:
            if wait([operation], min(left, self._timeout / 4)).done:
                return True
            is_quiet = time.monotonic() - self._heard >= self._timeout / 4
            if self.in_flight and is_quiet and (not pinging or pinging.done()):
                pinging = start_thread(self._listen, ping)
        return False

    def _listen(self, ping: Callable[[], None]) -> None:
        ping()
        self._heard = time.monotonic()

    def _deadline(self) -> float:
        too_slow = self._moved + patience(self._timeout, self.in_flight)
        return min(self._heard + self._timeout, too_slow)

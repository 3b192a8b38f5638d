"""`Quota`: a token bucket that says no at once, where a rate limit would make its caller wait."""

import time


class Quota:
    """Grants `per_second` on average, and `at_once` after a rest.

    It needs no lock, as a race between threads can only grant one more.
    """

    def __init__(self, *, per_second: float, at_once: int) -> None:
        self._interval = 1 / per_second
        self._most_ahead = at_once / per_second
        self._spent_until = 0.0

    def take(self) -> bool:
        now = time.monotonic()
        spent_until = max(self._spent_until, now) + self._interval
        if is_granted := spent_until <= now + self._most_ahead:
            self._spent_until = spent_until
        return is_granted

"""Keeps the gateway's error output small, however many clients cause the same message."""

import logging
import threading
from collections.abc import Iterator
from itertools import count

from cachetools import TTLCache

_MOST_A_MINUTE = 20


class RepeatFilter(logging.Filter):
    """Lets each line of code log so many times a minute, and says when it leaves the rest out."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._counts = TTLCache[tuple[str, int], Iterator[int]](maxsize=1000, ttl=60)

    def filter(self, record: logging.LogRecord) -> bool:
        with self._lock:
            number = next(self._counts.setdefault((record.pathname, record.lineno), count(1)))
        if number == _MOST_A_MINUTE:
            record.msg = f"{record.msg} (More like this are left out for up to a minute.)"
        return number <= _MOST_A_MINUTE

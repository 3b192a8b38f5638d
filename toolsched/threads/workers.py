"""Threads that wait a moment for more work, as starting one costs more than writing a small file.

They are for the store's operations. A tool or a hook gets a new thread, so that no thread-local
state passes from one call to the next.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from toolsched.threads.forks import PerProcess
from toolsched.threads.futures import as_job, ending_threads

T = TypeVar("T")

_MOST_IDLE = 12
_IDLE_SECONDS = 1


class _Workers:
    """No job waits for a busy thread: there are always as many free ones as there are jobs."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], None]] = deque()
        self._free = 0
        self._stops = 0

    def start(self, job: Callable[[], None]) -> None:
        with self._changed:
            if self._free <= len(self._jobs):
                thread = threading.Thread(
                    target=self._serve, args=[self._stops], name="toolsched", daemon=True
                )
                thread.start()
                ending_threads.add(thread)
                self._free += 1
            self._jobs.append(job)
            self._changed.notify()

    def stop(self) -> None:
        """Have each of the present threads end once it has no job."""
        with self._changed:
            self._stops += 1
            self._changed.notify_all()

    def _serve(self, stops: int) -> None:
        while job := self._take(stops):
            job()
            del job  # and with it the data
            with self._changed:
                if self._free >= _MOST_IDLE:
                    return
                self._free += 1

    def _take(self, stops: int) -> Callable[[], None] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._stops != stops, _IDLE_SECONDS)
            self._free -= 1
            if not self._jobs:
                return None
            ending_threads.discard(threading.current_thread())
            return self._jobs.popleft()


_workers = PerProcess(_Workers)


def start_on_worker(fn: Callable[..., T], *args: Any) -> Future[T]:
    """`start_thread`, on a thread that has done other work if one is free."""
    job, future = as_job(fn, *args)
    _workers.get().start(job)
    return future


def stop_workers() -> None:
    _workers.get().stop()

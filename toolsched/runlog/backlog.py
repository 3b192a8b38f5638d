"""Records being written: a thread for each, so that a slow write delays only its own call."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from toolsched.runlog.entry import LogEntry
from toolsched.threads import start_thread, wait_done


class Backlog:
    """It refuses nothing. Batches bound it, by starting no call while it has no room."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[LogEntry, Future[None]] = {}
        self._shrunk: Future[None] = Future()

    def __contains__(self, entry: LogEntry) -> bool:
        return entry in self._latest

    def add(self, entry: LogEntry, work: Callable[[Sequence[Future[None]]], None]) -> None:
        """Start `work`, and give it the entry's earlier work to wait for."""
        try:
            with self._lock:
                earlier = [self._latest[entry]] if entry in self._latest else []
                future = self._latest[entry] = start_thread(work, earlier)
        except RuntimeError:  # the process is out of threads, and the call still needs its result
            work(earlier)
        else:
            future.add_done_callback(lambda _: self._remove(entry, future))

    async def has_room(self, most: int) -> None:
        """Wait while more than `most` calls have work pending."""
        while shrunk := self._next_change(most):
            await wait_done(shrunk)

    def _next_change(self, most: int) -> Future[None] | None:
        with self._lock:
            return self._shrunk if len(self._latest) > most else None

    def _remove(self, entry: LogEntry, future: Future[None]) -> None:
        with self._lock:
            if self._latest.get(entry) is not future:
                return
            del self._latest[entry]
            shrunk, self._shrunk = self._shrunk, Future()
        shrunk.set_result(None)

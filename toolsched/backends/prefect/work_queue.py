"""`WorkQueue`: a run's records that must wait for the store, which no turn may wait for."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from toolsched.threads import start_thread

logger = logging.getLogger("toolsched")


class WorkQueue:
    """Does jobs in order, on a thread that is in `busy` for as long as there are any."""

    def __init__(self, busy: set[Future[None]]) -> None:
        self._busy = busy
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._jobs.append(job)
            if len(self._jobs) > 1:
                return
        try:
            self._busy.add(thread := start_thread(self._work))
        except RuntimeError:  # the process is ending, or is out of threads
            self._work()
        else:
            thread.add_done_callback(self._busy.discard)

    def when_idle(self, job: Callable[[], object]) -> None:
        """Do a quick job now, or else after the others."""
        if self._jobs:
            self.add(job)
        else:
            job()

    def _work(self) -> None:
        while True:
            try:
                self._jobs[0]()
            except Exception:
                logger.exception("A record for the Prefect UI could not be made.")
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return

"""Finds the threads that a cancelled task has left running.

A task that awaits `asyncio.to_thread`, `run_in_executor` or anyio's `to_thread.run_sync` can be
cancelled, but its thread goes on, and neither library says so. A worker's outermost frames do: they
hold the future that it works for, and that future has been cancelled.
"""

import asyncio
import inspect
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from traceback import walk_stack
from typing import Any

from toolsched.threads.futures import done_future, start_thread

_POLL_SECONDS = 0.02


class AbandonedThreads:
    """Make one just before a task is cancelled, and ask it once the task has ended."""

    def __init__(self) -> None:
        self._earlier = _cancelled_work()

    def ended(self) -> Future[None]:
        """Done when the work that was abandoned meanwhile has ended."""
        work = _cancelled_work() - self._earlier
        return start_thread(_outwait, work) if work else done_future()


def _outwait(work: set[asyncio.Future[Any]]) -> None:
    while work & _cancelled_work():
        time.sleep(_POLL_SECONDS)


def _cancelled_work() -> set[asyncio.Future[Any]]:
    return {future for future in _work_in_progress() if future.cancelled()}


def _work_in_progress() -> Iterator[asyncio.Future[Any]]:
    for innermost in sys._current_frames().values():
        for frame, _ in walk_stack(innermost):
            where = frame.f_globals.get("__name__"), frame.f_code.co_name
            if where == ("concurrent.futures.thread", "run"):
                # `wrap_future` has hooked the awaited future to the executor's own.
                work = getattr(frame.f_locals.get("self"), "future", None)
                hooks = filter(inspect.isfunction, list(getattr(work, "_done_callbacks", ())))
                found = [cell.cell_contents for hook in hooks for cell in hook.__closure__ or ()]
            elif where == ("anyio._backends._asyncio", "run"):
                found = [frame.f_locals.get("future")]
            else:
                continue
            yield from (each for each in found if isinstance(each, asyncio.Future))

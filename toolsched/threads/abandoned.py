"""Finds the threads and subprocesses that a cancelled task has left running.

A task that awaits `asyncio.to_thread`, `run_in_executor`, anyio's `to_thread.run_sync` or the end
of a subprocess can be cancelled, but that work goes on, and neither library says so. Frames do: the
task's hold the subprocess, and a worker thread's hold its future and the context that it works in.
"""

import asyncio
import inspect
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import Context, ContextVar
from traceback import walk_stack
from typing import Any

from toolsched.processes import has_ended
from toolsched.threads.futures import done_future, start_thread

_POLL_SECONDS = 0.02

_started_by: ContextVar["AbandonedWork"] = ContextVar("toolsched attempt")


class AbandonedWork:
    """The task calls `watch` first. Its owner calls `cancelling`, and `ended` once it is done."""

    def __init__(self) -> None:
        self._earlier: set[asyncio.Future[Any]] = set()
        self._processes: list[int] = []

    def watch(self) -> None:
        _started_by.set(self)

    def cancelling(self, task: asyncio.Task[Any]) -> None:
        self._earlier = {future for future in _work_in_threads() if future.cancelled()}
        self._processes = list(_awaited_processes(task))

    def ended(self) -> Future[None]:
        """Done when what the task has left behind has ended too."""
        work = {each for each, context in _work_in_threads().items() if self._owns(each, context)}
        return start_thread(self._outwait, work) if work or self._processes else done_future()

    def _owns(self, future: asyncio.Future[Any], context: Context | None) -> bool:
        if context is None:  # `run_in_executor` passes none, so only the time tells whose it is
            return future.cancelled() and future not in self._earlier
        return context.get(_started_by) is self

    def _outwait(self, work: set[asyncio.Future[Any]]) -> None:
        while work & _work_in_threads().keys() or not all(map(has_ended, self._processes)):
            time.sleep(_POLL_SECONDS)


def threads_delay_exit() -> bool:
    """Whether the process would wait for a thread. It waits for a pool's, even for a daemon."""
    others = set(threading.enumerate()) - {threading.main_thread()}
    return not all(thread.daemon for thread in others) or bool(_work_in_threads())


def _awaited_processes(task: asyncio.Task[Any]) -> Iterator[int]:
    step: Any = task.get_coro()
    while frame := getattr(step, "cr_frame", None):
        where = frame.f_globals.get("__name__"), frame.f_code.co_name
        if where in (("asyncio.subprocess", "wait"), ("asyncio.subprocess", "communicate")):
            yield frame.f_locals["self"].pid
        inner = frame.f_locals.get("fut") if where == ("asyncio.tasks", "wait_for") else None
        if isinstance(inner, asyncio.Task):
            yield from _awaited_processes(inner)
        step = step.cr_await
    if isinstance(awaited := getattr(task, "_fut_waiter", None), asyncio.Task):
        yield from _awaited_processes(awaited)


def _work_in_threads() -> dict[asyncio.Future[Any], Context | None]:
    work: dict[asyncio.Future[Any], Context | None] = {}
    for innermost in sys._current_frames().values():
        for frame, _ in walk_stack(innermost):
            where = frame.f_globals.get("__name__"), frame.f_code.co_name
            if where == ("concurrent.futures.thread", "run"):
                found, context = _of_work_item(frame.f_locals.get("self"))
            elif where[0] == "anyio._backends._asyncio":  # its versions differ in which function
                found, context = [frame.f_locals.get("future")], frame.f_locals.get("context")
            else:
                continue
            known = context if isinstance(context, Context) else None
            work |= {each: known for each in found if isinstance(each, asyncio.Future)}
    return work


def _of_work_item(item: Any) -> tuple[list[object], object]:
    """`wrap_future` hooks the awaited future to the item's, and `to_thread` calls `Context.run`."""
    hooks = list(getattr(getattr(item, "future", None), "_done_callbacks", ()))
    cells = [cell for hook in filter(inspect.isfunction, hooks) for cell in hook.__closure__ or ()]
    fn = getattr(item, "fn", None) or getattr(item, "task", [None])[0]  # `task` since Python 3.14
    context = getattr(getattr(fn, "func", None), "__self__", None)
    return [cell.cell_contents for cell in cells], context

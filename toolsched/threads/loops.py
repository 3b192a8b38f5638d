"""Event loops in the background: for sync callers, and for the work of the process itself."""

import asyncio
import contextvars
import logging
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

from toolsched.threads.forks import PerProcess, clear_after_fork
from toolsched.threads.futures import (
    call_on_loop,
    call_soon,
    copy_outcome,
    join_ending_threads,
    new_future,
)
from toolsched.threads.signals import on_sigterm
from toolsched.threads.workers import stop_workers

logger = logging.getLogger("toolsched")

T = TypeVar("T")
_Errors = tuple[type[Exception], ...]

_PARK_SECONDS = 2
_RESTART_SECONDS = 1


def new_loop() -> asyncio.AbstractEventLoop:
    """Not on epoll, which a forked child shares, and would unhook in closing its own copy."""
    poll = getattr(selectors, "PollSelector", None)
    return asyncio.SelectorEventLoop(poll()) if poll else asyncio.new_event_loop()


class LoopThread:
    """An event loop in the background. Its thread can be parked, and returns with the next work.

    The loop is never closed, so connections that are bound to it stay good.
    """

    def __init__(self) -> None:
        self.loop = new_loop()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._parked: Future[bool] | None = None  # the wish to park, and whether it was granted
        self._is_wanted = False

    def start(self, work: Coroutine[Any, Any, T]) -> Future[asyncio.Task[T]]:
        """Make a task of `work`, in a copy of this context."""
        started: Future[asyncio.Task[T]] = new_future()
        with self._lock:
            if not self._thread:  # first, as the process may be out of threads
                thread = threading.Thread(target=self._run, name="toolsched", daemon=True)
                thread.start()
                self._thread = thread
            self._is_wanted = True
            self.loop.call_soon_threadsafe(lambda: started.set_result(self.loop.create_task(work)))
        return started

    def park(self) -> None:
        """End the thread, unless the loop has tasks."""
        with self._lock:
            thread = self._thread
            if not thread or thread is threading.current_thread():
                return
            self._is_wanted = False
            parked = self._parked = self._parked or new_future()
            self.loop.call_soon_threadsafe(self.loop.stop)
        if wait([parked], _PARK_SECONDS).done and parked.result():
            thread.join(_PARK_SECONDS)

    def _run(self) -> None:
        with ThreadPoolExecutor(thread_name_prefix="toolsched") as executor:
            self.loop.set_default_executor(executor)
            while not self._may_end():
                # A tool's own task that raises one of these ends the loop. Its awaiter gets it too.
                with suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_forever()

    def _may_end(self) -> bool:
        with self._lock:
            may_end = not (self._is_wanted or asyncio.all_tasks(self.loop))
            parked, self._parked = self._parked, None
            if may_end:
                self._thread = None
            if parked:
                parked.set_result(may_end)
            return may_end


class _TaskOutcome(Future[T]):
    """A future that logs its failure if it is dropped unread, as asyncio's own do."""

    def __init__(self, expected: _Errors) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._expected = expected
        self._is_read = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._is_read = True
        return error

    def __del__(self) -> None:
        error = self.exception() if self.done() and not self._is_read else None
        if isinstance(error, Exception) and not isinstance(error, self._expected):
            logger.error("A background task failed.", exc_info=error)


def ended(started: Future[asyncio.Task[T]], expected: _Errors = ()) -> Future[T]:
    """The outcome of what `LoopThread.start` began."""
    outcome: Future[T] = _TaskOutcome(expected)

    def pass_on(task: asyncio.Task[T]) -> None:
        # Raised here, the error would refer to `outcome`, and keep it until a garbage collection.
        if not task.cancelled() and (error := task.exception()):
            outcome.set_exception(error)
        else:
            copy_outcome(task, outcome)

    def follow(made: Future[asyncio.Task[T]]) -> None:
        task = made.result()
        call_on_loop(task.get_loop(), lambda: task.add_done_callback(pass_on))

    started.add_done_callback(follow)
    return outcome


# Loops are reused, last in first out, so an async tool's connections survive from one sync call
# to the next. Each busy caller has its own, so a tool may call back in without a deadlock.
_idle: list[LoopThread] = []
clear_after_fork(_idle)
_shared = PerProcess(LoopThread)


def run_in_background(
    work: Coroutine[Any, Any, T], context: contextvars.Context, expected: _Errors = ()
) -> Future[T]:
    """Run on the one loop that does the process's own work. No tool runs there to block it.

    A failure that nobody reads from the future is logged, unless it is `expected`.
    """
    return ended(context.copy().run(_shared.get().start, work), expected)


async def supervised(name: str, work: Callable[[], Awaitable[object]]) -> None:
    """Await `work()` until it ends well. Each time it fails, log that and start it again."""
    while True:
        try:
            await work()
        except Exception:
            logger.exception("%s failed, and starts again.", name)
            await asyncio.sleep(_RESTART_SECONDS)
        else:
            return


def stop_idle_threads() -> None:
    for thread in [*_idle, *_shared.if_made()]:
        thread.park()
    stop_workers()
    join_ending_threads(_PARK_SECONDS)


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from sync code, even where a loop is running.

    On Ctrl-C or SIGTERM it is cancelled and allowed to clean up; a second Ctrl-C leaves at once.
    """
    return SharedLoop().block_on(coroutine)


class SharedLoop:
    """`block_on` for several threads, whose coroutines run on one loop while they overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._thread: LoopThread

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        thread = self._borrow()
        started = thread.start(coroutine)
        outcome = ended(started)

        def cancel() -> None:
            call_soon(thread.loop, lambda: started.result().cancel())

        with on_sigterm(cancel):
            try:
                wait([outcome])
            except BaseException:
                cancel()
                wait([outcome])
                raise
            finally:
                if outcome.done():
                    self._give_back()
            return outcome.result()

    def _borrow(self) -> LoopThread:
        with self._lock:
            if not self._users:
                try:
                    self._thread = _idle.pop()
                except IndexError:
                    self._thread = LoopThread()
            self._users += 1
            return self._thread

    def _give_back(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                _idle.append(self._thread)

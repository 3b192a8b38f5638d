"""Crossing between threads, event loops and signals."""

import asyncio
import contextvars
import inspect
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


def spawn(fn: Callable[..., T], *args: Any) -> Future[T]:
    """Run `fn` on a daemon thread, in a copy of this context.

    A pool would let stuck work starve other work, and keep the process from exiting.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(fn(*args))
        except StopIteration:  # asyncio refuses it, and would leave the waiter waiting
            future.set_exception(RuntimeError("StopIteration"))
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(work,), name="toolsched", daemon=True).start()
    return future


async def in_thread(fn: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(spawn(fn, *args))


def when_all(futures: Sequence[Future[None]]) -> Future[None]:
    """A future that is done when all of these are."""
    combined: Future[None] = Future()
    left = list(futures)

    def follow_next(_: object = None) -> None:
        while left and left[-1].done():
            left.pop()
        if left:
            left.pop().add_done_callback(follow_next)
        else:
            combined.set_result(None)

    combined.set_running_or_notify_cancel()
    follow_next()
    return combined


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def notify(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Schedule a callback from any thread, unless the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


async def despite_cancellation(future: "asyncio.Future[T] | Future[T]") -> T:
    """Wait for a future to its end. A cancellation that comes meanwhile is raised afterwards."""
    waited = asyncio.wrap_future(future)
    cancelled = None
    while not waited.done():
        try:
            await asyncio.wait([waited])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return waited.result()


# Loops are reused, last in first out, so an async tool's connections survive from one sync call
# to the next. Each busy caller has its own, so a tool may call back in without a deadlock.
_idle_loops: list[asyncio.AbstractEventLoop] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_loops.clear)


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A tool's own task that raises one of these ends `run_forever`. Its awaiter gets it too."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from sync code, even where a loop is running.

    On Ctrl-C or SIGTERM it is cancelled and allowed to clean up; a second Ctrl-C leaves at once.
    """
    try:
        loop = _idle_loops.pop()
    except IndexError:
        loop = asyncio.new_event_loop()
        contextvars.Context().run(spawn, _keep_running, loop)
    ended: Future[asyncio.Task[T]] = Future()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(ended.set_result)

    def cancel() -> None:
        notify(loop, lambda: tasks[0].cancel())

    loop.call_soon_threadsafe(start)
    with on_sigterm(cancel):
        try:
            wait([ended])
        except BaseException:
            cancel()
            wait([ended])
            raise
        finally:
            if ended.done():
                _idle_loops.append(loop)
        return ended.result().result()


class _Sigterm:
    """Stands in for SIGTERM's default action while the main thread has work to settle."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[], object]] = []
        self.received = False

    def __call__(self, *_: object) -> None:
        self.received = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for listener in self.listeners:
            listener()


_sigterm = _Sigterm()


@contextmanager
def on_sigterm(cancel: Callable[[], object]) -> Iterator[None]:
    """Turn SIGTERM into `cancel()`, and exit once the last such block has ended.

    A program that handles SIGTERM itself is left to do so.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, _sigterm):
        yield
        return
    _sigterm.listeners.append(cancel)
    signal.signal(signal.SIGTERM, _sigterm)
    try:
        yield
    finally:
        _sigterm.listeners.remove(cancel)
        if not _sigterm.listeners:
            if signal.getsignal(signal.SIGTERM) is _sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if _sigterm.received:
                _sigterm.received = False
                raise SystemExit(128 + signal.SIGTERM)

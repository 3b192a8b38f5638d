"""Starting work on a thread, and waiting on any loop for a future of any thread."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from toolsched.threads.forks import clear_after_fork

T = TypeVar("T")

ending_threads: WeakSet[threading.Thread] = WeakSet()  # those that have no work left


def new_future() -> Future[Any]:
    """A future that no waiter can cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def done_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def start_thread(fn: Callable[..., T], *args: Any) -> Future[T]:
    """Run `fn` on a daemon thread, in a copy of this context.

    A pool would let stuck work starve other work, and keep the process from exiting.
    """
    job, future = as_job(fn, *args)
    threading.Thread(target=job, name="toolsched", daemon=True).start()
    return future


def as_job(fn: Callable[..., T], *args: Any) -> tuple[Callable[[], None], Future[T]]:
    """What a thread calls to run `fn` in a copy of this context, and the future of its outcome."""
    future: Future[T] = new_future()

    def work() -> None:
        try:
            try:
                value = fn(*args)
            finally:
                ending_threads.add(threading.current_thread())
            future.set_result(value)
        except StopIteration:  # asyncio refuses it, and would leave the waiter waiting
            future.set_exception(RuntimeError("StopIteration"))
        except BaseException as error:
            future.set_exception(error)

    return partial(contextvars.copy_context().run, work), future


def join_ending_threads(timeout: float) -> None:
    """A thread outlives its future by a moment."""
    for thread in threading.enumerate():
        if thread in ending_threads and thread is not threading.current_thread():
            thread.join(timeout)


async def run_in_thread(fn: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(start_thread(fn, *args))


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Schedule a callback from any thread, unless the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


def task_canceller() -> Callable[[], None]:
    """A function that cancels the current task, from any thread or a signal handler."""
    task = asyncio.current_task()
    assert task
    return partial(call_soon, task.get_loop(), task.cancel)


def call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Call back at once if this is the loop's thread, and otherwise soon."""
    if asyncio._get_running_loop() is loop:
        callback()
    else:
        call_soon(loop, callback)


def set_done(bell: asyncio.Future[None]) -> None:
    """Resolve a future from any thread, unless it is done."""
    call_on_loop(bell.get_loop(), lambda: None if bell.done() else bell.set_result(None))


async def wait_done(
    future: "asyncio.Future[Any] | Future[Any]", timeout: float | None = None
) -> bool:
    """Wait for a future of any thread, and say whether it is done. It is never cancelled."""
    if not future.done():
        loop = asyncio.get_running_loop()
        bell: asyncio.Future[None] = loop.create_future()

        def wake(_: object) -> None:
            set_done(bell)

        future.add_done_callback(wake)
        timer = None if timeout is None else loop.call_later(timeout, set_done, bell)
        try:
            await bell
        finally:
            if timer:
                timer.cancel()
            _unhook(future, wake)
    return future.done()


def _unhook(future: "asyncio.Future[Any] | Future[Any]", callback: Callable[[Any], None]) -> None:
    """Or a future that is waited for once a second, for days, would keep every wait."""
    if isinstance(future, asyncio.Future):
        future.remove_done_callback(callback)
        return
    with future._condition:  # it has no public way
        if not future.done():
            future._done_callbacks.remove(callback)  # type: ignore[attr-defined]


async def wait_shielded(
    future: "asyncio.Future[Any] | Future[Any]", on_cancel: Callable[[], object] | None = None
) -> asyncio.CancelledError | None:
    """Wait for a future to its end, and return the cancellation that came meanwhile."""
    try:
        await wait_done(future)
    except asyncio.CancelledError as error:
        from anyio import CancelScope

        if on_cancel:
            on_cancel()
        with CancelScope(shield=True):  # or a scope of anyio's would cancel again at every turn
            while not future.done():
                with suppress(asyncio.CancelledError):
                    await wait_done(future)
        return error
    return None


async def shielded(
    future: "asyncio.Future[T] | Future[T]", on_cancel: Callable[[], object] | None = None
) -> T:
    """Wait for a future to its end. A cancellation that comes meanwhile is raised afterwards."""
    if cancelled := await wait_shielded(future, on_cancel):
        raise cancelled
    return future.result()


class ShieldedTask(asyncio.Task[Any]):
    """Even a loop that is closing waits for it."""

    def cancel(self, msg: object = None) -> bool:
        return False


async def run_shielded(work: Coroutine[Any, Any, T]) -> T:
    """Do work that must not be left half done. A cancellation is raised afterwards."""
    value: T = await shielded(ShieldedTask(work))
    return value


_under_way: dict[object, Future[Any]] = {}
clear_after_fork(_under_way)


def single_flight(key: object, fn: Callable[..., T], *args: Any) -> Future[T]:
    """`start_thread`, unless work of this key is under way. Then all who ask share its outcome."""
    mine: Future[T] = new_future()
    shared = _under_way.setdefault(key, mine)

    def pass_on(work: Future[T]) -> None:
        del _under_way[key]
        copy_outcome(work, mine)

    if shared is mine:
        try:
            work = start_thread(fn, *args)
        except RuntimeError as error:  # the process is out of threads
            work = new_future()
            work.set_exception(error)
        work.add_done_callback(pass_on)
    return shared


def copy_outcome(source: "asyncio.Future[T] | Future[T]", target: Future[T]) -> None:
    try:
        value = source.result()
    except BaseException as error:
        target.set_exception(error)
    else:
        target.set_result(value)

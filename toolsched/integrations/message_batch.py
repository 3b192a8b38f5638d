"""One message's calls as one batch, though a framework hands them over one by one.

A call runs only if the framework hands it over, so its approvals and hooks all hold. It is
submitted as soon as the calls before it have been, and runs on its caller's loop and in its
caller's context. The batch opens with the first call and ends when the last has its result.
"""

import atexit
import threading
from concurrent.futures import Future, wait
from contextvars import Context, ContextVar, copy_context
from dataclasses import replace
from typing import Any, NamedTuple

from toolsched.core.calls import Outcome, Request, Result, last_word
from toolsched.core.doubts import Doubts
from toolsched.formats.common import output
from toolsched.formats.images import Album
from toolsched.formats.limits import STRICTEST
from toolsched.integrations.call_order import CallOrder, MaxWait, Write
from toolsched.integrations.shared_cap import SharedCap
from toolsched.run import Run, make_current, message_batch_of
from toolsched.runtime.batch import Batch
from toolsched.runtime.open_run import OpenRun
from toolsched.scheduler import Scheduler, run_of
from toolsched.threads import (
    SharedLoop,
    clear_after_fork,
    new_future,
    on_sigterm,
    run_in_background,
    shielded,
    task_canceller,
    wait_done,
    wait_shielded,
)
from toolsched.values.text import label

PAUSED = "was paused and had not run"

_GRACE_SECONDS = 0.1  # for more calls to come, and share `max_batch_bytes` by their real sizes
_EXIT_SECONDS = 5
MAX_WAIT = MaxWait()

_inside: ContextVar[tuple["MessageBatch", ...]] = ContextVar("toolsched batches", default=())


class MessageBatch:
    """The batch of one message. Calls are known by their position, and may come from any thread.

    Args:
        max_wait: How long later calls wait for one that is expected and does not come.
    """

    def __init__(self, scheduler: Scheduler, max_wait: MaxWait | None = None) -> None:
        self.stopper: Result | None = None
        self.album = Album(STRICTEST)
        self._callers = 0
        self._scheduler = scheduler
        self._max_wait = max_wait or MAX_WAIT
        self._order = CallOrder(self._max_wait)
        self._lock = threading.Lock()
        self._loop = SharedLoop()
        self._arrivals = 0
        self._approved: set[int] = set()
        self._open: _OpenBatch | None = None

    def expect(self, position: int, request: Request | None = None) -> None:
        """Make later calls wait for this one. Without `request`, it may have run already."""
        self._order.expect(position, self._as_write(request) if request else None)

    def hold_back(self, position: int, request: Request, why: str = PAUSED) -> None:
        """The framework will not run this call now, so skip the writes that must follow it."""
        self._order.hold_back(position, self._as_write(request), why)

    def forget(self, position: int) -> None:
        """The framework has answered this call, so wait for it no longer."""
        self._order.remove(position)

    def approve(self, position: int) -> None:
        """A person wants this call to run, whatever became of the calls before it."""
        self._approved.add(position)

    def resume(self) -> None:
        """A person has seen the calls that were paused, so those that come again may all run."""
        self._order.doubts.clear()

    def run(self, position: int, request: Request, context: Any = None) -> Result:
        """`arun`, for a framework that hands over each call on a thread."""
        batch = self._to_join(position)
        return batch._loop.block_on(batch._run(position, request, context))

    async def arun(self, position: int, request: Request, context: Any = None) -> Result:
        """Run a call in its turn. Cancelling this cancels it alone, and waits until it has settled.

        `context` is what tools get as their `ToolContext`. It comes with each call and is not kept,
        since it may refer to the very message or run whose end frees this object.
        """
        with on_sigterm(task_canceller()):
            return await self._to_join(position)._run(position, request, context)

    async def end(self) -> None:
        """The framework will hand over no more calls, whichever are still expected."""
        await self._end_if_idle(self._arrivals)

    def _as_write(self, request: Request) -> Write | None:
        traits = self._scheduler._config.toolbox.traits(request.call, request.tool)
        return Write(request.call, traits) if traits.may_write else None

    def _to_join(self, position: int) -> "MessageBatch":
        """This batch, or a new one for a call from one of its tools, which this one waits for."""
        if self not in _inside.get():
            return self
        self.forget(position)
        return MessageBatch(self._scheduler)

    async def _run(self, position: int, request: Request, context: Any) -> Result:
        self._order.arrive(position)
        with self._lock:
            self._callers += 1
            self._arrivals += 1
            doubts = self._order.doubts
            batch = self._open = self._open or _OpenBatch(self._scheduler, context, doubts)
        try:
            result = await self._answer(batch, position, request)
        except BaseException as error:
            self.forget(position)
            await self._leave(is_cancelled=not isinstance(error, Exception))
            raise
        await self._leave(is_cancelled=False)
        return result

    async def _answer(self, batch: "_OpenBatch", position: int, request: Request) -> Result:
        opened = await batch.opened()
        await self._order.wait_for_earlier(position, is_write=bool(self._as_write(request)))
        if stopper := self.stopper:  # perhaps in a batch that gave up waiting for this call
            opened.batch.stop(Outcome.stopped_by(f"'{label(stopper.id)}' ({label(stopper.name)})"))
        variables = copy_context()
        variables.run(make_current, opened.run)
        variables.run(_inside.set, (*_inside.get(), self))
        request = replace(request, message_position=-1 if position in self._approved else position)
        call = variables.run(opened.batch.submit, request, opened.context)
        if opened.cap:
            opened.cap.add(call)
        self.forget(position)

        result = await shielded(call, call.stop)
        opened.open_run.raise_if_cancelled()
        if last_word(result) is not None:
            self.stopper = result
        if not opened.cap:
            return result
        while await self._order.wait_for_last(_GRACE_SECONDS) or not opened.batch.idle.done():
            await wait_done(opened.batch.idle)
        return await opened.cap.fitted(call, to_come=len(self._order))

    async def _leave(self, *, is_cancelled: bool) -> None:
        with self._lock:
            self._callers -= 1
            batch, arrivals = None if self._callers else self._open, self._arrivals
        if batch and self._order and not (is_cancelled or batch.ended.done()):
            run_in_background(self._linger(batch, arrivals), Context())
        elif batch:
            await self._end_if_idle(arrivals, is_cancelled=is_cancelled)

    async def _linger(self, batch: "_OpenBatch", arrivals: int) -> None:
        """Stay open a while, as a framework may hand over a call only once the last returns."""
        await wait_done(batch.ended, self._max_wait.usual)
        await self._end_if_idle(arrivals)

    async def _end_if_idle(self, arrivals: int, *, is_cancelled: bool = False) -> None:
        with self._lock:
            if not self._open or self._callers or self._arrivals != arrivals:
                return
            batch, self._open = self._open, None
        batch.end(is_cancelled=is_cancelled)
        if cancelled := await wait_shielded(batch.ended):
            raise cancelled


def final_text(stopper: Result) -> str:
    """What a `stop_after` call ends the agent's run with."""
    return output(stopper.model_copy(update={"output": last_word(stopper)}))


class _Opened(NamedTuple):
    run: Run
    open_run: OpenRun
    batch: Batch
    context: Any
    cap: SharedCap | None


class _OpenBatch:
    """Keeps a batch open, in the caller's run or else in one of its own.

    That happens on the background loop, since a caller's loop may stop between two calls.
    """

    def __init__(self, scheduler: Scheduler, context: Any, doubts: Doubts) -> None:
        self._doubts = doubts
        self._opened: Future[_Opened] = new_future()
        self._is_over: Future[bool] = new_future()  # and whether it was cancelled
        self._once = threading.Lock()
        _open_batches[self] = None
        self.ended = run_in_background(self._hold(scheduler, context), copy_context())
        self.ended.add_done_callback(lambda _: _open_batches.pop(self, None))

    async def opened(self) -> _Opened:
        await wait_done(self._opened)
        return self._opened.result()

    def end(self, *, is_cancelled: bool = False) -> None:
        if self._once.acquire(blocking=False):
            self._is_over.set_result(is_cancelled)

    async def _hold(self, scheduler: Scheduler, context: Any) -> None:
        cancel = task_canceller()
        self._is_over.add_done_callback(lambda over: cancel() if over.result() else None)
        try:
            async with run_of(scheduler) as run, message_batch_of(run, context) as parts:
                batch = parts[1]
                batch.doubts = self._doubts  # the message's, which may outlast this batch
                batch.cancelled.add_done_callback(lambda _: self.end())
                cap = SharedCap(batch.setup) if batch.setup.writer.needs_fitting() else None
                self._opened.set_result(_Opened(run, *parts, cap))
                await wait_done(self._is_over)
        except Exception as error:
            if not self._opened.done():
                self._opened.set_exception(error)
            raise


_open_batches: dict[_OpenBatch, None] = {}
clear_after_fork(_open_batches)


@atexit.register
def _end_open_batches() -> None:
    """End the batches that still expect a call at exit, as after a pause for approval."""
    for batch in (batches := list(_open_batches)):
        batch.end()
    wait([batch.ended for batch in batches], _EXIT_SECONDS)

"""One attempt at a tool: an async one on this loop, a sync one on a thread of its own."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from toolsched.core.calls import Outcome
from toolsched.threads import AbandonedWork, is_async, new_future, start_thread
from toolsched.tools.drain import drain, drain_in_thread
from toolsched.tools.render import areturned, raised, returned


class Attempt:
    """`outcome` never holds an exception. `ended` is done only when no code of the tool runs.

    The two differ once the attempt is given up: a thread goes on, even past the loop's end, and so
    may a subprocess or a server. `ended` holds the outcome that came too late, if there is one.
    """

    def __init__(self, fn: Callable[..., Any], keywords: dict[str, Any]) -> None:
        self.ended: Future[Outcome | None] = new_future()
        self.has_returned = False  # so that all it has left to do is to render the value
        self._is_given_up = False
        self._ongoing: list[Future[Any]] = []
        self._left_behind = AbandonedWork()
        # Not by the loop's factory, which might start it before `outcome` is set.
        self.outcome = asyncio.Task(self._run(fn, keywords))
        self.outcome.add_done_callback(self._end)

    def give_up(self, reason: object) -> bool:
        """Cancel the attempt, and say whether it was unfinished. The tool gets the `reason`."""
        if not self.outcome.done():
            self._is_given_up = True
            self._left_behind.cancelling(self.outcome)
        return self.outcome.cancel(reason)

    async def _run(self, fn: Callable[..., Any], keywords: dict[str, Any]) -> Outcome:
        self._left_behind.watch()
        try:
            if is_async(fn):
                value = await fn(**keywords)
            else:
                self._ongoing.append(thread := start_thread(self._call_sync, fn, keywords))
                value = await asyncio.wrap_future(thread)
                if isinstance(value, Outcome):
                    return value
                value = await value if inspect.isawaitable(value) else value
            value = await drain(value)
            self.has_returned = True
            return await areturned(value)
        except BaseException as error:
            if isinstance(ongoing := getattr(error, "ongoing", None), Future):
                self._ongoing.append(ongoing)  # see `ToolInterrupted`
            if any(isinstance(each, TimeoutError) for each in (error, error.__context__)):
                self._ongoing.append(self._left_behind.ended())  # by a timeout within the tool
            if isinstance(error, asyncio.CancelledError) and self.outcome.cancelling():
                raise
            return raised(error)

    def _end(self, _: object) -> None:
        if self._is_given_up:
            self._ongoing.append(self._left_behind.ended())
            # An error may be no more than what the tool has made of the cancel.
            if not self.outcome.cancelled() and self.outcome.result().status in ("ok", "pending"):
                finished: Future[Outcome] = new_future()
                finished.set_result(self.outcome.result())
                self._ongoing.insert(0, finished)
        self._follow(None)

    def _follow(self, done: Future[Any] | None) -> None:
        """Wait for each piece of work in turn. What has the tool's outcome comes last."""
        if self._ongoing:
            return self._ongoing.pop().add_done_callback(self._follow)
        value = done.result() if done and not (done.cancelled() or done.exception()) else None
        is_whole = isinstance(value, Outcome) and not isinstance(
            value.exception, asyncio.CancelledError
        )
        return self.ended.set_result(value if is_whole else None)

    def _call_sync(self, fn: Callable[..., Any], keywords: dict[str, Any]) -> Any:
        """An `Outcome`, or a value that needs the loop to finish it."""
        try:
            value, needs_loop = drain_in_thread(fn(**keywords), self.outcome.done)
            if needs_loop or inspect.isawaitable(value):
                return value
            self.has_returned = True
            return returned(value)
        except BaseException as error:
            return raised(error)

"""One attempt at a tool: an async one on this loop, a sync one on a thread of its own."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from toolsched.core.calls import Outcome
from toolsched.core.errors import ToolInterrupted
from toolsched.threads import is_async, new_future, start_thread
from toolsched.tools.drain import drain, drain_in_thread
from toolsched.tools.render import areturned, raised, returned


class Attempt:
    """`outcome` never holds an exception. `ended` is done only when no code of the tool runs.

    The two differ for a thread, which goes on after it is cancelled, even past the loop's end,
    and for work on a server that the tool has lost sight of.
    """

    def __init__(self, fn: Callable[..., Any], keywords: dict[str, Any]) -> None:
        self.ended: Future[None] = new_future()
        self.has_returned = False  # so that all it has left to do is to render the value
        self._thread: Future[Any] | None = None
        # Not by the loop's factory, which might start it before `outcome` is set.
        self.outcome = asyncio.Task(self._run(fn, keywords))
        self.outcome.add_done_callback(self._end)

    async def _run(self, fn: Callable[..., Any], keywords: dict[str, Any]) -> Outcome:
        try:
            if is_async(fn):
                value = await fn(**keywords)
            else:
                self._thread = start_thread(self._call_sync, fn, keywords)
                value = await asyncio.wrap_future(self._thread)
                if isinstance(value, Outcome):
                    return value
                value = await value if inspect.isawaitable(value) else value
            value = await drain(value)
            self.has_returned = True
            return await areturned(value)
        except asyncio.CancelledError as error:
            if self.outcome.cancelling():
                raise
            return raised(error)
        except BaseException as error:
            if isinstance(error, ToolInterrupted) and error.ongoing:
                self._thread = error.ongoing
            return raised(error)

    def _end(self, _: object) -> None:
        if self._thread:
            self._thread.add_done_callback(lambda _: self.ended.set_result(None))
        else:
            self.ended.set_result(None)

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

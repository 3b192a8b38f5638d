"""`ClientRun`: one client, or all those that the protocol gives no session, and their run."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

from mcp import types
from mcp.shared.subscriptions import ResourceUpdated, ServerEvent, event_to_notification

from toolsched.core.calls import Call, Result
from toolsched.core.errors import RunCancelled, ToolschedError
from toolsched.gateway.caller import Json, is_wanted
from toolsched.run import Run
from toolsched.scheduler import Scheduler
from toolsched.threads import call_soon
from toolsched.values.text import describe, without_token

logger = logging.getLogger("toolsched")

Notify = Callable[[types.ServerNotification], Awaitable[None]]

_MOST_UNSENT = 1000


class _HeldRun:
    """A run that many requests share. It has a task, as it is entered and left in the same one."""

    def __init__(self, run: Run, on_cancel: Callable[[], None]) -> None:
        self._on_cancel = on_cancel
        self.opened: asyncio.Future[Run] = asyncio.Future()
        self._is_over = asyncio.Event()
        self.task = asyncio.create_task(self._hold(run), context=contextvars.Context())

    def end(self) -> None:
        self._is_over.set()
        if self.opened.cancel():  # it may be waiting for a server to start
            self.task.cancel()

    def _report_cancel(self) -> None:
        if not self._is_over.is_set():
            self._on_cancel()

    async def _hold(self, run: Run) -> None:
        try:
            async with run:
                self.opened.set_result(run)
                loop, cancelled = asyncio.get_running_loop(), run._open_run.recorder.cancelled
                cancelled.add_done_callback(lambda _: call_soon(loop, self._report_cancel))
                if run.url:
                    logger.warning("A client's calls are at %s", without_token(run.url))
                await self._is_over.wait()
        except Exception as error:
            logger.warning("A client's run failed: %s", describe(error))
            if not self.opened.done():
                self.opened.set_exception(error)
                self.opened.exception()  # there may be nobody left to read it


class ClientRun:
    """A client's calls, and the notifications that it is owed.

    Its run opens at its first call, so that a client that only lists tools needs no Prefect.
    After `idle_seconds` without a call, a run that is shared or cancelled gives way to a new one.
    `stopped_until` is when an operator's stop will end, if the client makes no more calls.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runs: set[asyncio.Task[None]],
        idle_seconds: float,
        is_shared: bool = False,
    ) -> None:
        self.is_shared = is_shared
        self.log_level = "info"
        self.stopped_until = -math.inf
        self.watched: set[str] = set()
        self._scheduler = scheduler
        self._runs = runs
        self._idle_seconds = idle_seconds
        self._numbers = count(1)
        self._placing = asyncio.Lock()  # keeps the order of arrival while the run opens
        self._held: _HeldRun | None = None
        self._calls = 0
        self._idle: asyncio.TimerHandle | None = None
        self._idle_since = -math.inf
        self._is_closed = False
        self._news: asyncio.Queue[types.ServerNotification] = asyncio.Queue(_MOST_UNSENT)

    def new_call(self, name: str, arguments: Json) -> Call:
        return Call(id=str(next(self._numbers)), name=name, arguments=arguments)

    async def submit(self, call: Call, client_name: str | None) -> Result:
        """Run a call in the client's run. Raises `ToolschedError` if there is none to take it."""
        self._calls += 1
        if self._idle:
            self._idle.cancel()
        try:
            self._open(client_name)  # before the lock, so that all who wait share one attempt
            async with self._placing:
                result = await self._place(call, client_name)
            return await result
        finally:
            self._calls -= 1
            self._idle_since = time.monotonic()
            if self.is_shared and not (self._calls or self._is_closed):
                self._idle = asyncio.get_running_loop().call_later(
                    self._idle_seconds, self._end_run
                )

    def close(self) -> None:
        """Take no more calls, and end the run. It closes in its own task."""
        self._is_closed = True
        if self._idle:
            self._idle.cancel()
        self._end_run()

    def tell(self, news: ServerEvent | types.ServerNotification) -> None:
        if isinstance(news, ResourceUpdated) and news.uri not in self.watched:
            return
        notification = event_to_notification(news, {}) if isinstance(news, ServerEvent) else news
        if is_wanted(notification, self.log_level):
            with suppress(asyncio.QueueFull):
                self._news.put_nowait(notification)

    async def send_news(self, notify: Notify) -> None:
        """Send a legacy client what it is told, until cancelled."""
        while True:
            await notify(await self._news.get())

    def _end_run(self) -> None:
        if self._held:
            self._held.end()
            self._held = None

    def _open(self, client_name: str | None) -> _HeldRun:
        if self._is_closed:
            raise ToolschedError("its session has ended")
        if time.monotonic() < self.stopped_until:
            raise self._refusal()
        if not self._held or self._held.task.done():
            name = f"gateway for {client_name}" if client_name else "gateway"
            self._held = _HeldRun(self._scheduler.open(name=name), self._stop)
            self._runs.add(self._held.task)
            self._held.task.add_done_callback(self._runs.discard)
        return self._held

    async def _place(self, call: Call, client_name: str | None) -> Awaitable[Result]:
        run = await asyncio.shield((self._held or self._open(client_name)).opened)
        try:
            return run.submit(call)
        except RunCancelled:
            self._end_run()
            raise self._refusal() from None

    def _stop(self) -> None:
        """An operator has cancelled the run."""
        since = time.monotonic() if self._calls else self._idle_since
        self.stopped_until = since + self._idle_seconds
        self._end_run()

    def _refusal(self) -> RunCancelled:
        self.stopped_until = time.monotonic() + self._idle_seconds
        return RunCancelled(
            "an operator has stopped this client's calls. Tell the user. "
            f"Calls are taken again after {self._idle_seconds:g} s without one"
        )

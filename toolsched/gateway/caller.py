"""`McpCaller`: one request of a client, and the way back to that client while it is served."""

import asyncio
import math
import secrets
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, get_args

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import RootModel

from toolsched.threads import call_soon
from toolsched.tools.progress import report_to
from toolsched.values.text import strict

Context = ServerRequestContext[Any, Any]
Json = dict[str, Any]

Raw = RootModel[Json]
"""A result of any method, unread."""

LOG_LEVELS: tuple[str, ...] = get_args(types.LoggingLevel)
_HEARTBEAT = 2.0  # seconds of silence before a progress notification
_MOST_UNSENT = 1000  # notifications; a flood beyond them is dropped
_PARKED = "toolsched:"
_PARKED_SECONDS = 3600  # a call may end long before its client comes back for the result
_MOST_PARKED = 500  # their clients may all have left
_CAPABILITY = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}

current_mcp_caller: ContextVar["McpCaller | None"] = ContextVar("mcp caller", default=None)


def is_modern(ctx: Context) -> bool:
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS


@dataclass(frozen=True)
class _ProgressNote:
    done: float
    total: float | None
    message: str


class McpCaller:
    """One request of a client.

    `client` is equal for the requests of one client, as far as they can be told apart.
    """

    def __init__(self, ctx: Context, client: object | None, log_level: str | None) -> None:
        self.client = client or self
        self.log_level = log_level
        self.is_modern = is_modern(ctx)
        self.params = ctx.params or {}
        self.is_direct = True
        """Whether the upstream's request is the client's own, and not made by a program."""
        self.answer: Json | MCPError | None = None
        """What the upstream answered to a direct tool call."""
        self.questions: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self._ctx = ctx
        self.loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[_ProgressNote | types.ServerNotification | None] = asyncio.Queue()
        self._last = _ProgressNote(0, None, "")
        self._least = 0.0

    @property
    def capabilities(self) -> Json:
        declared = self._ctx.session.client_capabilities or types.ClientCapabilities()
        return declared.model_dump(
            by_alias=True, exclude_none=True, include=set(_CAPABILITY.values())
        )

    @property
    def name(self) -> str | None:
        """What the client calls itself."""
        known = self._ctx.session.client_params
        return known.client_info.name if known else None

    @property
    def takes_forms(self) -> bool:
        """A client that names no mode of elicitation has the mode `form`."""
        modes = self.capabilities.get("elicitation")
        return modes is not None and ("form" in modes or "url" not in modes)

    def start(self, work: Coroutine[Any, Any, Json]) -> None:
        """Do the work in a task of its own, which may outlive the request: see `Callers`."""
        variables = copy_context()
        variables.run(current_mcp_caller.set, self)
        variables.run(report_to, self.report)  # for a request that is relayed, and is no call
        self.task = asyncio.create_task(work, context=variables)
        self.task.add_done_callback(lambda _: self._news.put_nowait(None))

    def report(self, done: float, total: float | None = None, message: str = "") -> None:
        """Tell the client of progress, from any thread."""
        call_soon(self.loop, lambda: self.tell(_ProgressNote(done, total, message)))

    def tell(self, news: _ProgressNote | types.ServerNotification) -> None:
        if self._news.qsize() < _MOST_UNSENT and is_wanted(news, self.log_level):
            self._news.put_nowait(news)

    async def ask(self, request: Json) -> Json:
        """Put an upstream's request to the client, and return its answer."""
        if (needed := _CAPABILITY.get(request["method"])) not in self.capabilities:
            raise MCPError(types.INVALID_REQUEST, f"the client does not support {needed}")
        key = secrets.token_hex(8)
        if self.is_modern:
            answer: asyncio.Future[Json] = self.loop.create_future()
            self.questions[key] = request, answer
            self._news.put_nowait(None)
            try:
                return await answer
            finally:
                del self.questions[key]
        params = request.get("params") or {}
        if params.get("mode") == "url":  # only the legacy era has the id, and there it is required
            params = {"elicitationId": key} | params
        asked: Any = types.Request[Json, str](method=request["method"], params=params)
        related = ServerMessageMetadata(related_request_id=self._ctx.request_id)
        return (await self._ctx.session.send_request(asked, Raw, metadata=related)).root

    async def attend(self, ctx: Context) -> None:
        """Pass on the news, until the work is done or has a question for a modern client."""
        self._ctx = ctx
        while not (self._news.empty() and (self.task.done() or self.unanswered())):
            try:
                async with asyncio.timeout(_HEARTBEAT):
                    news = await self._news.get()
            except TimeoutError:
                news = self._last
            if isinstance(news, _ProgressNote):
                await self._report(news)
            elif news:
                await ctx.session.send_notification(news, ctx.request_id)

    def unanswered(self) -> Json:
        return {key: asked for key, (asked, answer) in self.questions.items() if not answer.done()}

    async def _report(self, news: _ProgressNote) -> None:
        """Progress must rise with each notification, so a repeat is raised by the least step."""
        done = max(news.done, self._least)
        self._last, self._least = news, math.nextafter(done, math.inf)
        await self._ctx.session.report_progress(done, news.total, strict(news.message) or None)


class Callers:
    """Serves requests. A modern client can only be asked by ending its request, though the
    upstream may be in mid-call. So the work is parked, and the client's retry finds it again.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Json]] = set()
        self._parked: dict[str, tuple[McpCaller, asyncio.TimerHandle]] = {}

    async def serve(
        self, ctx: Context, caller: McpCaller, work: Callable[[], Coroutine[Any, Any, Json]]
    ) -> Json:
        if str(caller.params.get("requestState")).startswith(_PARKED):
            caller = self._resume(caller.params)
        else:
            caller.start(work())
            self._tasks.add(caller.task)
            caller.task.add_done_callback(self._tasks.discard)
        try:
            await caller.attend(ctx)
        except BaseException:
            caller.task.cancel()
            raise
        return caller.task.result() if caller.task.done() else self._park(caller)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _park(self, caller: McpCaller) -> Json:
        state = _PARKED + secrets.token_urlsafe(32)
        expiry = asyncio.get_running_loop().call_later(_PARKED_SECONDS, self._give_up, state)
        self._parked[state] = caller, expiry
        if len(self._parked) > _MOST_PARKED:
            self._give_up(next(iter(self._parked)))
        questions = caller.unanswered()
        return {"resultType": "input_required", "inputRequests": questions, "requestState": state}

    def _give_up(self, state: str) -> None:
        caller, expiry = self._parked.pop(state)
        expiry.cancel()
        caller.task.cancel()

    def _resume(self, params: Mapping[str, Any]) -> McpCaller:
        if not (found := self._parked.pop(params["requestState"], None)):
            raise unknown_state()
        caller, expiry = found
        expiry.cancel()
        for key, answer in (params.get("inputResponses") or {}).items():
            with suppress(KeyError, asyncio.InvalidStateError):
                caller.questions[key][1].set_result(answer)
        return caller


def unknown_state() -> MCPError:
    return MCPError(types.INVALID_PARAMS, "this requestState is unknown, used or expired")


def is_wanted(news: object, log_level: str | None) -> bool:
    if not isinstance(news, types.LoggingMessageNotification):
        return True
    return bool(log_level and LOG_LEVELS.index(news.params.level) >= LOG_LEVELS.index(log_level))

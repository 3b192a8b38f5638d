"""`Gateway`: the MCP server's handlers, and the life of what is behind them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from mcp import types
from mcp.server import NotificationOptions, Server
from mcp.server.caching import CacheHint
from mcp.server.models import InitializationOptions
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ServerEvent, ToolsListChanged
from mcp.types.methods import CACHEABLE_METHODS

from toolsched.core.approvals import Answer, Approval
from toolsched.core.errors import ToolschedError
from toolsched.gateway import shapes
from toolsched.gateway.caller import Caller, Callers, Context, Json, is_modern
from toolsched.gateway.catalog import Catalog
from toolsched.gateway.relay import LISTS, Relay
from toolsched.gateway.session import ClientRun
from toolsched.gateway.upstream import VERSION, Upstream
from toolsched.mcp.config import ServerConfig
from toolsched.mcp.overrides import ServerOverride
from toolsched.mcp.tool import McpTool
from toolsched.scheduler import Scheduler
from toolsched.settings import Settings
from toolsched.tools.progress import reporter
from toolsched.tools.tool import AnyTool

_RUNS_FIRST = 1  # seconds; a client kills a server that takes more than a few to end


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        """Over HTTP the SDK offers no other way to say that lists change."""
        return super().create_initialization_options(NotificationOptions(True, True, True))


def _report_question(approval: Approval, answer: Future[Answer]) -> None:
    """As the call's progress, which is all of the wait that a client can show."""
    report, how = reporter(), approval.url or f"toolsched approve {approval.id}"
    report(0, None, f"Waiting for approval: {how}")
    answer.add_done_callback(lambda _: report(0))


class Gateway:
    """`scheduler` has the tools `own`, and no MCP servers: the gateway starts those itself."""

    def __init__(
        self,
        scheduler: Scheduler,
        own: Sequence[AnyTool],
        configs: Mapping[str, ServerConfig],
        settings: Settings,
    ) -> None:
        self._settings = settings
        self._upstreams = [
            Upstream(name, config, settings.mcp_overrides.get(name, ServerOverride()), self._hear)
            for name, config in configs.items()
        ]
        self._catalog = Catalog(
            scheduler, own, self._upstreams, lambda: self._announce(ToolsListChanged())
        )
        self._relay = Relay(self._upstreams, settings.gateway.list_wait)
        self._callers = Callers()
        self._bus = InMemorySubscriptionBus()
        self._background: set[asyncio.Task[None]] = set()
        idle_seconds = settings.gateway.idle_seconds
        self._new_session = partial(ClientRun, scheduler, self._background, idle_seconds)
        self._on_stdio, self._sessionless = self._new_session(), self._new_session(is_shared=True)
        self._on_http: dict[str, ClientRun] = {}
        self._attended: set[ClientRun] = set()
        self.server = self._server()
        scheduler._config.on_question = _report_question

    async def start(self) -> None:
        await self._catalog.start(self._settings.gateway.list_wait)
        told = [f"{u.name}: {u.instructions}" for u in self._upstreams if u.instructions]
        self.server.instructions = "\n\n".join(told) or None

    async def aclose(self) -> None:
        """Settle every call, end the runs, and stop the upstreams, even if Prefect is slow."""
        await self._callers.close()
        for session in (self._on_stdio, self._sessionless, *self._on_http.values()):
            session.end()
        ended = asyncio.gather(*self._background, return_exceptions=True)
        await asyncio.wait([ended], timeout=_RUNS_FIRST)
        await self._catalog.close()
        await asyncio.gather(ended, *(each.close() for each in self._upstreams))

    def _server(self) -> Server[Any]:
        server = _Server(
            "toolsched",
            version=VERSION,
            cache_hints=dict.fromkeys(CACHEABLE_METHODS, CacheHint()),  # type: ignore[arg-type]
            get_tool_input_schema=self._input_schema,
            on_list_tools=self._list_tools,
            on_subscriptions_listen=partial(self._listen, ListenHandler(self._bus)),
            on_subscribe_resource=self._subscribe,
            on_unsubscribe_resource=self._unsubscribe,
        )
        server.middleware.clear()  # its spans cost each call, and nothing here exports them
        add = server.add_request_handler
        add("tools/call", types.CallToolRequestParams, self._call_tool)
        add("logging/setLevel", types.SetLevelRequestParams, self._set_level)
        add("prompts/get", types.RequestParams, partial(self._pass, self._relay.get_prompt))
        add("resources/read", types.RequestParams, partial(self._pass, self._relay.read_resource))
        add("completion/complete", types.RequestParams, partial(self._pass, self._relay.complete))
        for method in LISTS:
            add(method, types.RequestParams, lambda ctx, _: self._relay.listing(ctx.method))
        server.add_notification_handler(
            "notifications/initialized", types.NotificationParams, self._attend
        )
        return server

    def _session(self, ctx: Context) -> ClientRun:
        if ctx.request is None:
            return self._on_stdio
        key = None if is_modern(ctx) else ctx.request.headers.get(MCP_SESSION_ID_HEADER)
        return self._on_http.get(key or "", self._sessionless)

    def _caller(self, ctx: Context) -> Caller:
        session = self._session(ctx)
        level: Any = (ctx.meta or {}).get(types.LOG_LEVEL_META_KEY)
        client = None if session.is_shared else session
        return Caller(ctx, client, level if is_modern(ctx) else session.log_level)

    async def _attend(self, ctx: Context, _: object) -> None:
        """A legacy session, from its handshake on. The SDK cancels this when the session ends."""
        key = "" if ctx.request is None else ctx.request.headers[MCP_SESSION_ID_HEADER]
        if key and key not in self._on_http:
            self._on_http[key] = self._new_session()
        if (session := self._session(ctx)) in self._attended:
            return
        self._attended.add(session)
        try:
            await session.attend(ctx)
        finally:
            self._attended.remove(session)
            self._on_http.pop(key, None)
            session.end()
            while session.watched:
                self._relay.unwatch(session.watched.pop())

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        self._catalog.retry()
        policy, tools = self._settings.spill, self._catalog.by_name.values()
        listed = [shapes.described(tool, shapes.cap_of(tool, policy)) for tool in tools]
        return types.ListToolsResult(tools=listed)

    def _input_schema(self, name: str) -> Json | None:
        return tool.parameters if (tool := self._catalog.by_name.get(name)) else None

    async def _call_tool(self, ctx: Context, params: types.CallToolRequestParams) -> Json:
        session, caller = self._session(ctx), self._caller(ctx)
        if not (tool := self._catalog.by_name.get(params.name)):
            self._catalog.retry()
        caller.is_direct = isinstance(tool, McpTool)
        known = None if session.is_shared else ctx.session.client_params

        async def work() -> Json:
            call = session.new_call(params.name, params.arguments or {})
            try:
                result = await session.submit(call, known.client_info.name if known else None)
            except ToolschedError as error:
                return shapes.failed(f"the call did not run, as {error}")
            return shapes.answered(result, caller, shapes.cap_of(tool, self._settings.spill))

        return await self._callers.serve(ctx, caller, work)

    async def _pass(
        self, relay: Callable[[Json], Awaitable[Json]], ctx: Context, _: object
    ) -> Json:
        async def work() -> Json:
            return await relay(dict(ctx.params or {}))

        return await self._callers.serve(ctx, self._caller(ctx), work)

    async def _set_level(self, ctx: Context, params: types.SetLevelRequestParams) -> Json:
        self._session(ctx).log_level = params.level
        return {}

    async def _subscribe(
        self, ctx: Context, params: types.SubscribeRequestParams
    ) -> types.EmptyResult:
        if params.uri not in (watched := self._session(ctx).watched):
            watched.add(params.uri)
            await self._relay.watch(params.uri)
        return types.EmptyResult()

    async def _unsubscribe(
        self, ctx: Context, params: types.UnsubscribeRequestParams
    ) -> types.EmptyResult:
        if params.uri in (watched := self._session(ctx).watched):
            watched.remove(params.uri)
            self._relay.unwatch(params.uri)
        return types.EmptyResult()

    async def _listen(
        self, stream: ListenHandler, ctx: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        with ExitStack() as watches:
            for uri in params.notifications.resource_subscriptions or ():
                watches.callback(self._relay.unwatch, uri)
                await self._relay.watch(uri)
            return await stream(ctx, params)

    def _hear(self, upstream: Upstream, news: ServerEvent | types.ServerNotification) -> None:
        if isinstance(news, ToolsListChanged):
            self._catalog.refresh(upstream)
        elif isinstance(news, ServerEvent):
            self._announce(news)
        elif self._on_stdio in self._attended:  # over HTTP, it may be about any client
            self._on_stdio.tell(news)

    def _announce(self, event: ServerEvent) -> None:
        for session in self._attended:
            session.tell(event)
        self._background.add(publishing := asyncio.create_task(self._bus.publish(event)))
        publishing.add_done_callback(self._background.discard)

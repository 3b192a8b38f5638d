"""`Gateway`: the MCP server's handlers, and the life of what is behind them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from mcp import types
from mcp.server import NotificationOptions, Server
from mcp.server.caching import CacheHint
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ServerEvent, ToolsListChanged
from mcp.types.methods import CACHEABLE_METHODS

from toolsched.core.errors import ToolschedError
from toolsched.events import tracing
from toolsched.events.listeners import listening
from toolsched.gateway import shapes
from toolsched.gateway.caller import Callers, Context, Json, McpCaller, is_modern
from toolsched.gateway.catalog import Catalog
from toolsched.gateway.client_run import ClientRun, Notify
from toolsched.gateway.events import tell_client
from toolsched.gateway.relay import LISTS, Relay
from toolsched.gateway.upstream import VERSION, Upstream
from toolsched.mcp.entry import ServerConfig
from toolsched.mcp.overrides import ServerOverride
from toolsched.mcp.tool import McpTool
from toolsched.scheduler import Scheduler
from toolsched.settings import Settings
from toolsched.threads import supervised
from toolsched.tools.tool import AnyTool

_RUNS_FIRST = 1  # seconds; a client kills a server that takes more than a few to end


class _ChangingServer(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        """Over HTTP the SDK offers no other way to say that lists change."""
        return super().create_initialization_options(NotificationOptions(True, True, True))


class Gateway:
    """An MCP `server` for any transport, with the upstreams and the clients' runs behind it.

    `scheduler` has the tools `own`, and no MCP servers: the gateway starts those itself.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        own: Sequence[AnyTool],
        configs: Mapping[str, ServerConfig],
        settings: Settings,
    ) -> None:
        self._scheduler = scheduler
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
        self.new_client = partial(ClientRun, scheduler, self._background, idle_seconds)
        self._on_stdio, self._sessionless = self.new_client(), self.new_client(is_shared=True)
        self._attended: set[ClientRun] = set()
        self.server = self._server()

    async def start(self) -> None:
        await self._catalog.start(self._settings.gateway.list_wait)
        told = [f"{u.name}: {u.instructions}" for u in self._upstreams if u.instructions]
        self.server.instructions = "\n\n".join(told) or None

    async def aclose(self) -> None:
        """Settle every call, end the runs, and stop the upstreams, even if Prefect is slow."""
        await self._callers.close()
        for client in (self._on_stdio, self._sessionless, *self._attended):
            client.close()
        ended = asyncio.gather(*self._background, return_exceptions=True)
        await asyncio.wait([ended], timeout=_RUNS_FIRST)
        await self._catalog.close()
        await asyncio.gather(ended, *(each.close() for each in self._upstreams))

    async def attend(self, client: ClientRun, notify: Notify, watched: Iterable[str] = ()) -> None:
        """Tell a legacy client of changes. Cancel this when its session ends, to end its run."""
        self._attended.add(client)
        try:
            await asyncio.gather(*(self._watch(client, uri) for uri in watched))
            await supervised("Notifying a client", partial(client.send_news, notify))
        finally:
            self._attended.remove(client)
            client.close()
            while client.watched:
                self._relay.unwatch(client.watched.pop())

    def _server(self) -> Server[Any]:
        server = _ChangingServer(
            "toolsched",
            version=VERSION,
            cache_hints=dict.fromkeys(CACHEABLE_METHODS, CacheHint()),  # type: ignore[arg-type]
            get_tool_input_schema=self._input_schema,
            on_list_tools=self._list_tools,
            on_subscriptions_listen=partial(self._listen, ListenHandler(self._bus)),
            on_subscribe_resource=self._subscribe,
            on_unsubscribe_resource=self._unsubscribe,
        )
        if not tracing.is_wanted():  # the SDK's spans cost each call, even if nothing exports them
            server.middleware.clear()
        add = server.add_request_handler
        add("tools/call", types.CallToolRequestParams, self._call_tool)
        add("logging/setLevel", types.SetLevelRequestParams, self._set_level)
        add("prompts/get", types.RequestParams, partial(self._pass, self._relay.get_prompt))
        add("resources/read", types.RequestParams, partial(self._pass, self._relay.read_resource))
        add("completion/complete", types.RequestParams, partial(self._pass, self._relay.complete))
        for method in LISTS:
            add(method, types.RequestParams, lambda ctx, _: self._relay.listing(ctx.method))
        server.add_notification_handler(
            "notifications/initialized", types.NotificationParams, self._on_initialized
        )
        return server

    def _client(self, ctx: Context) -> ClientRun:
        if ctx.request is None:
            return self._on_stdio
        own = ctx.lifespan_context  # a session on HTTP puts its client there
        return own if isinstance(own, ClientRun) else self._sessionless

    def _caller(self, ctx: Context) -> McpCaller:
        client = self._client(ctx)
        level: Any = (ctx.meta or {}).get(types.LOG_LEVEL_META_KEY)
        identity = None if client.is_shared else client
        return McpCaller(ctx, identity, level if is_modern(ctx) else client.log_level)

    async def _on_initialized(self, ctx: Context, _: object) -> None:
        """The SDK cancels this when the session ends. A session on HTTP is attended already."""
        if ctx.request is None and self._on_stdio not in self._attended:
            await self.attend(self._on_stdio, ctx.session.send_notification)

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        self._catalog.retry()
        policy, tools = self._settings.spill, self._catalog.by_name.values()
        listed = [shapes.described(tool, shapes.cap_of(tool, policy)) for tool in tools]
        return types.ListToolsResult(tools=listed)

    def _input_schema(self, name: str) -> Json | None:
        return tool.parameters if (tool := self._catalog.by_name.get(name)) else None

    async def _call_tool(self, ctx: Context, params: types.CallToolRequestParams) -> Json:
        client, caller = self._client(ctx), self._caller(ctx)
        if not (tool := self._catalog.by_name.get(params.name)):
            self._catalog.retry()
        caller.is_direct = isinstance(tool, McpTool)

        async def work() -> Json:
            call = client.new_call(params.name, params.arguments or {})
            try:
                with listening(partial(tell_client, self._scheduler, caller)):
                    result = await client.submit(call, None if client.is_shared else caller.name)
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
        self._client(ctx).log_level = params.level
        return {}

    async def _subscribe(
        self, ctx: Context, params: types.SubscribeRequestParams
    ) -> types.EmptyResult:
        await self._watch(self._client(ctx), params.uri)
        return types.EmptyResult()

    async def _watch(self, client: ClientRun, uri: str) -> None:
        if uri not in client.watched:
            client.watched.add(uri)
            await self._relay.watch(uri)

    async def _unsubscribe(
        self, ctx: Context, params: types.UnsubscribeRequestParams
    ) -> types.EmptyResult:
        if params.uri in (watched := self._client(ctx).watched):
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
        for client in self._attended:
            client.tell(event)
        self._background.add(publishing := asyncio.create_task(self._bus.publish(event)))
        publishing.add_done_callback(self._background.discard)

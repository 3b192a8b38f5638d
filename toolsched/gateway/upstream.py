"""`Upstream`: a connection that carries, besides calls, all that passes between its two ends."""

import asyncio
import contextvars
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

from mcp import Client, MCPError, types
from mcp.shared.subscriptions import (
    PromptsListChanged,
    ResourcesListChanged,
    ServerEvent,
    ToolsListChanged,
    event_from_wire,
)
from mcp.types.methods import INPUT_REQUIRED_METHODS, is_input_required
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from toolsched.core.errors import ConfigError, ToolError
from toolsched.gateway.attribution import OpenCalls
from toolsched.gateway.caller import (
    LOG_LEVELS,
    Json,
    McpCaller,
    Raw,
    current_mcp_caller,
    unknown_state,
)
from toolsched.mcp.connection import Connection, progress_callback
from toolsched.mcp.entry import ServerConfig
from toolsched.mcp.listing import mend_listings
from toolsched.mcp.overrides import ServerOverride
from toolsched.mcp.transport import ClientTransport
from toolsched.threads import supervised

T = TypeVar("T")
Send = Callable[[Any], Awaitable[Json]]
Hear = Callable[["Upstream", ServerEvent | types.ServerNotification], None]

VERSION = f"{version('toolsched')}+{secrets.token_hex(4)}"
"""What this process tells clients. By it, a gateway knows itself behind any address or bridge."""

_MOST_ROUNDS = 10
_PAUSE = 0.25  # seconds before a retry that the server asked for without a question
_PATIENCE = 2  # seconds for a server to take a setting
_RELISTEN = 5  # seconds after a stream of changes has broken
# The SDK fills these in anew, so that the upstream's span is under the gateway's.
_NOT_PASSED_ON = ("progressToken", "traceparent", "tracestate", "baggage")
_ASKS = {"type": "text", "text": "The server asks the client for more input."}
_LISTS = (ToolsListChanged(), PromptsListChanged(), ResourcesListChanged())
_ALL_LISTS = {f"{name}_list_changed": True for name in ("tools", "prompts", "resources")}


class Upstream(Connection):
    """One server behind the gateway, shared by all clients.

    `hear` gets the server's changes, and what it says outside any one client's call.
    """

    def __init__(self, name: str, config: ServerConfig, local: ServerOverride, hear: Hear) -> None:
        super().__init__(name, config, local, asyncio.get_running_loop)
        self.capabilities = types.ServerCapabilities()
        self.instructions: str | None = None
        self._hear = hear
        self._open_calls = OpenCalls()
        self._live: Client | None = None
        self._log_level: str | None = None
        self._watches: dict[str, asyncio.Task[None]] = {}

    def submit(self, method: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> asyncio.Task[T]:
        """Its tools run on its own loop, so there is no thread to cross."""
        self._check_open()
        return self._loop().create_task(method(*args))

    async def call(
        self, tool: str, arguments: dict[str, Any], read_only: bool
    ) -> types.CallToolResult:
        send = partial(super().call, tool, arguments, read_only)
        try:
            return await self._for_caller(send, read_only)
        except ToolError:
            if (caller := current_mcp_caller.get()) and isinstance(caller.answer, dict):
                caller.answer = None  # `_carry` kept it before the SDK found it not valid
            raise

    async def request(self, method: str, params: Json) -> Json:
        """Any request that changes nothing. Raises the server's `MCPError`, or `ToolError`."""
        request = types.Request[Json, str](method=method, params=params)

        async def send(client: Client) -> Json | MCPError:
            try:
                told = progress_callback()
                return (
                    await client.session.send_request(request, Raw, progress_callback=told)
                ).root
            except MCPError as error:
                if type(error) is not MCPError:  # the connection's fault, not the server's word
                    raise
                return error

        answer = await self._for_caller(partial(self._request, send, True), read_only=True)
        if isinstance(answer, MCPError):
            raise answer
        return answer

    async def watch(self, uri: str) -> None:
        """Hear of changes to a resource, also after the server is started again."""
        if uri in self._watches:
            return
        taken = asyncio.Event()
        self._watches[uri] = self._in_background(self._watch, uri, taken)
        with suppress(TimeoutError):
            await asyncio.wait_for(taken.wait(), _PATIENCE)

    async def close(self) -> None:
        for uri in list(self._watches):
            self.unwatch(uri)
        await super().close()

    def unwatch(self, uri: str) -> None:
        if watch := self._watches.pop(uri, None):
            watch.cancel()

    def _in_background(
        self, work: Callable[..., Awaitable[None]], *args: Any
    ) -> asyncio.Task[None]:
        following = supervised(f"Following the MCP server '{self.name}'", partial(work, *args))
        return asyncio.create_task(following, context=contextvars.Context())

    async def _for_caller(self, send: Callable[[], Awaitable[T]], read_only: bool) -> T:
        caller = current_mcp_caller.get()
        return await (self._open_calls.make(caller, send, read_only) if caller else send())

    @asynccontextmanager
    async def _client(self, transport: ClientTransport, **options: Any) -> AsyncIterator[Client]:
        # Started for a client, and not to be listed, it is a restart: its tools may have changed.
        changed = _LISTS if current_mcp_caller.get() else _LISTS[1:]
        current_mcp_caller.set(None)  # the session outlives the call that started it
        async with super()._client(
            transport,
            middleware=[self._carry],
            message_handler=self._on_notification,
            elicitation_callback=partial(self._on_request, "elicitation/create"),
            sampling_callback=partial(self._on_request, "sampling/createMessage"),
        ) as client:
            if client.server_info and client.server_info.version == VERSION:
                raise ConfigError("it is this gateway itself")
            self._live, self._log_level = client, None
            self.capabilities, self.instructions = client.server_capabilities, client.instructions
            for uri, stale in self._watches.items():
                stale.cancel()
                self._watches[uri] = self._in_background(self._watch, uri, asyncio.Event())
            for event in changed:
                self._hear(self, event)
            following = self._in_background(_listen, client, asyncio.Event(), _ALL_LISTS)
            try:
                yield client
            finally:
                following.cancel()

    async def _watch(self, uri: str, taken: asyncio.Event) -> None:
        client = self._live
        assert client
        if _is_modern(client):
            return await _listen(client, taken, {"resource_subscriptions": [uri]})
        await _set(client, "resources/subscribe", {"uri": uri})
        taken.set()
        try:
            await asyncio.Future()
        finally:
            await _set(client, "resources/unsubscribe", {"uri": uri})

    async def _carry(self, message: Any, send: Send) -> Json:
        """Client middleware: makes a request on the caller's behalf, and keeps a call's answer."""
        caller = current_mcp_caller.get()
        if not caller or message.method not in INPUT_REQUIRED_METHODS:
            return await mend_listings(message, send)  # a layer of its own would slow every call
        caller.answer = None
        try:
            answer = await self._ask_for(caller, await self._as_from(caller, message), send)
        except MCPError as error:
            caller.answer = error if caller.is_direct else None
            raise
        caller.answer = answer if caller.is_direct else None
        if message.method == "tools/call" and is_input_required(answer):
            return {"resultType": "complete", "content": [_ASKS]}  # for the log and the UI
        return answer

    async def _as_from(self, caller: McpCaller, message: Any) -> Any:
        """The request, with what the client attached to its own."""
        assert self._live
        own = caller.params if caller.is_direct else {}
        meta = {
            key: value
            for key, value in (own.get("_meta") or {}).items()
            if key not in _NOT_PASSED_ON and not key.startswith("io.modelcontextprotocol/")
        }
        rounds = {key: own[key] for key in ("inputResponses", "requestState") if key in own}
        if _is_modern(self._live):
            meta[types.CLIENT_CAPABILITIES_META_KEY] = caller.capabilities
            meta[types.LOG_LEVEL_META_KEY] = caller.log_level
            message = replace(message, params={**message.params, **rounds})
        elif rounds.get("requestState"):
            raise unknown_state()
        elif caller.log_level and self.capabilities.logging is not None:
            await self._lower_log_level(self._live, caller.log_level)
        return message.with_meta(meta) if meta else message

    async def _lower_log_level(self, client: Client, level: str) -> None:
        """A legacy server has one level for all. Each client's own is applied on the way back."""
        if not self._log_level or LOG_LEVELS.index(level) < LOG_LEVELS.index(self._log_level):
            self._log_level = level
            await _set(client, "logging/setLevel", {"level": level})

    async def _ask_for(self, caller: McpCaller, message: Any, send: Send) -> Json:
        """Send the request, and send it again with the client's answers while the server asks.

        A modern client that made the request itself gets the questions as its result instead.
        """
        retry = message
        for _ in range(_MOST_ROUNDS):
            answer = await send(retry)
            if not is_input_required(answer) or (caller.is_modern and caller.is_direct):
                return answer
            if not (questions := answer.get("inputRequests") or {}):
                await asyncio.sleep(_PAUSE)
            more: Json = {key: answer[key] for key in ["requestState"] if key in answer}
            more["inputResponses"] = {key: await caller.ask(q) for key, q in questions.items()}
            retry = replace(message, params={**message.params, **more})
        raise MCPError(types.INTERNAL_ERROR, f"it still asks for input after {_MOST_ROUNDS} rounds")

    async def _on_request(self, method: str, _: object, params: types.RequestParams) -> Any:
        # Over HTTP the SDK handles a request in the context of the call on whose stream it came.
        caller = current_mcp_caller.get() or await self._open_calls.asker()
        asked = params.model_dump(by_alias=True, mode="json", exclude_none=True)
        return await caller.ask({"method": method, "params": asked})

    async def _on_notification(self, message: types.ServerNotification | Exception) -> None:
        if isinstance(message, types.LoggingMessageNotification | types.ElicitCompleteNotification):
            if caller := current_mcp_caller.get() or self._open_calls.caller():
                caller.tell(message)
            else:
                self._hear(self, message)
        elif not isinstance(message, Exception) and (
            event := event_from_wire(message.method, message.model_dump()["params"])
        ):
            self._hear(self, event)


def _is_modern(client: Client) -> bool:
    return client.protocol_version in MODERN_PROTOCOL_VERSIONS


async def _set(client: Client, method: str, params: Json) -> None:
    """A server that refuses a setting only has less to say."""
    with suppress(Exception):
        request = types.Request[Json, str](method=method, params=params)
        await client.session.send_request(request, Raw, _PATIENCE)


async def _listen(client: Client, taken: asyncio.Event, wanted: Json) -> None:
    """Hold a modern stream of changes open. They arrive at the message handler, as legacy ones."""
    while _is_modern(client):
        try:
            async with client.listen(**wanted) as changes:
                taken.set()
                async for _ in changes:
                    pass
        except Exception as error:
            taken.set()
            if type(error) is MCPError and error.code == types.METHOD_NOT_FOUND:
                return
        await asyncio.sleep(_RELISTEN)

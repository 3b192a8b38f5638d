"""The sessions of legacy clients on HTTP.

Many clients leave without ending their session, and such a client looks the same as an idle one.
So a session with no open request is *suspended* when it is old, or when there are too many: its
run and its tasks end, and only what the client has said of itself is kept. Its next request resumes
it, and the client notices nothing. The SDK's own session manager can only keep or forget a session.
"""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache
from mcp import types
from mcp.server.connection import Connection
from mcp.server.runner import serve_connection
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, StreamableHTTPServerTransport
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.shared.transport_context import TransportContext
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from toolsched.gateway.server import Gateway
from toolsched.values.text import describe

logger = logging.getLogger("toolsched")

MOST_IDLE = 64  # sessions; each may have a run, and so a file, open
_IDLE_SECONDS = 30 * 60
_SUSPENDED_BYTES = 32 * 2**20  # about 50,000 sessions
_UNKNOWN = {"code": types.INVALID_REQUEST, "message": "Session not found"}


@dataclass(frozen=True, slots=True)
class _Suspended:
    """All that is needed to resume a session."""

    protocol_version: str
    handshake: str  # as JSON, which takes a fraction of a model's memory
    log_level: str
    watched: Sequence[str]
    stopped_until: float

    def size(self) -> int:
        return min(_SUSPENDED_BYTES, 500 + len(self.handshake) + sum(map(len, self.watched)))


class _HttpSession:
    """A session that is not suspended. It lasts as long as its `task`."""

    def __init__(
        self, gateway: Gateway, transport: StreamableHTTPServerTransport, before: _Suspended | None
    ) -> None:
        self.requests = 0
        self._gateway = gateway
        self._transport = transport
        self._client = gateway.new_client()
        self._connection: Connection | None = None
        self._is_ready = asyncio.Event()
        self.task = asyncio.create_task(self._serve(before), context=contextvars.Context())

    @property
    def is_established(self) -> bool:
        """True from the client's handshake until its DELETE."""
        has_greeted = self._connection and self._connection.client_params
        return bool(has_greeted) and not self._transport.is_terminated

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._is_ready.wait()
        await self._transport.handle_request(scope, receive, send)

    def suspended(self) -> _Suspended:
        assert self._connection and self._connection.client_params
        return _Suspended(
            self._connection.protocol_version,
            self._connection.client_params.model_dump_json(by_alias=True, exclude_none=True),
            self._client.log_level,
            tuple(self._client.watched),
            self._client.stopped_until,
        )

    async def _serve(self, before: _Suspended | None) -> None:
        try:
            async with self._transport.connect() as streams, asyncio.TaskGroup() as tasks:
                dispatcher = JSONRPCDispatcher[TransportContext](
                    *streams, inline_methods=frozenset({"initialize"})
                )
                self._connection = connection = Connection.for_loop(dispatcher)
                if before:
                    self._restore(connection, before)
                notify, watched = partial(_notify, connection), before.watched if before else ()
                attending = tasks.create_task(self._gateway.attend(self._client, notify, watched))
                self._is_ready.set()
                server, client = self._gateway.server, self._client
                await serve_connection(
                    server, dispatcher, connection=connection, lifespan_state=client
                )
                attending.cancel()
        except Exception as error:
            logger.warning("A session failed, and resumes on its next request: %s", describe(error))
            self._is_ready.set()

    def _restore(self, connection: Connection, before: _Suspended) -> None:
        handshake = types.InitializeRequestParams.model_validate_json(before.handshake)
        connection.client_params, connection.protocol_version = handshake, before.protocol_version
        connection.initialized.set()
        self._client.log_level, self._client.stopped_until = before.log_level, before.stopped_until


class HttpSessions:
    """The ASGI app that takes the requests of the legacy era."""

    def __init__(self, gateway: Gateway, security: TransportSecuritySettings) -> None:
        self._gateway = gateway
        self._security = security
        self._tasks: set[asyncio.Task[None]] = set()
        self._live: dict[str, _HttpSession] = {}
        self._idle: dict[str, asyncio.TimerHandle] = {}  # the longest idle comes first
        self._suspended = LRUCache[str, _Suspended](_SUSPENDED_BYTES, _Suspended.size)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(MCP_SESSION_ID_HEADER)
        if given is not None and given not in self._live and given not in self._suspended:
            refusal = JSONResponse({"jsonrpc": "2.0", "id": None, "error": _UNKNOWN}, 404)
            return await refusal(scope, receive, send)
        id_ = given or secrets.token_hex(16)
        session = self._live.get(id_) or self._start(id_)
        self._stop_timer(id_)
        session.requests += 1
        try:
            await session.handle(scope, receive, send)
        finally:
            session.requests -= 1
            if not session.requests and self._live.get(id_) is session:
                self._on_idle(id_, session)

    async def aclose(self) -> None:
        for id_, session in list(self._live.items()):
            self._end(id_, session)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, id_: str) -> _HttpSession:
        transport = StreamableHTTPServerTransport(id_, security_settings=self._security)
        before = self._suspended.pop(id_, None)
        session = self._live[id_] = _HttpSession(self._gateway, transport, before)
        self._tasks.add(session.task)
        session.task.add_done_callback(self._tasks.discard)
        session.task.add_done_callback(lambda _: self._end(id_, session))
        return session

    def _on_idle(self, id_: str, session: _HttpSession) -> None:
        if not session.is_established:
            self._end(id_, session)
            return
        loop = asyncio.get_running_loop()
        self._idle[id_] = loop.call_later(_IDLE_SECONDS, self._end, id_, session)
        if len(self._idle) > MOST_IDLE:
            oldest = next(iter(self._idle))
            self._end(oldest, self._live[oldest])

    def _end(self, id_: str, session: _HttpSession) -> None:
        """Suspend a session that is established, and forget any other."""
        if self._live.get(id_) is session:
            del self._live[id_]
            self._stop_timer(id_)
            if session.is_established:
                self._suspended[id_] = session.suspended()
            session.task.cancel()

    def _stop_timer(self, id_: str) -> None:
        if timer := self._idle.pop(id_, None):
            timer.cancel()


async def _notify(connection: Connection, notification: types.ServerNotification) -> None:
    message = notification.model_dump(by_alias=True, mode="json", exclude_none=True)
    await connection.notify(message["method"], message.get("params"))

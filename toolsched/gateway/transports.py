"""Serves the gateway on standard input and output, or on streamable HTTP."""

import asyncio
import ipaddress
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Generator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import cast

import anyio
import uvicorn
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend, RequireAuthMiddleware
from mcp.server.auth.provider import AccessToken
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import RequestBodyLimitMiddleware, TransportSecuritySettings
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import SecretStr
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from toolsched.core.errors import ConfigError
from toolsched.gateway.peers import can_tell_users, user_of
from toolsched.gateway.server import Gateway
from toolsched.gateway.sessions import HttpSessions
from toolsched.threads import call_soon, start_thread
from toolsched.values.text import utf8

logger = logging.getLogger("toolsched")

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_CLOSE_SECONDS = 5  # seconds for a transport to close
_LARGEST_REQUEST = 64 * 2**20
_OTHER_USER = (
    "This gateway serves only the user who started it. "
    "To admit others, give it a bearer token in TOOLSCHED_GATEWAY__TOKEN."
)


class StdioEndpoint:
    """Takes both streams for the protocol. From then on, tools read nothing and print to stderr.

    It stands in for the SDK's files, which cannot be cancelled in mid-read, so that a signal would
    wait for the next line, and which go to a thread and back three times for each call.
    """

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), encoding="utf-8", errors="replace")
        self._output = os.fdopen(os.dup(1), "wb")
        self._unwritten: SimpleQueue[str] = SimpleQueue()
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    async def serve(self, gateway: Gateway) -> None:
        server, file = gateway.server, cast(anyio.AsyncFile[str], self)
        written = start_thread(self._write_all)
        try:
            async with stdio_server(file, file) as (read, write):
                await server.run(read, write, server.create_initialization_options())
        finally:
            self._unwritten.put("")
            await asyncio.wait([asyncio.wrap_future(written)], timeout=_CLOSE_SECONDS)

    async def __aiter__(self) -> AsyncIterator[str]:
        loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

        def read() -> None:
            for line in self._input:
                call_soon(loop, partial(lines.put_nowait, line))

        start_thread(read).add_done_callback(
            lambda _: call_soon(loop, partial(lines.put_nowait, ""))
        )
        while line := await lines.get():
            yield line

    async def write(self, line: str) -> None:
        self._unwritten.put(line)

    async def flush(self) -> None:
        """`_write_all` does it."""

    def _write_all(self) -> None:
        with suppress(OSError), self._output:  # a client that has gone also ends the input
            for line in iter(self._unwritten.get, ""):
                self._output.write(line.encode())
                self._output.flush()


class HttpEndpoint:
    """Serves streamable HTTP. It binds at once, so a bad address fails before upstreams start."""

    def __init__(self, host: str, port: int, token: SecretStr | None) -> None:
        self._token = token
        self._is_local = is_loopback(host)
        if not (self._is_local or token):
            raise ConfigError(
                f"other machines could reach {host}, so clients must show a bearer token; "
                "set one in TOOLSCHED_GATEWAY__TOKEN"
            )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:
            raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
        self._host = f"[{host}]" if ":" in host else host
        self.url = f"http://{self._host}:{self._listener.getsockname()[1]}/mcp"

    async def serve(self, gateway: Gateway) -> None:
        hosts = [f"{name}:*" for name in (*_LOOPBACK, self._host)]
        security = TransportSecuritySettings(
            allowed_hosts=hosts,
            allowed_origins=[f"http://{host}" for host in hosts],
            validate_host=self._is_local,  # elsewhere it has names that only others know
        )
        modern = StreamableHTTPSessionManager(
            gateway.server, security_settings=security, max_request_body_size=_LARGEST_REQUEST
        )
        async with modern.run(), aclosing(HttpSessions(gateway, security)) as sessions:
            legacy = RequestBodyLimitMiddleware(sessions, _LARGEST_REQUEST)
            app: ASGIApp = _ByEra(legacy, modern.handle_request)
            if self._token:
                backend = BearerAuthBackend(_OneToken(self._token))
                app = AuthenticationMiddleware(RequireAuthMiddleware(app, []), backend)
            await self._listen(Starlette(routes=[Route("/mcp", app)]))

    async def _listen(self, app: ASGIApp) -> None:
        config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False)
        if not self._token and can_tell_users(self._listener):
            config.http = _SameUserProtocol
        elif not self._token:
            logger.warning(
                "This system does not say whose a connection is, so every user of the machine "
                "is admitted. To prevent that, set TOOLSCHED_GATEWAY__TOKEN."
            )
        web = _WebServer(config)
        logger.warning("Serving MCP at %s", self.url)
        serving = asyncio.create_task(web.serve([self._listener]))
        try:
            await asyncio.shield(serving)
        finally:
            web.should_exit = True
            await asyncio.wait([serving], timeout=_CLOSE_SECONDS)


@dataclass(frozen=True)
class _ByEra:
    """Hands a request to the ASGI app for its era of the protocol."""

    legacy: ASGIApp
    modern: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        version = Headers(scope=scope).get(MCP_PROTOCOL_VERSION_HEADER)
        is_legacy = version is None or version in HANDSHAKE_PROTOCOL_VERSIONS
        await (self.legacy if is_legacy else self.modern)(scope, receive, send)


class _SameUserProtocol(H11Protocol):
    """An HTTP connection on which every request is refused, unless it is this user's."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if not (self.client and self.server) or user_of(self.client, self.server) != os.geteuid():
            self.app = PlainTextResponse(_OTHER_USER, 403, {"Connection": "close"})


class _WebServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """Leave the signals alone, as the gateway handles them."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up first, since a stream of changes never ends by itself."""
        for connection in list(self.server_state.connections):
            connection.transport.close()
        await super().shutdown(sockets)


@dataclass(frozen=True)
class _OneToken:
    token: SecretStr

    async def verify_token(self, token: str) -> AccessToken | None:
        is_right = secrets.compare_digest(utf8(token), utf8(self.token.get_secret_value()))
        return AccessToken(token=token, client_id="toolsched", scopes=[]) if is_right else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

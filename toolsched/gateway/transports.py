"""Serves the gateway on standard input and output, or on streamable HTTP."""

import asyncio
import ipaddress
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

import anyio
import uvicorn
from mcp.server import Server
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import AnyHttpUrl, SecretStr

from toolsched.core.errors import ConfigError
from toolsched.threads import call_soon, start_thread
from toolsched.values.text import utf8

logger = logging.getLogger("toolsched")

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_PATIENCE = 5  # seconds for a transport to close
_LARGEST_REQUEST = 64 * 2**20


class Stdio:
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

    async def serve(self, server: Server[Any]) -> None:
        file = cast(anyio.AsyncFile[str], self)
        written = start_thread(self._write_all)
        try:
            async with stdio_server(file, file) as (read, write):
                await server.run(read, write, server.create_initialization_options())
        finally:
            self._unwritten.put("")
            await asyncio.wait([asyncio.wrap_future(written)], timeout=_PATIENCE)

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


class Http:
    """Binds at once, so that a bad address fails before any upstream starts."""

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

    async def serve(self, server: Server[Any]) -> None:
        hosts = [f"{name}:*" for name in (*_LOOPBACK, self._host)]
        guard: dict[str, Any] = {}
        if self._token:
            guard["auth"] = AuthSettings(issuer_url=AnyHttpUrl(self.url), resource_server_url=None)
            guard["token_verifier"] = _OneToken(self._token)
        app = server.streamable_http_app(
            max_request_body_size=_LARGEST_REQUEST,
            transport_security=TransportSecuritySettings(
                allowed_hosts=hosts,
                allowed_origins=[f"http://{host}" for host in hosts],
                validate_host=self._is_local,  # elsewhere it has names that only others know
            ),
            **guard,
        )
        web = _WebServer(uvicorn.Config(app, log_config=None, access_log=False))
        logger.warning("Serving MCP at %s", self.url)
        serving = asyncio.create_task(web.serve([self._listener]))
        try:
            await asyncio.shield(serving)
        finally:
            web.should_exit = True
            await asyncio.wait([serving], timeout=_PATIENCE)


class _WebServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """The gateway handles them."""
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

"""A server as a child process that speaks JSON lines.

The SDK's own transport misses the death of a server whose helpers keep its pipes open, leaves
those helpers running, and logs a traceback for each stray line that a server prints.
"""

import asyncio
import json
import math
import os
import re
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import pairwise
from typing import Any

import anyio
from anyio.abc import ObjectSendStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.message import SessionMessage

from toolsched.mcp.entry import ServerConfig
from toolsched.mcp.transport import ClientTransport, Streams
from toolsched.threads import shielded
from toolsched.values.text import printable, to_json, utf8

_STDIN, _STDOUT = 0, 1
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TAIL_BYTES = 1000
_MOST_UNREAD = 200
_PATIENCE = 2  # seconds that a server has to end, after each way of asking
_LAST_OUTPUT = 0.1  # seconds for the pipes of an ended server to empty


class StdioClientTransport(ClientTransport, asyncio.SubprocessProtocol):
    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        self._env: dict[str, str] = {}
        self._line = bytearray()
        self._tail = b""
        self._exited = asyncio.Event()
        self._pipes_closed = asyncio.Event()
        self._inbox, self._received = anyio.create_memory_object_stream[SessionMessage](math.inf)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Streams]:
        config = self.config
        self._env = env = get_default_environment() | config.environment()
        command = _command_line(config, env.get("PATH"))
        with self._inbox, self._received:
            self._child, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *command, env=env, cwd=config.cwd, start_new_session=True
            )
            stdin = self._child.get_pipe_transport(_STDIN)
            assert isinstance(stdin, asyncio.WriteTransport)
            try:
                yield self._received, _Lines(stdin)
            finally:
                stdin.close()
                await shielded(asyncio.create_task(self._stop()))

    def _given(self) -> Iterable[tuple[str, str]]:
        yield from self._env.items()
        for before, argument in pairwise(["", *self.config.args]):
            if flag := re.fullmatch("(-[^=]+)=(.*)", argument):
                yield flag[1], flag[2]
            else:
                yield before if re.fullmatch("-[^=]+", before) else "", argument

    def _why(self, error: BaseException) -> str:
        why = super()._why(error)
        if self._exited.is_set() and isinstance(error, ConnectionClosedError):
            why = f"it exited with code {self._child.get_returncode()}"
        # The first word of a tail that was cut may be the end of a secret, which no mask finds.
        kept = re.sub(rb"^\S+", b"", self._tail) if len(self._tail) == _TAIL_BYTES else self._tail
        tail = printable(kept.decode(errors="replace")).strip()
        return f"{why}. The end of its stderr:\n{tail}" if tail and self.is_over.is_set() else why

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT:
            self._keep(data)
            return
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._line = self._line + end, bytearray()
            self._receive(line.decode("utf-8-sig", "replace"))
        self._line += rest

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            self._hang_up()

    def process_exited(self) -> None:
        self._exited.set()
        self._hang_up()

    def connection_lost(self, exc: Exception | None) -> None:
        self._pipes_closed.set()

    def _receive(self, line: str) -> None:
        try:
            # Unlike pydantic, the json module takes half an emoji, which JavaScript may send.
            # It is spelled out, as no message that holds one could be passed on.
            data = json.loads(line)
            message = _message(json.loads(to_json(data)) if _SURROGATE.search(line) else data)
        except (ValueError, RecursionError):
            self._keep(utf8(f"{line}\n"))
            return
        if not isinstance(message, types.JSONRPCNotification) or self._takes(message):
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                self._inbox.send_nowait(SessionMessage(message))

    def _takes(self, notification: types.JSONRPCNotification) -> bool:
        """Whether to pass it on: not in a flood, nor if the SDK would log it as malformed."""
        if self._inbox.statistics().current_buffer_used > _MOST_UNREAD:
            return False
        with suppress(ValueError):
            return bool(types.server_notification_adapter.validate_python(dict(notification)))
        return False

    def _keep(self, output: bytes) -> None:
        self._tail = (self._tail + output)[-_TAIL_BYTES:]

    def _hang_up(self) -> None:
        self.is_over.set()
        asyncio.get_running_loop().call_later(_LAST_OUTPUT, self._inbox.close)

    async def _stop(self) -> None:
        """Give the server, whose input is closed, time to exit. Then end its process group."""
        await _within_patience(self._exited)
        if sys.platform != "win32":
            for number in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._child.get_pid(), number)
                await _within_patience(self._pipes_closed)
        self._child.close()
        self.server_ended.set()


class _Lines(ObjectSendStream[SessionMessage]):
    def __init__(self, pipe: asyncio.WriteTransport) -> None:
        self._pipe = pipe

    async def send(self, item: SessionMessage) -> None:
        if self._pipe.is_closing():
            raise anyio.BrokenResourceError
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        self._pipe.write(f"{line}\n".encode())

    async def aclose(self) -> None:
        self._pipe.close()


def _command_line(config: ServerConfig, path: str | None) -> list[str]:
    """The program and its arguments, which some editors let stand within `command`."""
    for program, *words in ([config.command], config.command.split()):
        if found := shutil.which(program, path=path):
            return [found, *words, *config.args]
    return [config.command, *config.args]


def _message(data: Any) -> types.JSONRPCMessage:
    """A malformed answer becomes an error, so that its request does not wait for ever."""
    try:
        return types.jsonrpc_message_adapter.validate_python(data, by_name=False)
    except ValueError:
        if not (isinstance(data, dict) and "jsonrpc" in data and "method" not in data):
            raise
    error = types.ErrorData(code=types.PARSE_ERROR, message="its answer is not valid JSON-RPC")
    return types.JSONRPCError(jsonrpc="2.0", id=data.get("id"), error=error)


async def _within_patience(event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), _PATIENCE)

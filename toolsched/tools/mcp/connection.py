"""The connection to one MCP server. Everything here runs on the loop of its `McpServers`."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from typing import IO, Any

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from toolsched.core.errors import ToolError, ToolInterrupted
from toolsched.core.text import describe, printable
from toolsched.tools.mcp.config import ServerConfig

_STDERR_TAIL = 1000
_MOST_PAGES = 1000


class _Session:
    """One life of a connection. It has a task, as a client is entered and left in the same one."""

    def __init__(self, config: ServerConfig) -> None:
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        # A file never fills, as an unread pipe would when a server logs a lot.
        self.stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.task = asyncio.create_task(self._live(config))

    async def _live(self, config: ServerConfig) -> None:
        try:
            async with AsyncExitStack() as stack:
                transport = await _transport(config, self.stderr, stack)
                # A result that breaks its own output schema still tells what the call did.
                client = Client(transport, validate_tool_results=False)
                self.client.set_result(await stack.enter_async_context(client))
                await asyncio.Event().wait()
        except Exception as error:
            if not self.client.done():
                self.client.set_exception(error)

    def last_words(self) -> str:
        self.stderr.seek(max(0, self.stderr.seek(0, 2) - _STDERR_TAIL))
        tail = printable(self.stderr.read().decode(errors="replace")).strip()
        return f". The end of its stderr:\n{tail}" if tail else ""


async def _transport(config: ServerConfig, stderr: IO[Any], stack: AsyncExitStack) -> Any:
    if config.command:
        parameters = StdioServerParameters(
            command=config.command, args=config.args, env=config.env, cwd=config.cwd
        )
        return stdio_client(parameters, errlog=stderr)  # type: ignore[arg-type]
    assert config.url
    if config.type == "sse":
        return sse_client(config.url, headers=config.headers)
    timeout = httpx2.Timeout(30, read=None)  # the tool's own timeout bounds a call
    http = httpx2.AsyncClient(headers=config.headers, timeout=timeout, follow_redirects=True)
    return streamable_http_client(
        config.url,
        http_client=await stack.enter_async_context(http),
        max_sse_event_size=None,
        keep_open_on_network_error=True,
    )


class Connection:
    """Connects on first use, and again after the server is lost. It never repeats a call."""

    def __init__(self, name: str, config: ServerConfig, start_timeout: float) -> None:
        self._name = name
        self._config = config
        self._start_timeout = start_timeout
        self._session: _Session | None = None
        self._ending: set[asyncio.Task[None]] = set()

    async def list_tools(self) -> list[types.Tool]:
        session, client = await self._connect()
        tools: dict[str, types.Tool] = {}
        cursors: list[str | None] = [None]
        try:
            async with asyncio.timeout(self._start_timeout):
                # A server may repeat a tool, hand out a cursor twice, or never stop paging.
                while len(cursors) <= _MOST_PAGES:
                    page = await client.list_tools(cursor=cursors[-1])
                    tools |= {tool.name: tool for tool in page.tools if tool.name not in tools}
                    if not page.next_cursor or page.next_cursor in cursors:
                        break
                    cursors.append(page.next_cursor)
        except Exception as error:
            raise self._lose(session, ToolError, "did not list its tools", error) from None
        return list(tools.values())

    async def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        session, client = await self._connect()
        try:
            return await client.call_tool(tool, arguments)
        except SessionNotFoundError:  # a restarted server refused the request unread
            self._drop(session)
            _, client = await self._connect()
            return await client.call_tool(tool, arguments)
        except ConnectionClosedError as error:
            raise self._lose(session, ToolInterrupted, "went away during the call", error) from None
        except MCPError as error:
            raise ToolError(str(error)) from None

    async def close(self) -> None:
        if self._session:
            self._drop(self._session)
        if self._ending:
            await asyncio.wait(self._ending)

    async def _connect(self) -> tuple[_Session, Client]:
        if self._session and self._session.task.done():
            self._drop(self._session)
        session = self._session = self._session or _Session(self._config)
        try:
            return session, await asyncio.wait_for(
                asyncio.shield(session.client), self._start_timeout
            )
        except Exception as error:
            raise self._lose(session, ToolError, "failed to start", error) from None

    def _lose(
        self, session: _Session, kind: type[ToolError], what: str, cause: Exception
    ) -> ToolError:
        self._drop(session)
        is_timeout = isinstance(cause, TimeoutError)
        why = f"no answer in {self._start_timeout:g} s" if is_timeout else describe(cause)
        return kind(f"the MCP server '{self._name}' {what} ({why}){session.last_words()}")

    def _drop(self, session: _Session) -> None:
        if self._session is session:
            self._session = None
            session.task.cancel()
            self._ending.add(session.task)
            session.task.add_done_callback(self._ending.discard)

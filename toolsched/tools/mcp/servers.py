"""Turns configured MCP servers into tools. The connections live on a loop of their own."""

import asyncio
import atexit
import contextvars
import logging
from collections.abc import Mapping
from typing import Any

from mcp import types

from toolsched.core.errors import ConfigError, ToolError
from toolsched.core.text import printable
from toolsched.threads import spawn
from toolsched.tools.arguments import schema_validator
from toolsched.tools.claims import paths
from toolsched.tools.mcp.config import ServerConfig, ServerOverride, ToolOverride, hints_from
from toolsched.tools.mcp.connection import Connection
from toolsched.tools.mcp.content import render
from toolsched.tools.render import Rendered
from toolsched.tools.tool import AnyTool, Tool

logger = logging.getLogger("toolsched")


class McpServers:
    """A server that fails to start is left out, with a warning and an entry in `failures`."""

    def __init__(
        self, configs: Mapping[str, ServerConfig], overrides: Mapping[str, ServerOverride]
    ) -> None:
        self.tools: list[AnyTool] = []
        self.failures: dict[str, str] = {}
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = contextvars.Context().run(spawn, self._loop.run_forever)
        local = {name: overrides.get(name, ServerOverride()) for name in configs}
        self._connections = {
            name: Connection(name, config, local[name].start_timeout)
            for name, config in configs.items()
        }
        atexit.register(self.close)
        listings = {
            name: asyncio.run_coroutine_threadsafe(connection.list_tools(), self._loop)
            for name, connection in self._connections.items()
        }
        try:
            for name, listing in listings.items():
                try:
                    self._add(name, listing.result(), local[name], configs[name].cwd)
                except ToolError as error:
                    self.failures[f"{name}__"] = str(error)
                    logger.warning("Its tools are left out, as %s", printable(str(error)))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)

        async def close_all() -> None:
            await asyncio.gather(*(each.close() for each in self._connections.values()))

        asyncio.run_coroutine_threadsafe(close_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.result()
        self._loop.close()

    def _add(
        self, server: str, listed: list[types.Tool], local: ServerOverride, cwd: str | None
    ) -> None:
        # A misspelt override would leave a writer running beside readers, so it is an error.
        if unknown := local.tools.keys() - {tool.name for tool in listed}:
            raise ConfigError(
                f"mcp_overrides names {', '.join(sorted(unknown))}, "
                f"which the MCP server '{server}' does not have"
            )
        self.tools += [self._tool(server, tool, local, local.root or cwd or ".") for tool in listed]

    def _tool(self, server: str, listed: types.Tool, local: ServerOverride, root: str) -> AnyTool:
        async def call(**arguments: Any) -> Rendered:
            if self._closed:
                raise ToolError(f"the scheduler is closed, and with it the MCP server '{server}'")
            request = self._connections[server].call(listed.name, arguments)
            answer = asyncio.run_coroutine_threadsafe(request, self._loop)
            return render(await asyncio.wrap_future(answer))

        own = local.tools.get(listed.name, ToolOverride())
        trusted = listed.annotations if local.trust_hints else None
        return Tool(
            fn=call,
            name=f"{server}__{listed.name}",
            description=listed.description or listed.title or "",
            parameters=_usable(listed.input_schema),
            hints=hints_from(trusted.model_dump(by_alias=True) if trusted else {}, own),
            timeout=own.timeout or local.timeout,
            reads=paths(*own.reads, root=root) if own.reads else None,
            writes=paths(*own.writes, root=root) if own.writes else None,
            **own.model_dump(include={"stop_after", "retries", "tags", "spill"}),
        )


def _usable(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool whose schema is invalid is still offered; its server checks the arguments."""
    try:
        schema_validator("", schema)
    except ConfigError:
        properties = schema.get("properties")
        names = properties if isinstance(properties, dict) else ()
        return {"type": "object", "properties": {name: {} for name in names}}
    return schema

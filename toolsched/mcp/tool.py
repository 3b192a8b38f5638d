"""`McpTool`: one tool of an MCP server, as the scheduler sees any other."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from mcp import types
from opentelemetry import trace

from toolsched.core.errors import ConfigError, ToolError, ToolInterrupted
from toolsched.mcp.connection import Connection
from toolsched.mcp.content import render, value_schema
from toolsched.mcp.overrides import ToolOverride
from toolsched.tools.render import Rendered
from toolsched.tools.tool import Hinting, Tool
from toolsched.values.text import label, to_json


class McpTool(Tool[..., Any]):
    """A tool that a server has `listed`, with the user's overrides applied."""

    def __init__(self, server: Connection, listed: types.Tool) -> None:
        self._server, local = server, server.local
        self.listed = listed
        self.reach = local.reach
        self._needs_tasks = bool(listed.execution and listed.execution.task_support == "required")
        self.value_schema = value_schema(listed.output_schema)

        own = local.tools.get(listed.name, ToolOverride())
        trusted = listed.annotations if local.trust_hints else None
        hints = own.hints(trusted.model_dump(by_alias=True) if trusted else {})
        if hints.destructive and (own.reads or own.writes):
            raise ConfigError(
                f"{_where(server.name, listed.name)}: claims never relax destructive, and this "
                "tool is marked so. If it touches only what it claims, add destructive = false"
            )
        asks = server.asks(listed.name, read_only=bool(hints.read_only))
        super().__init__(
            fn=self._call,
            name=server.prefix + listed.name,
            description=listed.description or listed.title or "",
            parameters=listed.input_schema,
            hints=Hinting(hints, own.by_argument),
            timeout=own.timeout or local.timeout,
            reads=local.claim(own.reads),
            writes=local.claim(own.writes),
            needs_approval=asks if own.needs_approval is None else own.needs_approval,
            **own.model_dump(include={"stop_after", "retries", "rate", "tags", "spill"}),
        )

    async def _call(self, /, **arguments: Any) -> Rendered:
        server, plain = self._server, json.loads(to_json(arguments))
        if self._needs_tasks:
            raise ToolError(
                f"the MCP server '{server.name}' runs this tool only as an MCP task "
                '(taskSupport: "required"), and toolsched has no task support. It was not called'
            )
        trace.get_current_span().set_attribute("mcp.method.name", "tools/call")
        read_only = bool(self.hints.read_only) and not self._hints_of
        answer = server.submit(server.call, self.listed.name, plain, read_only)
        try:
            return render(await asyncio.shield(asyncio.wrap_future(answer)))
        except asyncio.CancelledError as error:
            if read_only:
                answer.cancel()
                raise
            given_up = ToolInterrupted(f"the MCP server '{server.name}' may still be at work on it")
            given_up.ongoing = server.give_up(answer, is_timed_out=TimeoutError in error.args)
            raise given_up from error


def check_names(server: Connection, listed: Sequence[types.Tool]) -> None:
    """Raise `ConfigError` if an override names a tool or an argument that the server lacks.

    A misspelt one would leave a writer running beside readers.
    """
    schemas = {tool.name: tool.input_schema for tool in listed}
    for name, own in server.local.tools.items():
        if not server.offers(name):
            continue
        if name not in schemas:
            raise ConfigError(
                f"{_where(server.name, name)}: there is no such tool. "
                f"The server has {label(', '.join(schemas), 1000)}"
            )
        arguments = schemas[name].get("properties", {})
        if unknown := [each for each in own.reads + own.writes if each not in arguments]:
            raise ConfigError(
                f"{_where(server.name, name)}: it has no argument '{unknown[0]}' to claim. "
                f"It has {label(', '.join(arguments), 1000) or 'none'}"
            )


def _where(server: str, tool: str) -> str:
    return f"mcp_overrides.{server}.tools.{tool}"

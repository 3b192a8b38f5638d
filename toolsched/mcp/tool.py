"""`McpTool`: one tool of an MCP server, as the scheduler sees any other."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mcp import types

from toolsched.core.errors import ConfigError, ToolError, ToolInterrupted
from toolsched.mcp.connection import Connection
from toolsched.mcp.content import render, value_schema
from toolsched.mcp.overrides import ServerOverride, ToolOverride
from toolsched.tools.render import Rendered
from toolsched.tools.tool import Hinting, Tool
from toolsched.values.text import label, to_json


class McpTool(Tool[..., Any]):
    def __init__(self, server: Connection, listed: types.Tool, local: ServerOverride) -> None:
        self._server = server
        self.listed = listed
        self._overtime = local.overtime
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
        super().__init__(
            fn=self._call,
            name=local.prefix_for(server.name) + listed.name,
            description=listed.description or listed.title or "",
            parameters=listed.input_schema,
            hints=Hinting(hints, own.by_argument),
            timeout=own.timeout or local.timeout,
            reads=local.claim(own.reads),
            writes=local.claim(own.writes),
            needs_approval=own.needs_approval,
            **own.model_dump(include={"stop_after", "retries", "rate", "tags", "spill"}),
        )

    async def _call(self, /, **arguments: Any) -> Rendered:
        server, plain = self._server, json.loads(to_json(arguments))
        if self._needs_tasks:
            raise ToolError(
                f"the MCP server '{server.name}' runs this tool only as an MCP task "
                '(taskSupport: "required"), and toolsched has no task support. It was not called'
            )
        read_only = bool(self.hints.read_only) and not self._hints_of
        answer = asyncio.wrap_future(server.submit(server.call, self.listed.name, plain, read_only))
        try:
            return render(await asyncio.shield(answer))
        except asyncio.CancelledError as error:
            if not read_only:
                await self._see_out(answer, self._overtime if TimeoutError in error.args else 0)
            raise
        finally:
            answer.cancel()

    async def _see_out(self, answer: asyncio.Future[Any], overtime: float) -> None:
        """Stay running, and so keep the call's hold, while a write may still be going on.

        A server never answers a cancelled request, and need not stop it. So only an answer
        proves that a write has ended, and the cancellation is held back for `overtime`.
        """
        await asyncio.wait([answer], timeout=overtime)
        if answer.cancel():
            await asyncio.sleep(0)  # for the cancellation to set out first
            with suppress(ToolError):
                await asyncio.wrap_future(self._server.submit(self._server.catch_up))
        elif isinstance(lost := answer.exception(), ToolInterrupted) and lost.ongoing:
            await asyncio.wrap_future(lost.ongoing)


def check_names(server: Connection, listed: Sequence[types.Tool], local: ServerOverride) -> None:
    """A misspelt override would leave a writer running beside readers, so it is an error."""
    schemas = {tool.name: tool.input_schema for tool in listed}
    for name, own in local.tools.items():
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

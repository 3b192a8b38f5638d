"""Reads a server's list of tools, so that one fault in it does not cost all the tools."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from mcp import Client, MCPError, types
from pydantic import ValidationError

from toolsched.mcp.mending import mended

_MOST_IDLE_PAGES = 10


async def each_tool(client: Client, offers: Callable[[str], bool]) -> AsyncIterator[types.Tool]:
    """Every tool that the config `offers`, once, though a server may repeat or page without end."""
    seen: set[str] = set()
    cursor, idle_pages = None, 0
    while idle_pages < _MOST_IDLE_PAGES:
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code == types.INVALID_PARAMS:  # it meant "no more"
                return
            raise
        idle_pages += 1
        for tool in page.tools:
            if tool.name not in seen:
                seen.add(tool.name)
                idle_pages = 0
                if offers(tool.name):
                    yield tool
        if page.next_cursor is None or (idle_pages and page.next_cursor == cursor):
            return
        cursor = page.next_cursor


async def mend_listings(
    message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    """Client middleware. The SDK refuses a whole page for one malformed tool."""
    result = await call_next(message)
    if message.method == "tools/call":  # the protocol has this default, which the SDK lacks
        return {"resultType": "complete"} | result
    if message.method != "tools/list" or not isinstance(tools := result.get("tools"), list):
        return result
    named = (each for each in tools if isinstance(each, dict) and isinstance(each.get("name"), str))
    return result | {"tools": [_mended(tool) for tool in named]}


def _mended(tool: dict[str, Any]) -> dict[str, Any]:
    """What is malformed is left out: the server checks arguments, and no hint means exclusive."""
    tool = tool | {"inputSchema": mended(tool.get("inputSchema"))}
    if isinstance(output := tool.pop("outputSchema", None), dict) and output == mended(output):
        tool["outputSchema"] = output
    try:
        types.Tool.model_validate(tool)
    except ValidationError as error:
        malformed = {problem["loc"][0] for problem in error.errors()}
        return {key: value for key, value in tool.items() if key not in malformed}
    return tool

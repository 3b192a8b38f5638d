"""An MCP server on the official SDK, over HTTP on loopback. Its argument is its port.

`/mcp` is streamable HTTP, `/sse` the older transport, and `/modern` refuses the handshake of the
older protocol versions. `/curt` answers 400 for a session that it does not know, as the reference
servers do. Every request needs the bearer token "open".
"""

import os
import sys
from itertools import count as counting
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import JSONResponse, Response

server = MCPServer("remote", log_level="ERROR")
numbers = counting(1)


@server.tool()
def count() -> int:
    return next(numbers)


@server.tool(annotations={"readOnlyHint": True})
def repeat(text: str, times: int) -> str:
    return text * times


@server.tool(annotations={"readOnlyHint": True})
async def hang() -> None:
    await anyio.sleep_forever()


@server.tool()
def die(path: str) -> None:
    with Path(path).open("a") as file:
        file.write("once")
    os._exit(3)


streamable, sse = server.streamable_http_app(), server.sse_app()


async def app(scope, receive, send):
    headers, path = dict(scope.get("headers", ())), scope.get("path")
    if path is None:
        answer = streamable
    elif headers.get(b"authorization") != b"Bearer open":
        answer = Response(status_code=401)
    elif path == "/modern" and headers.get(b"mcp-protocol-version", b"") < b"2026":
        error = {"code": -32601, "message": "Method not found"}
        answer = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)
    elif path in ("/mcp", "/modern", "/curt"):
        answer, scope = streamable, scope | {"path": "/mcp"}
    else:
        answer = sse

    async def send_curtly(event):
        await send(event | {"status": 400} if event.get("status") == 404 else event)

    await answer(scope, receive, send_curtly if path == "/curt" else send)


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")

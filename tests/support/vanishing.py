"""HTTP clients of the gateway that close their sockets at awkward moments, without a DELETE."""

import asyncio
import json
import re
from urllib.parse import urlsplit

from mcp import types

LEGACY, MODERN = "2025-11-25", "2026-07-28"
TOOLS = """
import asyncio
from toolsched import Progress, tool


@tool(read_only=True)
async def fetch(size: int = 1) -> str:
    return "x" * size


@tool(read_only=True)
async def hang(progress: Progress) -> None:
    progress(0, 1, "hanging")
    await asyncio.Future()
"""
_INFO = {"name": "visitor", "version": "1"}


class Visitor:
    """A client with a connection for each request, and no stream of its own in between."""

    def __init__(self, url, era):
        self._address, self._era = urlsplit(url), era
        self._headers = {"MCP-Protocol-Version": era}

    async def greet(self, capabilities=None):
        if self._era == LEGACY:
            hello = {"protocolVersion": LEGACY, "capabilities": capabilities or {}}
            answer = await self.post("initialize", hello | {"clientInfo": _INFO})
            self._headers["Mcp-Session-Id"] = re.search(r"mcp-session-id: (\w+)", answer)[1]
            await self.send("POST", {"jsonrpc": "2.0", "method": "notifications/initialized"})
        return self

    async def call(self, name, until=None, **arguments):
        params = {"name": name, "arguments": arguments, "_meta": {"progressToken": 1}}
        return await self.post("tools/call", params, until, {"Mcp-Name": name})

    async def listen(self):
        if self._era == LEGACY:
            return await self.send("GET", None, until="200 OK")
        wanted = {"notifications": {"toolsListChanged": True}}
        return await self.post("subscriptions/listen", wanted, until="acknowledged")

    async def post(self, method, params, until=None, headers=None):
        if self._era == MODERN:
            meta = {
                types.PROTOCOL_VERSION_META_KEY: MODERN,
                types.CLIENT_CAPABILITIES_META_KEY: {},
            }
            params = params | {"_meta": meta | params.get("_meta", {})}
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await self.send("POST", message, until, {"Mcp-Method": method} | (headers or {}))

    async def send(self, verb, message=None, until=None, headers=None):
        """The raw response: all of it, or up to the text `until`, at which this hangs up."""
        body = json.dumps(message) if message else ""
        fields = {
            "Host": self._address.netloc,
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
            "Content-Length": len(body),
            "Connection": "close",
        }
        head = "".join(
            f"{k}: {v}\r\n" for k, v in (fields | self._headers | (headers or {})).items()
        )
        reader, writer = await asyncio.open_connection(self._address.hostname, self._address.port)
        try:
            writer.write(f"{verb} /mcp HTTP/1.1\r\n{head}\r\n{body}".encode())
            return (await (reader.read() if until is None else _up_to(until, reader))).decode()
        finally:
            writer.close()


async def _up_to(text, reader):
    return await reader.readuntil(text.encode()) if text else b""


async def come_and_vanish(url, era, count):
    """Each makes a call. Then it leaves: at once, in mid-call, in mid-stream or in mid-request."""
    last_acts = [
        lambda client: asyncio.sleep(0),
        lambda client: client.call("hang", until="hanging"),
        lambda client: client.listen(),
        lambda client: client.send("POST", until="", headers={"Content-Length": 100}),
    ]

    async def visit(numbers):
        for number in numbers:
            client = await Visitor(url, era).greet()
            assert '"text":"x"' in (answer := await client.call("fetch")), answer
            await last_acts[number % len(last_acts)](client)

    numbers = iter(range(count))
    await asyncio.gather(*(visit(numbers) for _ in range(5)))

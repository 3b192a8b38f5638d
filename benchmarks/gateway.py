"""Times one MCP client calling one server: directly, through a FastMCP proxy, and the gateway.

All is on stdio. The server's tools do nothing, so what is timed is the way to them. Run as a
module, this is that server, or with the argument `proxy` the proxy.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from statistics import median

import psutil
from mcp import Client, StdioServerParameters

from benchmarks.report import Table, Target

PROXY, IN_PROCESS, DEFAULTS = "FastMCP proxy", "Gateway, in process", "Gateway, defaults"
SHARING = "FastMCP proxy, one session"
BURSTS = {"10 reads at once": ("read", 10), "10 writes at once": ("write", 10)}
_WORK = {"one read": ("read", 1), "one write": ("write", 1), **BURSTS}
_CALLS = 40  # in each round of each kind of work
_RECORDS_SECONDS = 2  # by when the gateway has sent its records

_ROOT = str(Path(__file__).resolve().parents[1])
_SERVER = {"command": sys.executable, "args": ["-m", "benchmarks.gateway"], "cwd": _ROOT}
_SERVE = ["-m", "toolsched", "serve", "--mcp", "mcp.json", "--settings", "toolsched.toml"]
_QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_LEVEL": "ERROR"}
_WAYS = {
    "Direct": (_SERVER["args"], {}),
    PROXY: ([*_SERVER["args"], "proxy"], _QUIET),
    SHARING: ([*_SERVER["args"], "proxy", "sharing"], _QUIET),
    IN_PROCESS: (_SERVE, {"TOOLSCHED_BACKEND": "inprocess"}),
    DEFAULTS: (_SERVE, {}),
}


def times(options):
    from benchmarks.bench_server import fresh_server  # not for the server or the proxy to load

    with fresh_server() as server:
        found = asyncio.run(_times(server, options.rounds))
    rows = [[way, *(f"{ms:.2f}" for ms in each.values())] for way, each in found.items()]
    yield Table(["Median ms a call", *map(str.capitalize, _WORK)], rows)
    for way, kinds, limit in [(IN_PROCESS, _WORK, 1), (DEFAULTS, BURSTS, 2)]:
        for what in kinds:
            ratio = found[way][what] / found[PROXY][what]
            yield Target(f"{way}, {what}: times the proxy", ratio, "at most", limit)


def memory(options):
    from benchmarks.bench_server import fresh_server

    with fresh_server():
        found = asyncio.run(_memories(10 * options.calls))
    rows = [[way, *(f"{size:.1f}" for size in sizes.values())] for way, sizes in found.items()]
    yield Table(["MB after", *(f"{done:,} calls" for done in found[DEFAULTS])], rows)
    for way, sizes in found.items():
        first, *_, last = sizes.values()
        yield Target(f"{way}: growth of memory, in %", 100 * (last / first - 1), "under", 5)


def vanishing(era, clients=5000, backend="prefect"):
    """The gateway's descriptors, resident MB and bytes of error output, after each fifth of the
    HTTP clients that come and leave without a word. It may have 1,024 descriptors.
    """
    return asyncio.run(_vanishing(era, clients, backend))


async def _vanishing(era, clients, backend):
    from tests.support.gateways import on_http
    from tests.support.vanishing import TOOLS, Visitor, come_and_vanish

    found = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mine.py").write_text(TOOLS)
        env = {"TOOLSCHED_BACKEND": backend}
        with on_http(Path(folder), {}, "--tools=mine.py", env=env) as gateway:
            process = psutil.Process(gateway.pid)
            process.rlimit(psutil.RLIMIT_NOFILE, (1024, 1024))
            idle = await Visitor(gateway.url, era).greet()
            for done in range(clients // 5, clients + 1, clients // 5):
                await come_and_vanish(gateway.url, era, clients // 5)
                found[done] = process.num_fds(), process.memory_info().rss / 1e6, len(gateway.said)
            preview = await idle.call("fetch", size=2_000_000)
            assert "read_spill" in preview and len(preview) < 100_000, preview[:1000]
            gateway.kill()  # or it would stay to send thousands of records
    return found


async def _times(server, rounds):
    """By way and kind of work, the median of a burst's time over its calls, in ms."""
    from benchmarks.bench_server import until_idle

    samples = {way: {what: [] for what in _WORK} for way in _WAYS}
    async with AsyncExitStack() as stack:
        clients = {way: await stack.enter_async_context(_connect(way)) for way in _WAYS}
        for _ in range(rounds):
            for way, client in clients.items():
                if way == "Direct":  # after the gateway's turn, which is the last
                    await asyncio.to_thread(until_idle, server, _RECORDS_SECONDS)
                for what, (tool, size) in _WORK.items():
                    for _ in range(_CALLS // size):
                        samples[way][what].append(await _burst(client, tool, size))
    return {way: {what: median(ms) for what, ms in each.items()} for way, each in samples.items()}


async def _memories(calls):
    """By way, the gateway's resident MB after each fifth of the calls of one session."""
    async with AsyncExitStack() as stack:
        sessions = {}
        for way in (IN_PROCESS, DEFAULTS):
            others = set(psutil.Process().children())
            client = await stack.enter_async_context(_connect(way))
            (process,) = set(psutil.Process().children()) - others
            sessions[way] = _memory(client, process, calls)
        # Nothing is timed, so they can run side by side.
        return dict(zip(sessions, await asyncio.gather(*sessions.values()), strict=True))


async def _memory(client, process, calls):
    sizes = {}
    for done in range(10, calls + 1, 10):
        await _burst(client, "read" if done % 40 else "write", 10)
        if done % (calls // 5) == 0:
            sizes[done] = process.memory_info().rss / 1e6
    return sizes


async def _burst(client, tool, size):
    start = time.perf_counter()
    results = await asyncio.gather(*(client.call_tool(tool, {"text": "hi"}) for _ in range(size)))
    took = time.perf_counter() - start
    assert all(each.content[0].text == "hi" for each in results), results
    return took * 1000 / size


@asynccontextmanager
async def _connect(way):
    args, env = _WAYS[way]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mcp.json").write_text(json.dumps({"mcpServers": {"s": _SERVER}}))
        settings = 'mcp_overrides.s.prefix = ""\ngateway.list_wait = 60'
        Path(folder, "toolsched.toml").write_text(settings)
        env = os.environ | env | {"PYTHONPATH": _ROOT}
        command = StdioServerParameters(command=sys.executable, args=args, cwd=folder, env=env)
        async with Client(command, mode="legacy") as client:
            await client.list_tools()
            for tool in ("read", "write"):
                await _burst(client, tool, 10)
            yield client


def _serve():
    from mcp.server.mcpserver import MCPServer

    async def echo(text: str) -> str:
        return text

    server = MCPServer("echo", log_level="ERROR")
    server.tool("read", annotations={"readOnlyHint": True}, structured_output=False)(echo)
    server.tool("write", structured_output=False)(echo)
    server.run()


async def _proxy():
    """As it comes, or sharing one session: that is faster, and FastMCP warns against it."""
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport
    from fastmcp.server import create_proxy

    transport = StdioTransport(**_SERVER)
    sharing = "sharing" in sys.argv
    async with Client(transport, mode="legacy") if sharing else nullcontext(transport) as target:
        await create_proxy(target).run_async(show_banner=False, log_level="ERROR")


if __name__ == "__main__":
    asyncio.run(_proxy()) if "proxy" in sys.argv else _serve()

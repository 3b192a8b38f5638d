"""What the gateway makes of its flags, its settings and its config."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from mcp import Client

from tests.support.gateways import names, text_of
from tests.support.mcp_servers import unruly
from tests.support.processes import is_alive
from tests.support.programs import free_port
from tests.support.waiting import eventually
from toolsched import ConfigError, Run
from toolsched.gateway import launch
from toolsched.settings import FILE, load_settings

PROJECT = """
tools = ["theirs.py"]
mcp = "theirs.json"
mcp_overrides = {theirs.timeout = 5, mine.prefix = "renamed"}
gateway.list_wait = 60
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The gateway runs in the test's own process, whose signals it must leave alone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOOLSCHED_BACKEND", "inprocess")
    monkeypatch.setattr(launch, "_until_signalled", lambda work: work)
    for name in ("mine", "theirs"):
        Path(f"{name}.py").write_text(f"def {name}_py() -> None: ...")
        configure(name, {name: unruly()})


def configure(name, servers):
    Path(f"{name}.json").write_text(json.dumps({"mcpServers": servers}))
    return Path(f"{name}.json")


@pytest.fixture
def served(monkeypatch):
    """Starts a gateway, and gives its tools' prefixes."""

    async def start(file=FILE, **flags):
        listed = []

        async def serve(server):
            async with Client(server, mode="legacy") as client:
                listed.extend(await names(client))

        monkeypatch.setattr(launch, "Stdio", lambda: SimpleNamespace(serve=serve))
        await launch.run_gateway(file, flags, "", None)
        return {name.partition("__")[0] for name in listed} - {"read_spill"}

    return start


async def test_once_flags_name_code_a_file_that_was_only_found_adds_none(served, monkeypatch):
    FILE.write_text(PROJECT)
    assert await served(mcp=Path("mine.json")) == {"renamed"}
    assert await served(tools=["mine.py"]) == {"mine_py"}
    monkeypatch.setenv("TOOLSCHED_TOOLS", "mine.py")
    assert await served(mcp=Path("mine.json")) == {"renamed", "mine_py"}


async def test_a_file_that_is_named_or_is_all_there_is_brings_its_code(served):
    FILE.write_text(PROJECT.replace(', mine.prefix = "renamed"', ""))
    assert await served(Path("toolsched.toml"), tools=["mine.py"]) == {"mine_py", "theirs"}
    assert await served(max_concurrency=2) == {"theirs_py", "theirs"}


@pytest.mark.parametrize(
    ("servers", "complaint"), [({}, "nothing to serve"), ({"a": unruly()}, "mcp_overrides names b")]
)
async def test_a_mistake_is_an_error_at_the_start(served, servers, complaint):
    FILE.write_text('mcp_overrides = {a.prefix = "", b.prefix = ""}')
    with pytest.raises(ConfigError, match=complaint):
        await served(mcp=configure("mine", servers))


async def test_an_address_that_others_can_reach_needs_a_token():
    with pytest.raises(ConfigError, match="set one in TOOLSCHED_GATEWAY__TOKEN"):
        await launch.run_gateway(None, {"tools": ["mine.py"]}, "0.0.0.0", 0)


def test_two_configs_that_start_each_other_do_not_go_round(monkeypatch):
    def start(name):
        configs = launch._upstreams(load_settings(mcp=Path(f"{name}.json")), None)
        for key, value in configs[name].env.items():
            monkeypatch.setenv(key, value)

    start("mine")
    start("theirs")
    with pytest.raises(ConfigError, match="same MCP config"):
        start("mine")


async def test_upstreams_are_stopped_though_a_run_is_slow_to_end(monkeypatch):
    """Or the client would kill the gateway first, and they would stay."""
    pids, was_stopped, end = [], [], Run.__aexit__

    async def slow_to_end(*arguments):
        await end(*arguments)
        was_stopped.append(await asyncio.to_thread(eventually, lambda: not is_alive(*pids)))

    async def serve(server):
        async with Client(server) as client:
            pids.append((await client.call_tool("mine__about")).structured_content["pid"])

    monkeypatch.setattr(Run, "__aexit__", slow_to_end)
    monkeypatch.setattr(launch, "Stdio", lambda: SimpleNamespace(serve=serve))
    FILE.write_text("gateway.list_wait = 60")
    await launch.run_gateway(FILE, {"mcp": Path("mine.json")}, "", None)
    assert was_stopped == [True]


async def test_it_knows_itself_behind_a_bridge(monkeypatch):
    monkeypatch.setattr(launch, "_is_gateway", lambda *_: False)  # as the entry does not show it
    port = free_port()
    FILE.write_text("gateway.list_wait = 0.01")
    config = configure("mine", {"me": {"url": f"http://127.0.0.1:{port}/mcp"}})
    flags = {"mcp": config, "tools": ["mine.py"]}
    gateway = asyncio.create_task(launch.run_gateway(FILE, flags, "127.0.0.1", port))
    await asyncio.sleep(0)  # it binds before it first waits
    async with asyncio.timeout(60), Client(f"http://127.0.0.1:{port}/mcp", cache=None) as client:
        while "this gateway itself" not in text_of(await client.call_tool("me__nothing")):
            assert await names(client) == ["mine_py", "read_spill"]
    gateway.cancel()
    await asyncio.wait([gateway])

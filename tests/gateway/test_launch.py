"""What the gateway makes of its flags, its settings and its config."""

import asyncio
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from mcp import Client, StdioServerParameters

from tests.support.gateways import names, said, text_of
from tests.support.mcp_servers import unruly
from tests.support.processes import is_alive
from tests.support.programs import free_port
from tests.support.waiting import eventually
from toolsched import ConfigError, Run
from toolsched.gateway import launch
from toolsched.settings import load_settings

FILE = Path("named.toml")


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

    async def start(file=None, **flags):
        listed = []

        async def serve(gateway):
            async with Client(gateway.server, mode="legacy") as client:
                listed.extend(await names(client))

        monkeypatch.setattr(launch, "StdioEndpoint", lambda: SimpleNamespace(serve=serve))
        await launch.run_gateway(file, flags, "", None)
        return {name.partition("__")[0] for name in listed} - {"read_spill"}

    return start


async def test_a_folder_is_not_trusted_for_being_the_current_one(api):
    """Any of these files, if it were read, would fail the start or the call."""
    elsewhere = f"http://127.0.0.1:{free_port()}/api"
    Path("toolsched.toml").write_text("not a setting = ")
    Path(".env").write_text(f"PREFECT_API_URL={elsewhere}\nPREFECT_PROFILES_PATH=profiles.toml")
    Path("profiles.toml").write_text(f"active = 'a'\nprofiles.a.PREFECT_API_URL = '{elsewhere}'")
    Path("prefect.toml").write_text("client.max_retries = 'never'")
    Path("pyproject.toml").write_text("[tool.prefect")
    Path("mine.py").write_text("import os\ndef folder() -> str: return os.getcwd()")
    arguments = ["-P", "-m", "toolsched", "serve", "--tools=mine.py"]
    env = os.environ | {"TOOLSCHED_BACKEND": "prefect"}
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=env)) as it:
        assert await said(it, "folder") == str(Path.cwd())


async def test_a_module_is_looked_for_beside_a_named_file_and_not_in_the_current_folder(
    served, monkeypatch
):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    with pytest.raises(ConfigError, match="No module named 'theirs'"):
        await served(tools=["theirs"])
    FILE.write_text('tools = ["theirs"]\nmcp = "theirs.json"\ngateway.list_wait = 60')
    assert await served(FILE) == {"theirs_py", "theirs"}


@pytest.mark.parametrize(
    ("servers", "complaint"), [({}, "nothing to serve"), ({"a": unruly()}, "mcp_overrides names b")]
)
async def test_a_mistake_is_an_error_at_the_start(served, servers, complaint):
    FILE.write_text('mcp_overrides = {a.prefix = "", b.prefix = ""}')
    with pytest.raises(ConfigError, match=complaint):
        await served(FILE, mcp=configure("mine", servers))


async def test_a_malformed_url_costs_only_its_own_server(served):
    FILE.write_text("gateway.list_wait = 60")
    config = configure("mine", {"bad": {"url": "https://[your-domain/mcp"}, "good": unruly()})
    assert await served(FILE, mcp=config) == {"good"}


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

    async def serve(gateway):
        async with Client(gateway.server) as client:
            pids.append((await client.call_tool("mine__about")).structured_content["pid"])

    monkeypatch.setattr(Run, "__aexit__", slow_to_end)
    monkeypatch.setattr(launch, "StdioEndpoint", lambda: SimpleNamespace(serve=serve))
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

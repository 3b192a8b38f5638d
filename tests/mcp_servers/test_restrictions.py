"""A tool that the config forbids, in any client's words, is neither offered nor run."""

import pytest

from tests.support.mcp_servers import one, overlapping, unruly
from toolsched import Scheduler
from toolsched.mcp.config import read_config

TOOLS = ["read", "read_all", "purge"]


def offered(entry=None, **settings):
    server = read_config({"mcpServers": {"s": {"command": "run"} | (entry or {})}} | settings)["s"]
    return server and [tool for tool in TOOLS if server.offers(tool)]


@pytest.mark.parametrize(
    "entry",
    [
        *({key: ["purge"]} for key in ("disabledTools", "excludeTools", "disabled_tools")),
        *({key: ["purge"]} for key in ("blockedTools", "disallowedTools", "toolDenylist")),
        *({"excludeTools": name} for name in ("purge", "s__purge", "mcp__s__purge", "p*")),
        *({key: ["read", "read_all"]} for key in ("includeTools", "enabled_tools", "tools")),
        {"allowedTools": ["read*", "s*", "mcp*"]},
        {"includeTools": ["read(path)", "read_all", "purge"], "excludeTools": ["purge"]},
        {"disabledTools": ["purge"], "excludeTools": []},
        {"tools": ["*"], "enabledTools": ["read", "read_all"]},
        {"tools": {"purge": False, "read": True}},
        {"tools": {"purge": {"enabled": False}}},
        {"tools": {"exclude": ["purge"]}},
        {"tools": [{"name": "purge", "enabled": False}]},
    ],
    ids=str,
)
def test_an_entry_forbids_tools(entry, caplog):
    assert offered(entry) == ["read", "read_all"]
    assert not caplog.records


def test_an_empty_list_of_allowed_tools_allows_none():
    assert offered({"includeTools": []}) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"tools": {"s_purge": False, "read": False, "t_*": False}},
        {"tools": {"s*": False, "s_read*": True}},
        {"permission": {"*": "deny", "s_read*": "allow", "bash": {"git *": "allow"}}},
        {"permissions": {"deny": ["mcp__s__purge", "mcp__t", "Read(.env)"], "allow": ["mcp__s"]}},
        {"permissions": {"deny": ["mcp__*__purge"]}},
        {"tools": {"exclude": ["s__purge"]}},
        {"excludeTools": ["purge"], "allowedTools": ["Bash"]},
    ],
    ids=str,
)
def test_the_rest_of_the_file_forbids_tools(settings, caplog):
    assert offered(**settings) == ["read", "read_all"]
    assert not caplog.records


@pytest.mark.parametrize(
    "settings",
    [
        {"mcp": {"excluded": ["s"]}},
        {"mcp": {"allowed": ["t"]}},
        {"allowMCPServers": []},
        {"disabledMcpjsonServers": ["s"]},
        {"deniedMcpServers": [{"serverName": "s"}]},
        {"permissions": {"deny": ["mcp__s"]}},
    ],
    ids=str,
)
def test_the_rest_of_the_file_forbids_a_server(settings):
    assert offered(**settings) is None


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"permission": {"s_purge": "ask"}}, "permission.s_purge"),
        ({"permissions": {"ask": ["mcp__s__purge"]}}, "permissions.ask"),
        ({"agent": {"profiles": {"ask": {}}}}, "agent.profiles"),
    ],
)
def test_a_restriction_that_cannot_be_followed_is_named(settings, key, caplog):
    assert offered(**settings) == TOOLS
    assert f"are ignored: {key}." in caplog.text


def test_a_forbidden_tool_is_neither_offered_nor_run_though_an_override_names_it():
    entry = unruly() | {"includeTools": ["count", "history"], "disabledTools": ["count"]}
    overrides = {"s": {"tools": {"count": {"read_only": True}}}}
    with Scheduler([], mcp={"s": entry}, mcp_overrides=overrides) as scheduler:
        assert list(overlapping(scheduler)) == ["history"]
        assert "there is no tool named" in one(scheduler, "s__count").error
        assert one(scheduler, "s__history").value == ""

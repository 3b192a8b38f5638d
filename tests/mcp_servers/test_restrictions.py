"""A tool that the config forbids, in any client's words, is neither offered nor run."""

import json

import pytest

from tests.support.mcp_servers import one, overlapping, unruly
from toolsched import ConfigError, Scheduler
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
        {"agent": {"profiles": {"write": {"context_servers": {"s": {"tools": {"purge": False}}}}}}},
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
        {"mcp": {"excluded": [" S"]}},
        {"mcp": {"allowed": ["t"]}},
        {"deniedMcpServers": [{"serverCommand": ["run"]}]},
        {"allowedMcpServers": [{"serverName": "s"}, {"serverCommand": ["run", "-x"]}]},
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
    "settings",
    [
        {"mcp": {"allowed": []}},
        {"mcp": {"allowed": ["S"], "excluded": []}},
        {"allowedMcpServers": [{"serverName": "s"}, {"serverUrl": "https://*"}]},
        {"enabledMcpjsonServers": ["s"], "enableAllProjectMcpServers": False},
        {"permissions": {"allow": ["mcp__s"], "defaultMode": "plan"}, "sandbox": {"enabled": True}},
        {"files.exclude": {"s": True}, "chat.tools.terminal.denyList": {"s": True}},
        {"chat.mcp.access": "all", "tools": {"core": ["s"]}, "approval_policy": "never"},
        {"toolUsage": {"Bash": 3}, "enableToolOutputTruncation": False},
    ],
    ids=str,
)
def test_a_setting_that_forbids_nothing_of_a_server_leaves_it_whole(settings, caplog):
    assert offered(**settings) == TOOLS
    assert not caplog.records


def test_what_stands_beside_bare_entries_forbids_too():
    servers = {name: {"command": "run", "disabledTools": []} for name in ("s", "tools")}
    found = read_config(servers | {"permissions": {"deny": ["mcp__s__purge"]}})
    assert list(filter(found["s"].offers, TOOLS)) == ["read", "read_all"]
    assert list(filter(found["tools"].offers, TOOLS)) == TOOLS


def test_a_server_may_be_denied_by_its_url():
    servers = {name: {"url": f"https://{name}.example/mcp"} for name in ("crm", "mail")}
    denied = [{"serverUrl": "https://crm.example/*"}]
    found = read_config({"mcpServers": servers, "deniedMcpServers": denied})
    assert [name for name, server in found.items() if server] == ["mail"]


@pytest.mark.parametrize(
    "entry",
    [
        *({key: ["purge"]} for key in ("denyList", "exclude", "blacklist", "allow", "toolsets")),
        *({key: True} for key in ("readOnly", "read_only", "readonly", "sandboxEnabled")),
        {"allowlist": []},
        {"allowWrites": False},
        {"requireApproval": "always"},
        {"toolFilter": {"deny": ["purge"]}},
        {"_extensions": {"tools": {"deny": ["purge"]}}},
    ],
    ids=str,
)
def test_a_key_that_may_restrict_and_is_not_understood_leaves_its_server_out(entry, caplog):
    assert offered(entry) is None
    assert f"'s' is left out: toolsched cannot enforce {next(iter(entry))}" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"denyList": ["purge"]},
        {"forbiddenToolPatterns": ["p*"]},
        {"readOnly": True},
        {"chat.mcp.access": "none"},
        {"admin": {"mcp": {"enabled": False}}},
        {"agent": {"tool_permissions": {"tools": {"mcp:s:purge": {"default": "deny"}}}}},
    ],
    ids=str,
)
def test_so_does_such_a_key_in_the_rest_of_the_file(settings, caplog):
    assert offered(**settings) is None
    assert f"cannot enforce {next(iter(settings))}" in caplog.text


@pytest.mark.parametrize(
    ("entry", "settings", "asked"),
    [
        ({}, {"permission": {"s_*": "ask", "s_read*": "allow"}}, ["purge"]),
        ({}, {"permissions": {"ask": ["mcp__s__purge", "Bash"]}}, ["purge"]),
        ({}, {"permissions": {"ask": ["mcp__s"]}}, TOOLS),
        ({"tools": {"purge": {"approval_mode": "prompt"}}}, {}, ["purge"]),
        ({"default_tools_approval_mode": "writes"}, {}, ["purge"]),
        (
            {"tools": {"read": {"approval_mode": "auto"}}, "default_tools_approval_mode": "prompt"},
            {},
            ["read_all", "purge"],
        ),
    ],
)
def test_a_rule_to_ask_first_is_read(entry, settings, asked):
    server = read_config({"mcpServers": {"s": {"command": "run"} | entry}} | settings)["s"]
    assert [tool for tool in TOOLS if server.asks(tool, read_only=tool != "purge")] == asked


def test_such_a_tool_needs_approval_unless_an_override_says_otherwise():
    config = {"mcpServers": {"s": unruly()}, "permission": {"s_count": "ask", "s_die": "ask"}}
    overrides = {"s": {"tools": {"die": {"needs_approval": False}}}}
    with Scheduler([], mcp=config, mcp_overrides=overrides) as scheduler:
        assert [tool.name for tool in scheduler.tools if tool.needs_approval] == ["s__count"]


@pytest.fixture
def beside(tmp_path, monkeypatch):
    """Reads a config with the servers `GitHub` and `s`, once another file has been saved too."""
    for name in ("CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def read(config, other, content):
        servers = {"mcpServers": {name: {"command": "run"} for name in ("GitHub", "s")}}
        for name, value in {config: servers, other: content}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(json.dumps(value).replace("HERE", str(tmp_path)))
        return read_config(tmp_path / config)

    return read


OFF = {"disabledMcpjsonServers": ["GitHub"]}


@pytest.mark.parametrize(
    ("config", "other", "content"),
    [
        (".mcp.json", ".claude/settings.json", OFF),
        (".mcp.json", ".claude/settings.local.json", {"permissions": {"deny": ["mcp__GitHub"]}}),
        (".mcp.json", "home/.claude/settings.json", OFF),
        (".mcp.json", "home/.claude.json", {"projects": {"HERE": OFF}}),
        ("home/.claude.json", "home/.claude/settings.json", OFF),
        (".gemini/settings.json", "home/.gemini/settings.json", {"mcp": {"excluded": ["github"]}}),
        *(
            (".gemini/settings.json", f"{folder}/mcp-server-enablement.json", switches)
            for switches in [{"github": {"enabled": False}, "s": {"enabled": True}}]
            for folder in (".gemini", "home/.gemini")
        ),
    ],
)
def test_the_clients_other_files_forbid_a_server(beside, config, other, content):
    assert [name for name, server in beside(config, other, content).items() if server] == ["s"]


def test_they_forbid_a_tool_too(beside):
    denial = {"permissions": {"deny": ["mcp__s__purge"]}}
    server = beside(".mcp.json", ".claude/settings.json", denial)["s"]
    assert list(filter(server.offers, TOOLS)) == ["read", "read_all"]


@pytest.mark.parametrize("content", [[], {"permissions": {"deny": 7}}])
def test_one_that_cannot_be_read_is_an_error(beside, content):
    with pytest.raises(ConfigError, match=r"\.claude/settings\.json"):
        beside(".mcp.json", ".claude/settings.json", content)


def test_a_forbidden_tool_is_neither_offered_nor_run_though_an_override_names_it():
    entry = unruly() | {"includeTools": ["count", "history"], "disabledTools": ["count"]}
    overrides = {"s": {"tools": {"count": {"read_only": True}}}}
    with Scheduler([], mcp={"s": entry}, mcp_overrides=overrides) as scheduler:
        assert list(overlapping(scheduler)) == ["history"]
        assert "there is no tool named" in one(scheduler, "s__count").error
        assert one(scheduler, "s__history").value == ""

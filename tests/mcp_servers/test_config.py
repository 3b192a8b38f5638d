"""Config files as desktop clients and editors save them."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.mcp_servers import HERE, one, unruly
from toolsched import ConfigError, Scheduler
from toolsched.mcp.config import read_config
from toolsched.mcp.remote import HttpClientTransport

ENTRY = {"command": "sérver", "args": ["http://a//b", "/* c */", "d,]"]}
CLEAN = json.dumps({"mcpServers": {"s": ENTRY}}, indent=2, ensure_ascii=False)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="mcp.json"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        content = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        '// "mine"\n' + CLEAN.replace('"command"', '/* a\nb */ "command"') + " // the end",
        CLEAN.replace("]\n    }", "], // more later\n    },"),
        {"globalShortcut": "", "mcpServers": {"s": ENTRY | {"autoApprove": [], "env": None}}},
        {"inputs": [], "servers": {"s": ENTRY}},
        {"editor.fontSize": 12, "mcp": {"servers": {"s": ENTRY}}},
        {"context_servers": {"s": ENTRY | {"source": "custom"}}},
        {"s": ENTRY},
        {"mcp": {"s": {"type": "local", "command": [ENTRY["command"], *ENTRY["args"]]}}},
        {"context_servers": {"s": {"command": {"path": ENTRY["command"], "args": ENTRY["args"]}}}},
        {"mcpServers": {"s": {"transport": {"type": "stdio"} | ENTRY}}},
        {"mcpServers": {"t": ENTRY}, "mcp": {"servers": {"s": ENTRY}}},
    ],
    ids=lambda _: "",
)
def test_each_clients_file_reads_as_the_clean_one(saved, content):
    server = read_config(saved(content))["s"]
    assert (server.command, server.args) == (ENTRY["command"], ENTRY["args"])


@pytest.mark.parametrize("name", ["mcp", "servers", "url"])
def test_a_server_may_have_any_name(name):
    assert list(read_config({"mcpServers": {name: ENTRY}})) == [name]


@pytest.mark.parametrize(
    "switch", [{"disabled": True}, {"enabled": False}, {"enabled": "false"}, {"isActive": 0}]
)
def test_a_server_that_is_switched_off_is_not_started(switch):
    with Scheduler([], mcp={"s": unruly() | switch}) as scheduler:
        assert [tool.name for tool in scheduler.tools] == ["read_spill"]


def test_the_arguments_may_stand_within_the_command(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    entry = {"command": f"{Path(sys.executable).name} -S mcp_unruly.py", "cwd": HERE}
    with Scheduler([], mcp={"s": entry}) as scheduler:
        assert scheduler.tools[0].name == "s__count"


def test_a_server_gets_its_arguments_folder_and_environment_and_no_other_secret(
    saved, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("TOKEN", "secret")
    saved("FROM_FILE=1\nPORT=1\n", ".env")
    entry = unruly(8080, "~/notes", "${ABSENT:-fallback}", "${input:api-key}") | {
        "cwd": "${workspaceFolder}",
        "envFile": "${workspaceFolder}/.env",
        "env": {"KEY": "${env:TOKEN}", "PORT": 80, "DEBUG": True},
    }
    with Scheduler([], mcp=saved({"servers": {"s": entry}}, ".vscode/mcp.json")) as scheduler:
        about = one(scheduler, "s__about").value
    assert about["argv"] == ["8080", f"{Path.home()}/notes", "fallback", "${input:api-key}"]
    assert about["cwd"] == str(tmp_path.resolve())
    wanted = {"KEY": "secret", "PORT": "80", "DEBUG": "true", "FROM_FILE": "1", "TOKEN": None}
    assert {name: about["env"].get(name) for name in wanted} == wanted
    assert "${input:api-key} is not set" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        (r'{"s": {"command": "C:\Projects\app"}}', "not valid JSON: Invalid .escape"),
        ('/* a\nb */ {\n"mcpServers": {]', "not valid JSON.* line 3"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        ("[]", "has no server"),
        ({"globalShortcut": ""}, "has no server"),
        ({"mcpServers": [{"name": "s"} | ENTRY]}, "in a list; put each under its name"),
        ({"projects": {"/elsewhere": {"mcpServers": {"s": ENTRY}}}}, "other folders .*elsewhere"),
        ("[mcp_servers.s]", "TOML in a file whose name ends in .toml"),
    ],
    ids=lambda _: "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(saved, content, message):
    with pytest.raises(ConfigError, match=rf"mcp\.json.*{message}"):
        Scheduler([], mcp=saved(content))


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"args": []}, 'it needs a "command"'),
        ({"settings": {}}, "If an extension of its editor starts it"),
        ("npx server", "it must be an object"),
        (ENTRY | {"args": "-y x"}, "args"),
        (ENTRY | {"enabled": "maybe"}, "enabled"),
        (ENTRY | {"disabledTools": {"a": 1}}, "disabledTools must be a list of names"),
        (ENTRY | {"env": {"K": "{file:absent}"}}, "cannot read {file:absent}"),
        (ENTRY | {"env": {"K": "{file:~nobody-here/key}"}}, "cannot read {file:~nobody-here/key}"),
    ],
    ids=lambda _: "",
)
def test_a_bad_entry_costs_only_its_own_server(saved, caplog, entry, reason):
    servers = read_config(saved({"mcpServers": {"bad": entry, "good": ENTRY}}))
    assert [name for name, server in servers.items() if server] == ["good"]
    assert "mcp.json, server 'bad' is left out" in caplog.text
    assert reason in caplog.text


@pytest.mark.parametrize("empty", [[], {}, ""])
def test_an_empty_value_of_any_kind_is_as_none(caplog, empty):
    keys = dict.fromkeys(["env", "headers", "args", "cwd", "url", "type", "oauth"], empty)
    assert read_config({"s": {"command": "a"} | keys}) == read_config({"s": {"command": "a"}})
    assert not caplog.records


def test_codexs_toml_gives_its_servers_variables_and_headers(saved, monkeypatch, caplog):
    monkeypatch.setenv("TOKEN", "se $HOME")
    toml = """
        model = "any"
        sandbox_mode = "read-only"
        projects."/elsewhere".trust_level = "trusted"
        [mcp_servers.local]
        command = "run"
        env_vars = ["TOKEN", {name = "ABSENT"}]
        env = {PORT = 80}
        [mcp_servers.remote]
        url = "https://crm.example/mcp"
        bearer_token_env_var = "TOKEN"
        http_headers = {A = "1"}
        env_http_headers = {B = "TOKEN"}
    """
    local, remote = read_config(saved(toml.encode("utf-8-sig"), "config.toml")).values()
    assert local.env == {"TOKEN": "se $HOME", "PORT": "80"}
    assert remote.headers == {"A": "1", "B": "se $HOME", "Authorization": "Bearer se $HOME"}
    assert [each.message.rpartition(", ")[2] for each in caplog.records] == ["ABSENT is not set."]


def test_claude_codes_file_gives_the_servers_of_the_current_project(saved, tmp_path, monkeypatch):
    own = {"mcpServers": {"own": ENTRY, "both": {"command": "own"}}, "disabledMcpServers": ["off"]}
    projects = {str(tmp_path): own, "/elsewhere": {"mcpServers": {"other": ENTRY}}}
    shared = dict.fromkeys(["all", "both", "off"], ENTRY)
    path = saved({"mcpServers": shared, "projects": projects}, "src/.claude.json")
    monkeypatch.chdir(path.parent)
    commands = {name: server and server.command for name, server in read_config(path).items()}
    assert commands == {"all": "sérver", "both": "own", "off": None, "own": "sérver"}


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        *((form, "secret") for form in ("{env:TOKEN}", "$TOKEN", "%TOKEN%", "{file:token.txt}")),
        ("Bearer $TOKEN", "Bearer secret"),
        ("pa$TOKEN 5$ a%20b%2Fc", "pa$TOKEN 5$ a%20b%2Fc"),
    ],
)
def test_each_clients_variables_are_filled_in(saved, monkeypatch, caplog, written, filled):
    monkeypatch.setenv("TOKEN", "secret")
    saved("secret\n", "token.txt")
    entry = {"command": ["run"], "environment": {"KEY": written}}
    assert read_config(saved({"mcp": {"s": entry}}))["s"].env == {"KEY": filled}
    assert not caplog.records


@pytest.mark.parametrize(
    ("more", "named"),
    [
        *(
            ({"env": {"KEY": form}}, form)
            for form in ("{env:ABSENT}", "$ABSENT", "${config:a.b}", "${{ secrets.KEY }}")
        ),
        ({"args": ["-c", "echo $HOME"]}, "write ${HOME}"),
        ({"timeout": 5, "headersHelper": "secret.sh"}, "ignored: timeout, headersHelper."),
        (
            {"tool_timeout_sec": 5, "readOnly": False, "allowWrites": True},
            "ignored: tool_timeout_sec",
        ),
        ({"oauth": {"audience": "secret"}}, "ignored: oauth.audience."),
    ],
)
def test_what_is_not_followed_is_named_in_a_warning(caplog, more, named):
    assert read_config({"s": ENTRY | more})["s"]
    assert named in caplog.text
    assert "secret." not in caplog.text


def test_a_repeated_key_is_named_in_a_warning(saved, caplog):
    assert read_config(saved('{"s": {"command": "a", "command": "b"}}'))["s"].command == "b"
    assert "'command' is repeated" in caplog.text


@pytest.mark.parametrize("name", ["s/purge", "s.purge", "s:purge"])
def test_a_forbidden_tool_may_be_named_after_its_server(name):
    server = read_config({"mcpServers": {"s": ENTRY | {"excludeTools": [name]}}})["s"]
    assert (server.offers("read"), server.offers("purge")) == (True, False)


def test_a_denial_of_every_tool_covers_the_servers():
    config = {"mcpServers": {"s": ENTRY}, "permissions": {"deny": ["*"]}}
    assert not read_config(config)["s"].offers("read")


@pytest.mark.parametrize("url", ["http://{}/sse?key=hunter2", "http://me:hunter2@{}/sse"])
def test_a_refusal_does_not_quote_the_key_in_a_url(url, inprocess, caplog):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:  # it knows no method
        threading.Thread(target=server.handle_request, daemon=True).start()
        entry = {"url": url.format(f"127.0.0.1:{server.server_port}")}
        with Scheduler([], mcp={"s": entry}) as scheduler:
            error = one(scheduler, "s__read").error
    assert "HTTP 501" in error and "hunter2" not in error + caplog.text


def test_a_key_in_a_header_is_masked_also_where_an_error_escapes_it():
    entry = {"url": "http://127.0.0.1/mcp", "headers": {"X-Api-Key": "hunter2+/=="}}
    transport = HttpClientTransport(read_config({"s": entry})["s"])
    assert (
        transport.explain(OSError("no ?key=hunter2%2B%2F%3D%3D")) == "OSError: no ?key=**********"
    )


@pytest.mark.parametrize("name", ["X-Api-Key", "CF-Access-Client-Secret", "X-Password", "Cookie"])
def test_a_credential_in_any_header_is_masked(name):
    headers = {name: "hunter2hunter2", "X-Region": "eu-central-1"}
    config = read_config({"s": {"url": "http://127.0.0.1/mcp", "headers": headers}})["s"]
    told = HttpClientTransport(config).explain(OSError("no hunter2hunter2 in eu-central-1"))
    assert told == "OSError: no ********** in eu-central-1"


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("http://127.0.0.1/mcp?region=eu-central-1&apiKey=hunter2%2Bhunter2", "hunter2+hunter2"),
        ("http://me:hunter2hunter2@127.0.0.1/mcp", "hunter2hunter2"),
    ],
)
def test_a_credential_in_the_url_is_masked(url, secret):
    transport = HttpClientTransport(read_config({"s": {"url": url}})["s"])
    told = transport.explain(OSError(f"no {secret} in eu-central-1"))
    assert told == "OSError: no ********** in eu-central-1"


def test_a_server_that_prints_its_credentials_as_it_fails_does_not_tell_the_model(
    saved, inprocess, caplog
):
    script = "import os, sys; sys.exit(' '.join(map(os.getenv, sys.argv[1:])))"
    entry = {
        "command": sys.executable,
        "args": ["-c", script, "API_KEY", "DB_PASSWORD", "DATABASE", "KEY_FILE"],
        "envFile": str(saved("DB_PASSWORD=hunter2-file", ".env")),
        "env": {
            "API_KEY": "hunter2-env",
            "DATABASE": "pg://me:hunter2-url@db",
            "KEY_FILE": "/etc/a.pem",
        },
    }
    with Scheduler([], mcp={"s": entry}) as scheduler:
        error = one(scheduler, "s__read").error
    assert error.endswith("********** ********** pg://me:**********@db /etc/a.pem")
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("filler", [10, 950])
def test_a_credential_in_a_flag_is_masked_wherever_the_output_is_cut(inprocess, filler):
    script = f"import sys; sys.exit(' '.join([*sys.argv[1:], '.' * {filler}]))"
    flags = ["--api-key", "hunter2hunter2", "--token=gatherer2", "--region", "eu-central-1"]
    entry = {"command": sys.executable, "args": ["-c", script, *flags]}
    with Scheduler([], mcp={"s": entry}) as scheduler:
        error = one(scheduler, "s__read").error
    assert "--token=********** --region eu-central-1" in error
    assert "2" not in error.partition("stderr")[2]

"""Signing in to a server that wants OAuth."""

import asyncio
import json
import logging
import re
import shlex
import sys
import threading
import time

import pytest

from tests.support.batches import calls, values
from tests.support.mcp_oauth import Authority, browse
from tests.support.mcp_proxied import running
from tests.support.mcp_servers import one
from tests.support.programs import ROOT, free_port, toolsched
from tests.support.waiting import eventually
from toolsched import ConfigError, Scheduler
from toolsched.mcp import oauth
from toolsched.mcp.config import read_config


@pytest.fixture
def server(caplog, home):
    """No token of it may reach a log, at any level, or a run's record."""
    caplog.set_level(logging.DEBUG)
    started = time.time()
    with running(Authority()) as server:
        yield server
    logs = [each for each in home.glob("runs/*") if each.stat().st_mtime >= started]
    records = [logging.Formatter().format(each) for each in caplog.get_records("call")]
    written = "".join([*records, *(each.read_text() for each in logs)])
    assert [token for token in server.issued if token in written] == []


@pytest.fixture
def config(server):
    """The tests share a home and may meet a port twice, so each has a URL of its own."""

    def config(path="/mcp", **more):
        return {"crm": {"url": f"{server.url}{path}?{server.session}"} | more}

    return config


@pytest.fixture
def sign_in(home):
    def sign_in(config):
        asyncio.run(oauth.sign_in("crm", read_config(config, home)["crm"], open_url=browse))

    return sign_in


def login(*arguments):
    browser = f"{shlex.quote(sys.executable)} -m tests.support.mcp_oauth %s"
    return toolsched("login", *arguments, env={"BROWSER": browser}, cwd=ROOT)


def run_advised(error):
    return login(*shlex.split(re.search("`toolsched login (.*)`", error)[1]))


def test_the_commands_that_errors_name_sign_in_and_add_a_scope(server, config, tmp_path, home):
    path = tmp_path / "my servers.json"
    path.write_text(json.dumps(config()))
    with Scheduler([], mcp=path) as scheduler:
        done = run_advised(one(scheduler, "crm__write").error)
    assert (done.returncode, done.stdout) == (0, "Signed in to crm.\n")
    assert not any(token in done.stderr for token in server.issued)
    folder = home / "oauth" / "v1"
    assert [each.stat().st_mode & 0o777 for each in (folder, *folder.iterdir())] == [0o700, 0o600]

    with Scheduler([], mcp=path) as scheduler:
        assert one(scheduler, "crm__write").value == "done"
        server.scope_for_calls = "admin"
        assert run_advised(one(scheduler, "crm__write").error).returncode == 0
        assert one(scheduler, "crm__write").value == "done"
    assert server.seen.count("tools/call") == 2


def test_a_token_that_has_expired_is_refreshed_before_it_is_sent(server, config, sign_in):
    server.lifetime = 1
    sign_in(config())
    server.lifetime = 3600
    eventually(lambda: all(expiry < time.time() for expiry, _ in server.access.values()))
    with Scheduler([], mcp=config()) as scheduler:
        assert one(scheduler, "crm__write").value == "done"
    assert [each["grant_type"] for each in server.grants] == ["authorization_code", "refresh_token"]


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
def test_a_rejected_token_is_refreshed_once_and_each_call_runs_once(server, config, sign_in, path):
    sign_in(config(path))
    earlier = set(threading.enumerate())
    with Scheduler([], mcp=config(path)) as scheduler:
        server.access.clear()
        assert values(scheduler.execute(calls(*["crm__read"] * 5, "crm__write"))) == ["done"] * 6
    assert (len(server.grants), server.seen.count("tools/call")) == (2, 6)
    eventually(
        lambda: not any("AnyIO" in each.name for each in set(threading.enumerate()) - earlier)
    )


def test_two_schedulers_share_a_refresh_token_that_rotates(server, config, sign_in):
    sign_in(config())
    with Scheduler([], mcp=config()) as first, Scheduler([], mcp=config()) as second:
        server.access.clear()
        assert [one(each, "crm__write").value for each in (first, second)] == ["done"] * 2
    assert len(server.grants) == 2


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
def test_a_revoked_sign_in_fails_the_call_and_a_new_one_is_picked_up(server, config, sign_in, path):
    sign_in(config(path))
    with Scheduler([], mcp=config(path)) as scheduler:
        server.access.clear()
        server.refresh.clear()
        refused = one(scheduler, "crm__write")
        sign_in(config(path))
        assert one(scheduler, "crm__write").value == "done"
    assert refused.status == "error"
    assert "run `toolsched login crm`" in refused.error
    assert server.seen.count("tools/call") == 1


def test_an_outage_of_the_authorization_server_asks_for_no_sign_in(server, config, sign_in):
    sign_in(config())
    with Scheduler([], mcp=config()) as scheduler:
        server.access.clear()
        server.is_down = True
        failed = one(scheduler, "crm__write")
    assert failed.status == "error"
    assert "503" in failed.error
    assert "login" not in failed.error


def test_a_bad_address_asks_for_no_sign_in():
    with Scheduler([], mcp={"crm": {"url": "${ABSENT}"}}) as scheduler:
        assert one(scheduler, "crm__write").error.endswith("Expected an http or https URL")


def test_a_token_that_the_server_quotes_is_masked(server, config, sign_in):
    sign_in(config())
    error = {"code": -32000, "message": "bad QUOTE", "data": {"sent": "QUOTE"}}
    body = {"jsonrpc": "2.0", "id": None, "error": error}
    with Scheduler([], mcp=config()) as scheduler:
        failed = one(scheduler, "crm__write", status=400, body=body)
    assert 'bad Bearer ********** {"sent": "Bearer **********"}' in failed.error


def test_a_client_registered_by_hand_is_bound_to_its_issuer(server, config, sign_in):
    server.endpoints.remove("registration")
    with pytest.raises(ConfigError, match=r'does not register clients.*"clientId"'):
        sign_in(config())
    client = {"clientId": "mine", "callbackPort": (port := free_port()), "scope": "basic extra"}
    with pytest.raises(ConfigError, match=f'add "issuer": "{server.url}"'):
        sign_in(config(oauth=client))
    sign_in(whole := config(oauth=client | {"issuer": server.url}))
    with Scheduler([], mcp=whole) as scheduler:
        assert one(scheduler, "crm__write").value == "done"
    (grant,) = server.grants
    assert (grant["client_id"], grant["redirect_uri"]) == (
        "mine",
        f"http://localhost:{port}/callback",
    )


def test_a_user_who_declines_is_told_so(server, config, sign_in):
    server.user_agrees = False
    with pytest.raises(ConfigError, match=r"cannot sign in to 'crm'.*access_denied"):
        sign_in(config())


@pytest.mark.parametrize("more", [{"oauth": False}, {"headers": {"authorization": "Bearer old"}}])
def test_a_config_may_rule_out_oauth(config, sign_in, more):
    sign_in(config())
    with Scheduler([], mcp=config(**more)) as scheduler:
        assert one(scheduler, "crm__write").error.endswith("(HTTP 401 Unauthorized)")
    with pytest.raises(ConfigError, match="OAuth is for"):
        sign_in(config(**more))


def test_login_takes_a_url_and_names_the_servers_that_it_knows(config, tmp_path):
    assert login("crm").stderr.startswith("error: name the MCP config")
    (path := tmp_path / "mcp.json").write_text(json.dumps(config()))
    assert "with a URL are: crm" in login("cmr", "--mcp", path).stderr
    assert login(config()["crm"]["url"]).stdout.startswith("Signed in to 127.0.0.1:")
    with Scheduler([], mcp=config()) as scheduler:
        assert one(scheduler, "crm__write").value == "done"

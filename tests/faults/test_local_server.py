"""The local server, in a home of its own: how it starts, ends, and comes back."""

import json
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.prefect_api import Api
from tests.support.programs import free_port, toolsched
from tests.support.waiting import eventually
from tests.support.workshop import Workshop, statuses_of, writes
from toolsched.localserver import control, credentials
from toolsched.processes import ProcessIdentity
from toolsched.runlog.replay import find_run
from toolsched.settings import load_settings


@pytest.fixture(scope="module")
def own_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    yield folder
    control.stop(folder)


@pytest.fixture
def shop(tmp_path, own_home):
    with Workshop(tmp_path, {"TOOLSCHED_HOME": str(own_home)}) as workshop:
        yield workshop


@pytest.fixture
def start(own_home):
    return lambda **settings: control.ensure(load_settings(home=own_home, **settings))


def daemons(home):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(control.folder(home).resolve()):
                found.append(process.pid)
    return found


def test_two_first_runs_at_once_start_one_server(shop, own_home):
    control.stop(own_home)
    runs = [shop.start(writes(line)) for line in "ab"]
    said = "".join(run.communicate(timeout=200)[1] for run in runs)
    assert [run.returncode for run in runs] == [0, 0], said
    assert said.count("Started a local Prefect server") == 1
    assert sorted(shop.lines) == ["a", "b"]
    assert daemons(own_home) == [control.running(own_home).pid]


def test_it_listens_on_loopback_and_sends_no_analytics(start, own_home):
    server = start()
    connections = server.process().net_connections()
    assert {each.laddr.ip for each in connections if each.status == "LISTEN"} == {"127.0.0.1"}
    with Api(server.api_url, own_home) as api:
        settings = api.ask("GET", "/admin/settings")
    assert settings["server"]["analytics_enabled"] is False


def test_an_address_without_its_api_path_is_named_as_the_mistake(api):
    refused = toolsched("limits", env={"PREFECT_API_URL": api.api_url.removesuffix("/api")})
    assert refused.returncode == 2
    assert "is not a Prefect API" in refused.stderr


def test_after_a_kill_and_a_restart_slots_are_still_held_and_none_leaks(
    shop, start, own_home, scope
):
    server = start()
    with Api(server.api_url, own_home) as api:
        process = shop.start(writes("a", "b", hold="a"))
        shop.held_by()
        # What a kill between counting a slot and filing its lease leaves behind.
        api.ask("POST", "/v2/concurrency_limits/increment", _slots(scope, 2))
        assert api.held(scope) == (2, 1)
        server.process().kill()
        eventually(lambda: not server.process())

        assert start().api_url == server.api_url
        assert api.held(scope) == (0, 1)
        shop.let_go()
        assert statuses_of(process) == ["ok", "ok"]
        assert api.held(scope) == (0, 0)


def test_a_server_that_dies_in_an_open_run_is_started_again(shop, start, own_home, scope):
    server = start()
    process = shop.start(writes("a", "b", hold="a"))
    shop.held_by()
    server.process().kill()
    eventually(lambda: not server.process())
    revived = eventually(lambda: control.running(own_home), timeout=180)
    shop.let_go()
    assert statuses_of(process) == ["ok", "ok"]
    with Api(revived.api_url, own_home) as api:
        run_id = find_run(None, own_home, load_settings().spill).id
        assert len(api.task_runs(run_id, 2)) == 2
        assert (api.flow_run(run_id)["state_type"], api.held(scope)) == ("COMPLETED", (0, 0))


def test_a_server_that_stops_mid_run_costs_no_result(shop, start, own_home):
    start()
    process = shop.start(writes("a", "b", "c", hold="b"))
    shop.held_by()
    stopped = toolsched("down", env=shop.env)
    assert "Stopped the local Prefect server" in stopped.stdout
    assert not daemons(own_home)
    shop.let_go()

    out, said = process.communicate(timeout=60)  # Prefect's own flow engine takes 90 s to give up
    results = json.loads(out)
    assert [result["value"] for result in results[:2]] == ["wrote a", "wrote b"]
    assert results[2]["status"] == "ok" or "unreachable" in results[2]["output"]
    assert "Traceback" not in said
    assert "No local Prefect server is running" in toolsched("down", env=shop.env).stdout


def test_it_ends_when_idle_and_leaves_its_token_with_a_port_that_another_took(start, own_home):
    port, token = (control.last_known(own_home) or start()).port, credentials.read(own_home)
    control.stop(own_home)
    with socket.create_server(("127.0.0.1", port)):
        server = start(server_idle_minutes=0.02)
    assert server.port != port and credentials.read(own_home) not in (None, token)
    eventually(lambda: not server.process())
    assert not daemons(own_home)


def test_a_port_that_is_taken_is_named(shop, own_home):
    control.stop(own_home)
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        refused = toolsched("limits", env=shop.env | {"TOOLSCHED_SERVER_PORT": str(port)})
    assert refused.returncode == 2
    assert f"cannot listen on port {port}" in refused.stderr


def test_it_replaces_a_server_without_a_token_and_can_end_with_the_process(shop, own_home):
    control.stop(own_home)
    credentials.read_or_create(own_home)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as old:
        state = dict(ProcessIdentity.of(old.pid), v=1, port=free_port(), store=None)
        (control.folder(own_home) / "state.json").write_text(json.dumps(state))
        assert shop.run(writes("a"), env={"TOOLSCHED_SERVER_ENDS_WITH_PROCESS": "true"}) == ["ok"]
        assert old.poll() is not None
    new = control.last_known(own_home)
    assert (new.v, new.port) == (2, state["port"])
    eventually(lambda: not daemons(own_home))


def _slots(scope, count):
    return {"names": [f"tag:toolsched.{scope}.parallel"], "slots": count}

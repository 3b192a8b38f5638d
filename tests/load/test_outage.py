"""Records lose to turns, but are not lost."""

import logging
import threading
from contextlib import contextmanager
from datetime import datetime

from prefect.settings import PREFECT_API_URL

from tests.support.batches import PATIENCE, calls, statuses, values
from tests.support.deployments import set_state
from tests.support.logs import latest_run
from tests.support.release import run_script
from tests.support.waiting import eventually
from toolsched import Scheduler, tool
from toolsched.backends.prefect import delivery, outbox


@tool(read_only=True)
async def read():
    return "read"


async def write():
    return "written"


@contextmanager
def away(wire):
    wire.meddle = lambda path, forward: None
    yield
    wire.meddle = lambda path, forward: forward()


def warnings(caplog):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING]


def test_turns_go_on_while_the_server_is_away_and_are_recorded_with_their_times(api, wire, caplog):
    scheduler, runs = Scheduler([read, write], leases=False), []
    with away(wire):
        for _ in range(12):
            with scheduler.open() as run:
                assert values(scheduler.execute(calls("read", "write"))) == ["read", "written"]
            assert run.url is None
            runs.append(scheduler.replay(run.id))
        leased = Scheduler([write]).execute(calls("write"))
        assert statuses(leased) == ["skipped"] and "unreachable" in leased[0].output
    (warning,) = [each for each in warnings(caplog) if "Records" in each]
    assert "will be sent later" in warning and "PREFECT_API_URL" in warning

    for logged in runs:
        flow_run, shown = api.flow_run(logged.id), api.task_runs(logged.id, 2)["write 1"]
        assert (flow_run["name"], flow_run["state_name"]) == ("read, write", "Completed")
        assert flow_run["state"]["message"].startswith("2 calls: 2 ok. Began at 20")
        began, ended = (datetime.fromisoformat(shown[key]) for key in ("start_time", "end_time"))
        assert logged.started <= began <= logged.calls[1].started <= ended <= logged.ended
        linked = scheduler.replay(flow_run["id"][:13])
        assert (logged.flow_run_id, linked.flow_run_id) == (None, flow_run["id"])
        assert linked.url.endswith(flow_run["id"]) and linked.calls == logged.calls
    assert (len(api.logs(logged.id)), len(api.artifacts(logged.id))) == (2, 1)


def test_a_batch_waits_for_no_record_and_its_flow_run_is_made_once(api, wire, scope, monkeypatch):
    monkeypatch.setattr(outbox, "_SHORT_SECONDS", PATIENCE)
    has_returned = threading.Event()
    with Scheduler([read, write], leases=False) as scheduler:
        wire.paths.clear()
        wire.meddle = lambda path, forward: has_returned.wait(PATIENCE) and forward()
        assert values(scheduler.execute(calls("read", "write"))) == ["read", "written"]
        assert latest_run(scope).flow_run_id is None
        has_returned.set()
    sent = {path.removeprefix("/api") for path in wire.paths}
    assert sent == {"/flow_runs/", "/logs/", "/artifacts/", "/events"}


def test_a_turn_with_a_batch_id_goes_on_too_and_is_listed_later(api, wire, scope):
    with Scheduler([write], leases=False) as scheduler, away(wire):
        assert values(scheduler.execute(calls("write"), batch_id=scope)) == ["written"]
        wire.paths.clear()
        assert values(scheduler.execute(calls("write"), batch_id=f"{scope}-2")) == ["written"]
        assert not wire.count("/input")
    eventually(lambda: wire.count("/input") >= 2)


def test_an_open_run_gets_its_flow_run_once_the_server_is_back(api, wire):
    scheduler = Scheduler([write], leases=False)
    wire.meddle = lambda path, forward: None
    with scheduler.open() as run:
        assert values(scheduler.execute(calls("write"))) == ["written"] and run.url is None
        wire.meddle = lambda path, forward: forward()
        assert api.flow_run_id(run.id) in eventually(lambda: run.url)
        assert api.flow_run(run.id)["state_type"] == "RUNNING"
    assert api.flow_run(run.id)["state_type"] == "COMPLETED"


def test_a_lasting_run_gets_its_flow_run_while_other_records_are_throttled(wire, monkeypatch):
    monkeypatch.setattr(outbox, "_MOST_OPENING", 0)
    wire.meddle = lambda path, forward: 429 if path.endswith("/logs/") else forward()
    with Scheduler([write], leases=False) as scheduler:
        scheduler.execute(calls("write"))
        eventually(lambda: wire.count("/logs/"))
        with scheduler.open() as run:
            assert run.url is None and eventually(lambda: run.url)
        wire.meddle = lambda path, forward: forward()


def test_a_later_process_sends_what_one_that_was_killed_has_left(api, wire, tmp_path):
    script = """
import os
from toolsched import Scheduler

scheduler = Scheduler([os.getpid], leases=False)
with scheduler.open() as run:
    scheduler.execute([{"id": "a", "name": "getpid"}])
print(run.id, end="", flush=True)
os._exit(0)
"""
    with away(wire):
        run_id = run_script(script, tmp_path, {"PREFECT_API_URL": PREFECT_API_URL.value()})
    Scheduler([read], leases=False).execute(calls("read"))
    assert api.task_runs(run_id, 1).keys() == {"getpid a"}
    assert (api.flow_run(run_id)["state_type"], len(api.logs(run_id))) == ("COMPLETED", 1)


def test_a_forced_running_that_is_tried_again_never_follows_the_end(api, wire):
    is_forcing, has_ended = threading.Event(), threading.Event()

    def meddle(path, forward):
        if path.endswith("/set_state") and not is_forcing.is_set():
            is_forcing.set()
            has_ended.wait(PATIENCE)
            return 429, [("Retry-After", "1")], b""
        return forward()

    wire.meddle = meddle
    with Scheduler([]).open() as run:
        set_state(api, run.id, "CRASHED")
        assert is_forcing.wait(PATIENCE)
        has_ended.set()
    assert api.flow_run(run.id)["state_type"] == "COMPLETED"
    history = api.ask("GET", f"/flow_run_states/?flow_run_id={run.id}")
    assert [each["name"] for each in history][-2:] == ["Running", "Completed"]


def test_states_are_not_sent_far_ahead_of_what_the_server_has_recorded(api, wire, monkeypatch):
    for name, small in {"_MOST_ITEMS": 5, "_MARK_EVERY": 5, "_MOST_MARKS": 3}.items():
        monkeypatch.setattr(delivery, name, small)
    scheduler = Scheduler([write])
    with scheduler.open() as run:
        scheduler.execute(calls(*["write"] * 25))
    assert len(api.task_runs(run.id, 25)) == 25
    assert any("/task_runs/" in path for path in wire.paths)

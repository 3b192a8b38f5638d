"""A process that is told to stop settles its calls, ends its run, and leaves no slot held."""

import signal

import pytest

from tests.support.waiting import eventually
from tests.support.workshop import Workshop, writes
from toolsched import Scheduler


@pytest.fixture
def shop(tmp_path):
    with Workshop(tmp_path, {"TOOLSCHED_HOME": str(tmp_path / "home")}) as workshop:
        yield workshop


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "the UI"])
def test_a_stop_mid_write_settles_every_call(shop, api, scope, how, monkeypatch):
    shop.env["PREFECT_API_URL"] = api.api_url
    batch = writes("a", "b", "c", hold="b")
    process = shop.start(batch, "--batch-id", scope)
    shop.held_by()
    monkeypatch.setenv("TOOLSCHED_HOME", shop.env["TOOLSCHED_HOME"])
    run_id = Scheduler([]).replay().id

    if how == "the UI":
        api.ask("POST", f"/flow_runs/{run_id}/set_state", {"state": {"type": "CANCELLING"}})
    else:
        process.send_signal(signal.Signals[how])
    _, said = process.communicate(timeout=120)

    assert process.returncode != 0
    assert "Traceback" not in said
    logged = Scheduler([]).replay(run_id)
    assert [call.status for call in logged.calls] == ["ok", "interrupted", "skipped"]
    assert api.held(scope) == (0, 0)
    eventually(lambda: api.flow_run(run_id)["state_type"] == "CANCELLED")
    shown = api.task_runs(run_id, 3)
    assert [shown[f"write {id_}"]["state_name"] for id_ in "abc"] == [
        "Completed",
        "Interrupted",
        "Skipped",
    ]
    if how == "SIGTERM":
        assert shop.run(batch, "--batch-id", scope) == ["ok", "interrupted", "ok"]
        assert shop.lines == ["a", "b", "c"]

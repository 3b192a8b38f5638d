"""What `prune` leaves to a run that is open."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.batches import calls
from tests.support.programs import toolsched
from tests.support.stores import files_in, stored
from toolsched import Scheduler, SpillPolicy, tool
from toolsched.runlog.prune import prune
from toolsched.turns import owner

NOW = timedelta(0)
DIES = """
import os, sys
from toolsched import Scheduler, SpillPolicy, tool

big = tool(lambda: "x" * 60_000, name="big")
scheduler = Scheduler([big], spill=SpillPolicy(url=sys.argv[1]))
with scheduler.open():
    scheduler.execute([{"id": "a", "name": "big"}])
    os._exit(0)
"""


@pytest.fixture
def policy(tmp_path):
    return SpillPolicy(url=tmp_path / "store")


@pytest.fixture
def scheduler(tmp_path, policy, monkeypatch):
    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path / "home"))
    tools = [tool(lambda: "x" * 60_000, name="big"), tool(lambda: 1, name="small")]
    return Scheduler(tools, spill=policy)


@pytest.fixture(params=["here", "on another machine"])
def pruner(request, tmp_path, policy, monkeypatch):
    def pruner():
        if request.param == "here":
            return prune(tmp_path / "home", policy, NOW)
        with monkeypatch.context() as patch:
            patch.setattr(owner, "this_machine", lambda: "another")
            return prune(tmp_path / "another home", policy, NOW)

    return pruner


def left(folder):
    return [file for file in files_in(folder) if file.name != "store.json"]


def test_an_open_run_keeps_its_spills_and_its_turns_until_it_ends(scheduler, pruner, tmp_path):
    with scheduler.open():
        scheduler.execute(calls("big"))
        scheduler.execute(calls("big"), batch_id="with a spill")
        scheduler.execute(calls("small"), batch_id="without")
        assert pruner() == []
    assert pruner() and not left(tmp_path / "store")


def test_an_open_run_keeps_its_log(scheduler, policy, tmp_path):
    with scheduler.open() as run:
        assert prune(tmp_path / "home", policy, NOW) == []
    assert [Path(each).stem for each in prune(tmp_path / "home", policy, NOW)] == [run.id]


def test_the_files_of_a_dead_process_go(pruner, policy, tmp_path):
    env = os.environ | {"TOOLSCHED_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, "-c", DIES, policy.url], env=env, check=True)
    assert left(tmp_path / "store")
    for file in files_in(tmp_path):
        os.utime(file, (time.time() - 600,) * 2)
    assert pruner() and not left(tmp_path / "store")


def test_a_fresh_heartbeat_stays(policy, tmp_path):
    folder = tmp_path / "store" / owner.HEARTBEATS
    for token, when in [("a" * 32, time.time()), ("b" * 32, time.time() - 600)]:
        (folder / token).mkdir(parents=True)
        (folder / token / f"{when:.0f}.json").touch()
    assert [Path(each).parent.name for each in prune(tmp_path, policy, NOW)] == ["b" * 32]


def test_a_result_equal_to_one_whose_file_was_deleted_is_stored_again(scheduler):
    with scheduler.open():
        (first,) = scheduler.execute(calls("big"))
        Path(first.spill.locator.removeprefix("file://")).unlink()
        (second,) = scheduler.execute(calls("big"))
    assert stored(second.spill) == b"x" * 60_000


def test_a_pruned_turn_leaves_the_servers_list(api, policy, tmp_path):
    def send(store):
        scheduler = Scheduler([tool(lambda: 1, name="write")], spill=SpillPolicy(url=store))
        return scheduler.execute(calls("write"), batch_id="turn")[0].status

    assert send(policy.url) == "ok"
    env = {"TOOLSCHED_HOME": str(tmp_path), "TOOLSCHED_SPILL__URL": policy.url}
    env["PREFECT_API_URL"] = api.api_url
    for file in files_in(tmp_path):
        os.utime(file, (0, 0))
    assert toolsched("spill", "prune", "--older-than=500w", env=env).returncode == 0
    assert send(tmp_path / "another store") == "ok"

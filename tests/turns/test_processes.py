"""A turn whose owner is a real process, with a home of its own, that stalls or is killed."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.fleet_audit import FleetAudit
from tests.support.batches import PATIENCE, calls, statuses
from tests.support.programs import ROOT
from tests.support.stores import policy_for
from tests.support.workshop import Workshop, statuses_of, writes
from toolsched import Scheduler, TurnError, tool

BATCH = writes("a", "b", "c", hold="b")


@pytest.fixture
def shop(backend, request, tmp_path, local):
    """Where scopes are leased, as in a fleet, the store is S3."""
    bucket = backend.is_leased and request.getfixturevalue("s3").fresh()
    env = bucket.env if bucket else {"TOOLSCHED_SPILL__URL": local.url}
    env |= {"PREFECT_API_URL": backend.api.api_url} if backend.api else {}
    with Workshop(tmp_path, env | {"TOOLSCHED_HOME": str(tmp_path / "home")}) as shop:
        shop.policy = policy_for(bucket, timeout=PATIENCE) if bucket else local
        yield shop


def send(shop, **options):
    scheduler = Scheduler(
        settings_file=shop.folder / "toolsched.toml", spill=shop.policy, **options
    )
    return statuses(scheduler.execute(BATCH, batch_id="turn"))


def test_a_stalled_owner_is_waited_for_and_a_killed_one_is_not(shop, has_looked):
    owner = shop.start(BATCH, "--batch-id", "turn")
    shop.held_by()
    owner.send_signal(signal.SIGSTOP)
    with pytest.raises(TurnError, match=f"still running in process {owner.pid} "):
        send(shop, wait_timeout=0)
    has_looked.clear()
    with ThreadPoolExecutor() as pool:
        second = pool.submit(send, shop, wait_timeout=30)  # a lease would last twice as long
        assert has_looked.wait(PATIENCE)
        owner.kill()
        assert second.result() == ["ok", "interrupted", "ok"]
    assert shop.lines == ["a", "b", "c"]


VISITS = """
from toolsched import Scheduler


@tool
def visit(scope: str):
    write.fn("visit", hold=True)
    call = {"id": "w", "name": "write", "arguments": {"line": "theirs"}}
    Scheduler([write]).execute([call], scope=scope)
"""


def test_of_tools_in_two_processes_that_need_each_others_scopes_one_is_refused(
    api, scope, tmp_path
):
    def visit():
        shop.let_go()
        return scheduler.execute(calls("write"), scope=f"{scope}-a")[0].output

    scheduler = Scheduler([visit, tool(lambda: None, name="write")])
    with Workshop(tmp_path, {"TOOLSCHED_SCOPE": f"{scope}-a"}) as shop:
        with (tmp_path / "mine.py").open("a") as module:
            module.write(VISITS)
        other = shop.start([{"id": "v", "name": "visit", "arguments": {"scope": f"{scope}-b"}}])
        shop.held_by()
        (ours,) = scheduler.execute(calls("visit"), scope=f"{scope}-b")
        assert "neither could go on" in ours.value
        assert (statuses_of(other), shop.lines) == (["ok"], ["visit", "theirs"])


def test_the_soak_finds_no_fault():
    command = [sys.executable, "-m", "benchmarks.soak", "--inprocess", "--calls=200", "--kills=2"]
    soak = subprocess.run([*command, "--scopes=1"], cwd=ROOT, capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert "200 calls, 4 processes" in soak.stdout


def begin(position, who="a"):
    return {"event": "begin", "who": who, "key": f"s/t/{position}"}


def ran(position, who="a"):
    return [begin(position, who), begin(position, who) | {"event": "end", "output": "x"}]


def told(*statuses):
    return {"event": "replied", "turn": "s/t", "results": [[each, "x"] for each in statuses]}


YES = {"event": "offered", "key": "s/t/0", "id": "q", "is_yes": True}
KILLED = {"event": "killed", "who": "a"}


@pytest.mark.parametrize(
    ("events", "faults"),
    [
        ([YES, *ran(0), *ran(1), told("ok", "ok")], []),
        ([YES, begin(0), KILLED, told("interrupted", "skipped")], []),
        ([YES, *ran(0), told("ok", "ok")], ["calls lost"]),
        (
            [YES, *ran(0), *ran(0), *ran(1), told("ok", "ok")],
            ["writes repeated", "approvals spent twice"],
        ),
        ([YES, begin(0), *ran(1, "b"), ran(0)[1], told("ok", "ok")], ["overlaps"]),
        ([YES, *ran(1), *ran(0), told("ok", "ok")], ["calls out of order"]),
        ([YES, begin(0), told("interrupted", "skipped"), KILLED], ["false interrupted"]),
        ([*ran(0), *ran(1), told("ok", "ok")], ["writes without approval"]),
        (
            [YES, begin(0), KILLED, *ran(1, "b"), told("interrupted", "ok")],
            ["writes after a doubtful one"],
        ),
        (
            [YES, *ran(0), *ran(1), told("ok", "ok"), told("ok", "error")],
            ["deliveries that disagree"],
        ),
    ],
)
def test_the_soaks_audit_finds_each_kind_of_fault(events, faults):
    planned = {"event": "planned", "turn": "s/t", "tools": ["refund", "write"]}
    audit = FleetAudit(map(dict, [planned, *events]), has_leases=True)
    assert [name for name, found in audit.faults.items() if found] == faults

"""Batches of one scope keep out of each other's way, whatever an operator does to the limits."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from uuid import UUID

import pytest

from benchmarks.contention import Ledger, Player, audit
from tests.support.batches import PATIENCE, calls, happens, statuses, values
from tests.support.contention import check_four_processes
from tests.support.prefect_api import Limits
from tests.support.programs import toolsched
from tests.support.waiting import eventually
from toolsched import Scheduler, tool
from toolsched.backends.prefect.server import connect
from toolsched.core import leases
from toolsched.processes import signed_id
from toolsched.settings import load_settings


@pytest.fixture
def limits(api, scope):
    return Limits(api, scope)


def write():
    return "written"


@tool(read_only=True)
def look():
    return "seen"


async def until(probe):
    await asyncio.to_thread(eventually, probe)


def test_four_processes_on_sqlite_never_overlap_a_write(api, scope, tmp_path):
    check_four_processes(api, scope, tmp_path, {})


def test_the_audit_finds_each_kind_of_fault(tmp_path):
    ledger, player = Ledger(tmp_path), Player(str(tmp_path), "p", 1, 1, 1, 0)
    ledger.note("asked", "p")
    for event, key, exclusive in [
        ("begin", "w", True),
        ("begin", "r", False),
        ("end", "r", False),
        ("end", "w", True),
        ("begin", "w", True),
    ]:
        ledger.note(event, "p", key=key, exclusive=exclusive)
    assert set(audit(ledger, [player]).faults.values()) == {1}


@pytest.mark.parametrize("is_reader", [True, False])
@pytest.mark.parametrize("visitor", ["write", "look"])
async def test_a_busy_batch_makes_way_for_another(is_reader, visitor):
    began, visited = threading.Event(), threading.Event()

    @tool(read_only=is_reader)
    def busy():
        began.set()
        return visited.wait(0.5)

    long = asyncio.create_task(
        Scheduler([busy], max_concurrency=1).aexecute(calls(*["busy"] * 50), cancel=visited)
    )
    await happens(began)
    values(await Scheduler([write, look]).aexecute(calls(visitor)))
    visited.set()
    assert "skipped" in statuses(await long)  # it had calls left when the other got in


async def test_a_batch_that_was_making_way_goes_on_when_the_waiter_gives_up(limits):
    began, last_ran = threading.Event(), threading.Event()
    waiter = limits.lease("waiting", 1)

    @tool(read_only=True)
    def long():
        began.set()
        return last_ran.wait(PATIENCE)

    @tool(read_only=True)
    def outlasts_a_tenure():
        last_ran.wait(2)
        waiter()

    @tool(read_only=True)
    def last():
        last_ran.set()

    scheduler = Scheduler([long, outlasts_a_tenure, last], max_concurrency=2)
    results = await scheduler.aexecute(calls("long", "outlasts_a_tenure", "last"))
    assert values(results)[0] is True


async def test_a_busy_batch_obeys_a_limit_that_is_cut(limits):
    began, done = threading.Event(), threading.Event()

    @tool(read_only=True)
    def busy():
        began.set()
        done.wait(1)

    scheduler = Scheduler([busy], max_concurrency=2)
    batch = asyncio.create_task(scheduler.aexecute(calls(*["busy"] * 50), cancel=done))
    await happens(began)
    await asyncio.to_thread(limits.resize, "parallel", 1)
    await until(lambda: limits.held("parallel") == 1)
    done.set()
    assert "skipped" in statuses(await batch)


def test_a_slot_that_is_held_when_its_limit_is_set_to_0_is_given_back(api, limits, scope):
    def pause():
        limits.resize("exclusive", 0)

    scheduler = Scheduler([pause, write])
    values(scheduler.execute(calls("pause")))
    assert api.is_given_back(scope)
    limits.resize("exclusive", 1)
    assert values(scheduler.execute(calls("write"))) == ["written"]


@pytest.mark.parametrize(("kind", "name"), [("exclusive", "write"), ("parallel", "look")])
def test_a_call_that_waits_too_long_is_skipped_with_the_cause(limits, scope, kind, name):
    limits.resize(kind, 0)
    (result,) = Scheduler([write, look], wait_timeout=0.3).execute(calls(name))
    assert result.skipped
    assert f"in scope '{scope}', where the {kind} limit is 0" in result.output
    eventually(lambda: limits.held("waiting") == 0, timeout=15)


def test_a_stale_count_of_active_slots_is_named_with_its_cure(api, limits):
    api.ask("PATCH", f"/v2/concurrency_limits/{limits.name('exclusive')}", {"active_slots": 1})
    (result,) = Scheduler([write], wait_timeout=3).execute(calls("write"))
    assert "no lease of toolsched backs (`toolsched limits --free`" in result.output


HOLDER = """
import time
from toolsched import Call, Scheduler

def hold():
    print("holding", flush=True)
    time.sleep(600)

Scheduler([hold]).execute([Call(id="a", name="hold")])
"""


def test_a_waiter_takes_over_from_a_killed_holder_of_another_home(api, limits, tmp_path):
    env = os.environ | {"TOOLSCHED_HOME": str(tmp_path), "PREFECT_API_URL": api.api_url}
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER], env=env, stdout=subprocess.PIPE
    ) as holder:
        try:
            holder.stdout.readline()
            assert statuses(Scheduler([write], wait_timeout=1.5).execute(calls("write"))) == [
                "skipped"
            ]
        finally:
            holder.kill()
        assert values(Scheduler([write], wait_timeout=20).execute(calls("write"))) == ["written"]


def test_of_several_waiters_one_frees_a_dead_holders_slots_and_no_others(api, limits, scope):
    code = "from toolsched.processes import signed_id; print(signed_id())"
    dead = UUID(subprocess.check_output([sys.executable, "-c", code], text=True).strip())
    elsewhere = UUID(bytes=dead.bytes[:9] + bytes([dead.bytes[9] ^ 1]) + dead.bytes[10:])
    server = connect(load_settings())

    async def reclaim():
        for slots, holder in [(1, signed_id()), (2, elsewhere), (4, dead)]:
            await server.limits.take(scope, "parallel", slots, holder)
        await asyncio.gather(*(server.limits.reclaim(scope) for _ in range(4)))

    server.start(reclaim()).result()
    assert limits.held("parallel") == 3
    assert api.get(f"/v2/concurrency_limits/toolsched-reclaim:{dead}").status_code == 404


def test_a_writer_is_alone_even_if_the_exclusive_limit_is_raised(limits):
    limits.resize("exclusive", 5)
    other = limits.lease("exclusive", 1)
    results = Scheduler([write, look], wait_timeout=0.3).execute(calls("write", "look"))
    other()
    assert statuses(results) == ["skipped", "skipped"]


def test_a_limit_that_was_deleted_is_made_again(api, limits, scope):
    scheduler = Scheduler([write])
    scheduler.execute(calls("write"))
    assert api.is_given_back(scope)
    api.ask("DELETE", f"/v2/concurrency_limits/{limits.name('exclusive')}")
    assert values(scheduler.execute(calls("write"))) == ["written"]
    assert api.limit(scope, "exclusive")["limit"] == 1


def test_a_lost_lease_is_owned_up_to_and_stops_admission(limits, scope, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.1)
    thieves = []

    def robbed():
        thieves.append(limits.lease("parallel"))  # as a reader of another process would
        limits.revoke("exclusive")
        eventually(lambda: limits.held("exclusive"))  # the process has noticed, and leased anew
        return "done"

    scheduler = Scheduler([robbed, write], wait_timeout=0.3)
    with scheduler.open() as run:
        results = scheduler.execute(calls("robbed", "write"))
    thieves[0]()
    assert (statuses(results), results[0].value) == (["ok", "skipped"], "done")
    assert "may have overlapped it" in results[0].output
    assert "may have overlapped it" in scheduler.replay(run.id).calls[0].content
    assert "other batches are running parallel calls" in results[1].output


def test_the_command_sets_limits_and_a_run_keeps_them(api, scope):
    shown = toolsched("limits", "--parallel", 3, "--json")
    assert json.loads(shown.stdout) == {
        "parallel": {"limit": 3, "held": 0, "active": True},
        "exclusive": {"limit": 1, "held": 0, "active": True},
        "waiting": 0,
    }
    Scheduler([look]).execute(calls("look"))
    assert api.limit(scope, "parallel")["limit"] == 3


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--parallel=-1"], "--parallel"),
        (["--scope=a/b"], "scope"),
        (["--scope=none"], "no limits"),
    ],
)
def test_the_command_refuses_bad_input(flags, complaint):
    refused = toolsched("limits", *flags)
    assert refused.returncode == 2
    assert complaint in refused.stderr

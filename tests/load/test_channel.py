"""Many runs on one server, and a server that is busy, slow, or loses its answers."""

import asyncio
import itertools
import threading
import time
from contextlib import AsyncExitStack

import httpx
import pytest

from tests.support.batches import PATIENCE, calls, statuses, values
from tests.support.waiting import eventually
from toolsched import RunCancelled, Scheduler, tool
from toolsched.backends.prefect import server
from toolsched.backends.prefect.request_queue import _SECONDS_WITHOUT_A_TURN, Priority, RequestQueue


@tool(read_only=True)
async def read():
    await asyncio.sleep(0.05)
    return "read"


async def write():
    await asyncio.sleep(0.01)
    return "written"


def our_threads():
    return sum(each.name.startswith("toolsched") for each in threading.enumerate())


async def test_fifty_conversations_finish_on_a_server_that_is_often_busy(api, wire, scope):
    turns, threads, before = itertools.count(), [], our_threads()
    wire.meddle = lambda path, forward: 503 if next(turns) % 7 == 3 else forward()
    scheduler = Scheduler([read, write], on_result=lambda _: threads.append(our_threads()))

    async def converse(number):
        async with scheduler.open(scope=f"{scope}-{number}") as run:
            for _ in range(3):
                assert values(await run.execute(calls("read", "read", "write")))[2] == "written"
        return run.id

    ids = await asyncio.gather(*map(converse, range(50)))
    assert max(threads) <= before + 3
    assert {api.flow_run(each)["state_type"] for each in ids} == {"COMPLETED"}
    assert {api.held(f"{scope}-{number}") for number in range(50)} == {(0, 0)}
    assert len(api.task_runs(ids[-1], 3)) == 3  # each turn uses the same names


async def test_thirty_batches_share_one_lease(wire):
    async with Scheduler([write]).open() as run:
        await asyncio.gather(*(run.execute(calls("write")) for _ in range(30)))
        assert wire.count("increment-with-lease") == 1


async def test_idle_runs_cost_at_most_two_requests_a_second_however_many(wire):
    scheduler = Scheduler([])
    async with AsyncExitStack() as runs:
        for _ in range(20):
            await runs.enter_async_context(scheduler.open())
        await asyncio.sleep(1)
        before, began = len(wire.paths), time.monotonic()
        await asyncio.to_thread(eventually, lambda: len(wire.paths) >= before + 5)
        assert len(wire.paths) - before <= 2 * (time.monotonic() - began) + 1


async def test_a_cancel_is_noticed_behind_a_flood_of_failures(api):
    ran = itertools.count(1)

    async def fail():
        if next(ran) == 300:
            body = {"state": {"type": "CANCELLING"}}
            await asyncio.to_thread(api.ask, "POST", f"/flow_runs/{run.id}/set_state", body)
        await asyncio.sleep(0.005)
        raise ValueError("no")

    with pytest.raises(RunCancelled):
        async with Scheduler([fail]).open() as run:
            await run.execute(calls(*["fail"] * 1500))
    assert next(ran) < 1400
    assert api.flow_run(run.id)["state_type"] == "CANCELLED"


async def test_a_maintenance_page_does_not_end_the_watch(api, wire):
    async def hang():
        wire.meddle = lambda path, forward: (200, [("Content-Type", "text/html")], b"<p>Soon")
        before = wire.count("/flow_runs/count")
        await asyncio.to_thread(eventually, lambda: wire.count("/flow_runs/count") > before + 1)
        wire.meddle = lambda path, forward: forward()
        body = {"state": {"type": "CANCELLING"}}
        await asyncio.to_thread(api.ask, "POST", f"/flow_runs/{run.id}/set_state", body)
        await asyncio.Event().wait()

    with pytest.raises(RunCancelled):
        async with Scheduler([hang], leases=False).open() as run:
            await run.execute(calls("hang"))


@pytest.mark.parametrize("refusal", [(429, [("Retry-After", "1")], b""), 408], ids=["429", "408"])
@pytest.mark.parametrize("busy_at", ["/health", "/flow_runs/", "increment-with-lease"])
def test_a_busy_server_is_waited_for_as_it_says(api, wire, refusal, busy_at):
    refused_at = []

    def meddle(path, forward):
        now = time.monotonic()
        if now < refused_at[0] + 0.95 if refused_at else path.endswith(busy_at):
            refused_at.append(now)
            return refusal
        return forward()

    wire.meddle = meddle
    scheduler = Scheduler([write])
    with scheduler.open() as run:
        assert values(scheduler.execute(calls("write"))) == ["written"]
    assert api.flow_run(run.id)["state_type"] == "COMPLETED"
    assert 1 <= len(refused_at) <= (15 if refusal == 408 else 2)


async def test_one_request_that_hangs_is_no_missing_server_while_others_are_answered(
    wire, monkeypatch
):
    monkeypatch.setattr(server, "TIMEOUT", httpx.Timeout(4))
    is_over = threading.Event()

    def meddle(path, forward):
        if path.endswith("/flow_runs/") and wire.count(path) == 2:
            is_over.wait(PATIENCE)
            return None
        return forward()

    async def converse():
        async with scheduler.open() as run:
            return values(await run.execute(calls("write")))

    wire.meddle, scheduler = meddle, Scheduler([write])
    try:
        async with scheduler.open():  # its watch is answered meanwhile
            assert await asyncio.gather(converse(), converse()) == [["written"]] * 2
    finally:
        is_over.set()


def test_a_slow_health_check_is_no_missing_server(wire):
    wire.meddle = lambda path, forward: time.sleep(5 * path.endswith("/health")) or forward()
    assert values(Scheduler([write]).execute(calls("write"))) == ["written"]


@pytest.mark.parametrize("name", ["read", "write"])
@pytest.mark.parametrize("instead", [None, 504])
def test_a_lease_whose_answer_is_lost_does_not_shut_the_scope(api, wire, scope, name, instead):
    def meddle(path, forward):
        answer = forward()
        is_first = path.endswith("increment-with-lease") and wire.count(path) == 1
        return instead if is_first else answer

    wire.meddle = meddle
    assert statuses(Scheduler([read, write], wait_timeout=20).execute(calls(name))) == ["ok"]
    assert api.held(scope) == (0, 0)


def test_a_batch_holds_only_the_slots_that_it_uses(api, scope):
    together = threading.Barrier(10, timeout=PATIENCE)

    @tool(read_only=True)
    def look():
        return together.wait() or eventually(lambda: api.held(scope) == (1, 0), timeout=20)

    assert all(values(Scheduler([look]).execute(calls(*["look"] * 10))))


async def test_leases_go_first_then_starts_then_records_and_none_starves(monkeypatch):
    turns, order = RequestQueue(), []
    for priority in list(_SECONDS_WITHOUT_A_TURN):
        monkeypatch.setitem(_SECONDS_WITHOUT_A_TURN, priority, PATIENCE)

    async def ask(priority):
        async with turns.take(priority):
            order.append(priority)
            await asyncio.sleep(0)

    await asyncio.gather(*map(ask, [Priority.RECORD, Priority.RECORD, *reversed(Priority)]))
    assert order[1:] == sorted(order[1:])
    order.clear()
    monkeypatch.setitem(_SECONDS_WITHOUT_A_TURN, Priority.RECORD, -1)
    await asyncio.gather(*map(ask, [Priority.LEASE, Priority.RECORD, *[Priority.LEASE] * 50]))
    assert order.index(Priority.RECORD) < 20

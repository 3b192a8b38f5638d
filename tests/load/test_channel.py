"""Many runs on one server, and a server that is busy, slow, or loses its answers."""

import asyncio
import itertools
import json
import threading
import time

import httpx
import pytest

from tests.support.batches import PATIENCE, calls, statuses, values
from tests.support.prefect_api import Limits
from tests.support.waiting import eventually
from toolsched import RunCancelled, Scheduler, tool
from toolsched.backends.prefect import server
from toolsched.backends.prefect.request_queue import _SECONDS_WITHOUT_A_TURN, Priority, RequestQueue
from toolsched.backends.prefect.server import connect
from toolsched.core import lease_policy, leases
from toolsched.settings import load_settings

PAGE = 200, [("Content-Type", "text/html")], b"<p>Soon"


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
    assert all(api.is_given_back(f"{scope}-{number}") for number in range(50))
    assert len(api.task_runs(ids[-1], 3)) == 3  # each turn uses the same names


async def test_thirty_batches_share_one_lease(wire):
    async with Scheduler([write]).open() as run:
        await asyncio.gather(*(run.execute(calls("write")) for _ in range(30)))
        assert wire.count("increment-with-lease") == 1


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


@pytest.mark.parametrize("nonsense", [PAGE, (200, [], b'{"a": 1}')], ids=["page", "json"])
async def test_nonsense_does_not_end_the_watch(api, wire, nonsense):
    async def hang():
        wire.meddle = lambda path, forward: nonsense if "/count" in path else forward()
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
    assert 1 <= len(refused_at) <= (30 if refusal == 408 else 5)  # one for each priority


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
    assert api.is_given_back(scope)


@pytest.mark.parametrize("instead", [None, 504, PAGE])
def test_a_lease_is_given_back_once_though_the_answer_is_lost(api, wire, scope, instead):
    wire.meddle = lambda path, forward: (forward(), instead)[path.endswith("decrement-with-lease")]
    values(Scheduler([write]).execute(calls("write")))
    connect(load_settings()).keeper(scope).release().result()
    assert (wire.count("decrement-with-lease"), api.held(scope)) == (1, (0, 0))


def test_a_conversation_makes_four_requests_for_a_new_scope_and_then_two(
    api, wire, scope, monkeypatch
):
    for name in ("LINGER", "TENURE", "_LOOK_WHEN_IDLE"):
        monkeypatch.setattr(lease_policy, name, PATIENCE)
    for most in (4, 2):
        wire.paths.clear()
        with Scheduler([read, write]) as scheduler:
            for _ in range(3):
                values(scheduler.execute(calls("read", "read", "write")))
            assert sum("concurrency_limits" in path for path in wire.paths) == most
        assert api.held(scope) == (0, 0)


@pytest.mark.parametrize("throttled", [("/logs/", "/events"), (".waiting", "limits/filter")])
def test_no_throttled_request_delays_a_renewal(wire, monkeypatch, throttled):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.1)

    def long():
        wire.meddle = lambda path, forward: (
            (429, [("Retry-After", "3")], b"") if path.endswith(throttled) else forward()
        )
        wire.paths.clear()
        eventually(lambda: wire.count(throttled))
        wire.paths.clear()
        eventually(lambda: wire.count("/renew") >= 3)
        wire.meddle = lambda path, forward: forward()
        return wire.count(throttled)

    assert values(Scheduler([long]).execute(calls("long")))[0] <= 1


async def test_a_pause_holds_back_only_requests_of_its_priority_and_below():
    turns = RequestQueue()

    async def ask(priority):
        async with turns.take(priority):
            return priority

    turns.pause(Priority.START, PATIENCE)
    asked = [asyncio.create_task(ask(each)) for each in reversed(Priority)]
    assert [await each for each in asked[2:]] == [Priority.LEASE, Priority.HOLDER]
    assert all(each.cancel() for each in asked[:2])


def test_a_stale_csrf_token_is_replaced(wire):
    def meddle(path, forward):
        if "/csrf-token" in path:
            token = {"token": "t", "client": "c", "expiration": "2999-01-01T00:00:00Z"}
            return 200, [("Content-Type", "application/json")], json.dumps(token).encode()
        if path.endswith("increment-with-lease") and wire.count(path) == 1:
            return 403, [], b'{"detail": "Invalid CSRF token or client identifier."}'
        return forward()

    wire.meddle = meddle
    assert values(Scheduler([write]).execute(calls("write"))) == ["written"]
    assert sum("/csrf-token" in path for path in wire.paths) >= 2


@pytest.mark.parametrize(
    ("headers", "said"),
    [([("Prefect-Maintenance", "true")], "under maintenance"), ([], "said 503")],
)
def test_a_server_that_says_to_come_back_later_is_not_waited_for_without_end(wire, headers, said):
    scheduler = Scheduler([write], wait_timeout=3 if headers else 0.3)
    with scheduler.open():
        wire.meddle = lambda path, forward: (503, [*headers, ("Retry-After", "2")], b"")
        (result,) = scheduler.execute(calls("write"))
        wire.meddle = lambda path, forward: forward()
    assert result.skipped and said in result.output


async def test_waiting_scopes_share_their_polls_and_outlast_nonsense(api, wire, scope, monkeypatch):
    monkeypatch.setattr(lease_policy, "_SHORT_WAIT", 0.3)
    scopes = [f"{scope}-{number}" for number in range(4)]
    holders = [Limits(api, each).lease("exclusive") for each in scopes]
    scheduler = Scheduler([write], wait_timeout=20)
    batches = asyncio.gather(*(scheduler.aexecute(calls("write"), scope=each) for each in scopes))
    await asyncio.to_thread(eventually, lambda: wire.count("limits/filter"))

    nonsense = [PAGE, (200, [], b"{}"), (200, [], b"[1")]
    wire.meddle = lambda path, forward: (
        nonsense.pop() if nonsense and "concurrency_limits" in path else forward()
    )
    await asyncio.to_thread(eventually, lambda: not nonsense)
    for give_back in holders:
        give_back()
    assert [values(each) for each in await batches] == [["written"]] * 4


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
    assert order[2:] == sorted(order[2:])  # the first start does not wait for the first record
    order.clear()
    monkeypatch.setitem(_SECONDS_WITHOUT_A_TURN, Priority.RECORD, -1)
    await asyncio.gather(*map(ask, [Priority.LEASE, Priority.RECORD, *[Priority.LEASE] * 50]))
    assert order.index(Priority.RECORD) < 20

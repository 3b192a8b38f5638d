"""One turn that is sent twice: at once, after a death, and to machines that share no store."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.approvals import Till, message, streamed
from tests.support.batches import PATIENCE, calls, happens, statuses, values
from tests.support.stores import files_in
from toolsched import ConfigError, IdempotencyKey, Scheduler, SpillPolicy, TurnError, tool
from toolsched.core.errors import StoreError
from toolsched.spill.store import Store
from toolsched.turns import owner, turn

TURN = message(("refund", {}), ("email", {}))


class Shop:
    """Its refund lasts until it is let go."""

    def __init__(self, store):
        self.store, self.ran = store, []
        self.has_begun, self.may_end = threading.Event(), threading.Event()

    def refund(self) -> str:
        self.has_begun.set()
        assert self.may_end.wait(PATIENCE)
        self.ran.append("refund")
        return "Refunded."

    def email(self) -> None:
        self.ran.append("email")

    def send(self, **options):
        scheduler = Scheduler([self.refund, self.email], spill=self.store, **options)
        return asyncio.create_task(scheduler.arespond(TURN, batch_id="turn"))

    async def begin(self):
        first = self.send()
        await happens(self.has_begun)
        return first


@pytest.fixture
def shop(local):
    shop = Shop(local)
    yield shop
    shop.may_end.set()


async def test_a_second_delivery_joins_the_first(shop, backend, has_looked):
    first, second = await shop.begin(), shop.send()
    await happens(has_looked)
    shop.may_end.set()
    assert statuses((await second).results) == ["ok", "ok"]
    assert (await first).messages == (await second).messages
    assert shop.ran == ["refund", "email"]


async def test_a_second_delivery_gives_the_firsts_errors_too(shop, has_looked):
    @tool(read_only=True)
    def receipt():
        return shop.ran[0]  # fails until the refund has run

    def send():
        scheduler = Scheduler([receipt, shop.refund], spill=shop.store)
        return asyncio.create_task(scheduler.aexecute(calls("receipt", "refund"), batch_id="turn"))

    first = send()
    await happens(shop.has_begun)
    second = send()
    await happens(has_looked)
    shop.may_end.set()
    assert statuses(await first) == statuses(await second) == ["error", "ok"]


def test_a_messages_failed_call_does_not_run_again_behind_a_later_write(local, inprocess):
    tried = []

    @tool(repeatable=True)
    def put(value: int):
        tried.append(value)
        assert value == 2 or tried.count(value) > 1

    whole = message(*(("put", {"value": value}) for value in (1, 2, 3)))
    for _ in range(2):
        reply = Scheduler([put], spill=local).respond(whole, batch_id="turn")
    assert (statuses(reply.results), tried) == (["error", "ok", "ok"], [1, 2, 3, 3])


def test_a_messages_skipped_call_does_not_run_behind_a_later_write(local, inprocess, scope):
    till, whole = Till(local, scope), message(*(("refund", {"amount": n}) for n in (1, 2, 3)))
    first, again = (
        till.scheduler(needs_approval=False, before_call=rule).respond(whole, batch_id="turn")
        for rule in (lambda call: call.arguments["amount"] == 2, None)
    )
    assert again.results[:2] == first.results[:2]
    assert till.ran == [2, 3]


async def test_an_outage_of_the_store_ends_no_wait_and_is_no_death(shop, has_looked, monkeypatch):
    first, second = await shop.begin(), shop.send()
    await happens(has_looked)
    looks, is_back, names = count(), threading.Event(), Store.names

    def away_once(store, folder):
        if not (look := next(looks)):
            monkeypatch.setattr(turn, "is_gone", lambda *_: True)  # as no heartbeat got through
            raise StoreError("away")
        if look > 1:
            is_back.set()
        return names(store, folder)

    monkeypatch.setattr(Store, "names", away_once)
    await happens(is_back)
    shop.may_end.set()
    assert statuses((await first).results) == statuses((await second).results) == ["ok", "ok"]


async def test_a_second_delivery_that_cannot_wait_says_who_has_the_turn(shop):
    first = await shop.begin()
    with pytest.raises(TurnError, match=r"'turn' is still running in process \d+"):
        await shop.send(wait_timeout=0)
    shop.may_end.set()
    assert statuses((await first).results) == ["ok", "ok"]


async def test_a_write_whose_request_was_dropped_is_not_called_interrupted(shop, has_looked):
    first = await shop.begin()
    first.cancel()
    await asyncio.wait([first])
    second = shop.send()
    await happens(has_looked)
    shop.may_end.set()
    assert values((await second).results) == ["Refunded.", None]
    assert shop.ran == ["refund", "email"]


async def test_another_machine_is_waited_for_while_its_heart_beats(shop, monkeypatch):
    monkeypatch.setattr(owner, "BEAT_SECONDS", 0.01)
    first, mine = await shop.begin(), owner.this_process()
    store, there = Store(shop.store), {"machine": "there"}
    entry = store.names("resume/v2")[0]
    monkeypatch.setattr(owner, "SILENCE_SECONDS", 0)
    assert not owner.is_gone(store, mine.model_copy(update=there), entry)
    while store.names(owner.HEARTBEATS) == owner._process.get().seen[store.locator(entry)][0]:
        await asyncio.sleep(0.01)
    assert not owner.is_gone(store, mine.model_copy(update=there), entry)

    silent = mine.model_copy(update=there | {"token": "0" * 32})
    assert [owner.is_gone(store, silent, entry) for _ in range(2)] == [False, True]
    shop.may_end.set()
    await first


async def test_an_owner_that_was_taken_for_dead_starts_nothing_more(shop, monkeypatch):
    first = await shop.begin()
    monkeypatch.setattr(turn, "is_gone", lambda *_: True)
    assert statuses((await shop.send()).results) == ["interrupted", "skipped"]
    shop.may_end.set()
    with pytest.raises(TurnError, match="has taken over"):
        await first
    assert shop.ran == ["refund"]


async def test_a_stream_that_loses_the_race_gives_the_winners_reads(local):
    reads, has_read = iter(["early", "stored"]), threading.Event()
    read = tool(lambda n: has_read.set() or next(reads), name="read", read_only=True)
    scheduler, whole = Scheduler([read], spill=local), message(("read", {"n": 1}))

    async def events():
        *begun, delta, stop = streamed(whole)
        for event in begun:
            yield event
        await happens(has_read)
        await scheduler.arespond(whole, batch_id="turn")
        yield delta
        yield stop

    async with scheduler.open() as run:
        assert values((await run.respond_stream(events(), batch_id="turn")).results) == ["stored"]


@pytest.mark.parametrize("leases", [True, False])
def test_machines_with_a_store_each_run_a_turn_once(api, tmp_path, scope, leases):
    tills = [Till(tmp_path / name, scope) for name in "ab"]

    def send(till, batch_id="turn"):
        try:
            scheduler = till.scheduler(leases=leases)
            return statuses(scheduler.execute(calls("note", "note"), batch_id=batch_id))
        except ConfigError as error:
            assert "spill.url" in str(error) and "another store" in str(error)
            return []

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(send, tills)) == [[], ["ok", "ok"]]
    assert sorted(len(till.ran) for till in tills) == [0, 2]
    assert [send(till, till.batch_id) for till in tills] == [["ok", "ok"]] * 2


def test_a_machine_with_another_store_can_approve_but_not_resume(api, tmp_path, scope):
    asker, other = (Till(tmp_path / name, scope) for name in "ab")
    other.batch_id, batch = asker.batch_id, calls("note", "refund")
    asker.resume(batch)
    other.scheduler().approve(other.open()[0].id, by="staff")
    with pytest.raises(ConfigError, match=r"spill\.url"):
        other.resume(batch)
    assert statuses(asker.resume(batch)) == ["ok", "ok"]
    assert (asker.ran, other.ran, other.open()) == (["note", 5], [], [])


@pytest.mark.parametrize("value", ["é" * 100_000, {"rows": list(range(50_000))}, b"\xff" * 99_000])
def test_a_large_result_is_stored_once_however_often_it_is_sent(tmp_path, value):
    policy = SpillPolicy(url=tmp_path / "store", max_batch_bytes=20_000)
    dump = tool(lambda: value, name="dump")
    first, *again = (
        Scheduler([dump], spill=policy).execute(calls("dump"), batch_id="turn") for _ in range(4)
    )
    assert again == [first] * 3
    assert [file for file in files_in(tmp_path) if file.stat().st_size > 5000] == [
        tmp_path / first[0].spill.locator.removeprefix("file://")
    ]


def test_a_turn_that_is_asked_for_again_and_again_is_no_slower_to_read(local, scope, monkeypatch):
    till, reads, get = Till(local, scope), [], Store.get
    monkeypatch.setattr(Store, "get", lambda self, name: reads.append(self.root) or get(self, name))
    counts = []
    for _ in range(6):
        reads.clear()
        assert statuses(till.resume(calls("note", "refund"))) == ["ok", "pending"]
        counts.append(reads.count(local.url))
    assert counts[-1] == counts[1] > 0


def test_a_key_is_the_same_for_every_attempt_of_a_call_and_for_no_other(local):
    keys = []

    @tool(repeatable=True, retries=1)
    def pay(key: IdempotencyKey, amount: int = 1):
        keys.append(key)
        raise OSError

    def send(batch=("pay",), **options):
        keys.clear()
        Scheduler([pay], spill=local, code_mode=True).execute(calls(*batch), **options)
        assert keys[::2] == keys[1::2]
        return keys[::2]

    assert list(pay.parameters["properties"]) == ["amount"]
    first = send(("pay", "pay"), batch_id="a")
    assert send(("pay", "pay"), batch_id="a") == first
    program = ("run_code", {"code": "await asyncio.gather(pay(), pay())"})
    others = send(batch_id="b") + send(batch_id="a", scope="b") + send() + send()
    others += send([program], batch_id="c")[:1]
    assert len({uuid.UUID(key) for key in first + others}) == 7
    assert send([("pay", {"key": "mine"})]) == []

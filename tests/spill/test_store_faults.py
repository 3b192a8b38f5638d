"""A store that blocks, is full, refuses or is silent costs no call and no text."""

import asyncio
import logging
import threading
import uuid
from contextlib import contextmanager

import fsspec
import pytest

from tests.support.batches import PATIENCE, calls, happens, values
from tests.support.s3 import moto_server, unreliable
from tests.support.stores import Valve, dead_s3, policy_for
from tests.support.waiting import eventually
from toolsched import Scheduler, SpillPolicy, tool
from toolsched.spill.store import Store, StoreTimeout

CAP = 1000


@tool(read_only=True)
def big(text: str):
    return text * 5000


def warnings(caplog):
    return [
        r.message for r in caplog.records if (r.name, r.levelno) == ("toolsched", logging.WARNING)
    ]


async def test_a_dependent_starts_while_the_store_blocks():
    valve, started = Valve(max_inline_bytes=CAP), threading.Event()

    @tool
    def length(texts: list[str]):
        started.set()
        return len(texts[0])

    batch = calls(("big", {"text": "x"}), ("length", {"texts": [{"$from": "0"}]}))
    running = asyncio.create_task(Scheduler([big, length], spill=valve.policy).aexecute(batch))
    await happens(started)
    assert not running.done()
    valve.is_open.set()

    first, second = await running
    assert (first.spill.size, second.value) == (5000, 5000)


async def test_pending_records_stay_bounded_and_the_run_ends_only_once_drained():
    valve, begun = Valve(max_inline_bytes=CAP), []

    @tool  # exclusive, so that the count is exact; exempt, so that no result waits for the store
    def read(text: str):
        begun.append(text)
        return text * 5000

    scheduler = Scheduler([read], spill=valve.policy, max_concurrency=2, scope=None)

    async def converse(texts):
        async with scheduler.open() as run:
            await run.execute(calls(*[("read", {"text": text}) for text in texts]))
        return run.id

    longer, shorter = (asyncio.create_task(converse(texts)) for texts in ("abcdefgh", "Z"))
    await asyncio.to_thread(valve.await_writes, 4)
    done, _ = await asyncio.wait([longer, shorter], timeout=0.5)  # room for a wrong step to show
    assert (done, sorted(begun)) == (set(), ["Z", "a", "b", "c"])
    valve.is_open.set()

    logged = [call for id_ in (await longer, await shorter) for call in scheduler.replay(id_).calls]
    assert all(call.spill for call in logged)
    assert [call.full_content() for call in logged] == [text * 5000 for text in "abcdefghZ"]


@contextmanager
def broken(kind, tmp_path):
    if kind == "full":
        valve = Valve(max_inline_bytes=CAP)
        valve.is_full = True
        valve.is_open.set()
        yield valve.policy
    elif kind in ("refusing", "silent"):
        with dead_s3(silent=kind == "silent") as s3:
            yield policy_for(s3, max_inline_bytes=CAP, timeout=2 if kind == "silent" else 30)
    else:
        (tmp_path / "file").touch()
        url = tmp_path / "file" / "spills" if kind == "unwritable" else "nonsuch://spills"
        yield SpillPolicy(url=url, max_inline_bytes=CAP)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("full", "No space left"),
        ("refusing", "Could not connect"),
        ("silent", "did not answer in 2 s"),
        ("unwritable", "Not a directory"),
        ("unknown", "Protocol not known"),
    ],
)
def test_when_the_store_fails_text_stays_inline_with_one_warning(
    kind, cause, tmp_path, api, caplog
):
    with broken(kind, tmp_path) as policy:
        scheduler = Scheduler([big], spill=policy, max_concurrency=2)
        with scheduler.open(scope=None) as run:
            results = scheduler.execute(calls(*[("big", {"text": text}) for text in "abcdd"]))

    wholes = [text * 5000 for text in "abcdd"]
    assert values(results) == [result.output for result in results] == wholes
    assert [call.content for call in scheduler.replay(run.id).calls] == wholes
    (warning,) = warnings(caplog)
    assert cause in warning
    assert [line["message"] for line in api.logs(run.id) if not line["task_run_id"]] == [warning]
    assert sum(len(each["data"]) for each in api.artifacts(run.id)) < 5000


async def test_a_store_that_recovers_is_used_again_and_keeps_no_partial_file():
    valve = Valve(max_inline_bytes=CAP)
    valve.is_full = True
    valve.is_open.set()
    async with Scheduler([big], spill=valve.policy).open() as run:
        (before,) = await run.execute(calls(("big", {"text": "x"})))
        eventually(lambda: all("/pins/" in f for f in fsspec.filesystem("valve").find(valve.name)))
        valve.is_full = False
        (after,) = await run.execute(calls(("big", {"text": "x"})))

    assert (before.spill, after.spill.size) == (None, 5000)


def test_a_file_is_created_once_even_where_the_exclusive_mode_overwrites():
    valve = Valve()
    valve.is_open.set()
    store = Store(valve.policy)
    assert [store.create("once", data) for data in (b"1", b"2")] == [b"1", b"1"]
    assert store.read("once", 0, 1) == b"1"


def test_another_process_s_file_is_found_on_a_store_that_caches_listings():
    root = uuid.uuid4().hex
    mine, theirs = (Store(SpillPolicy(url=f"{kind}://{root}")) for kind in ("listing", "memory"))
    theirs.write("v1/a", b"a")
    assert mine.names("v1") == ["v1/a"]
    theirs.write("v1/b", b"b")
    assert mine.read_whole("v1/b") == b"b"
    assert mine.names("v1") == ["v1/a", "v1/b"]


@pytest.fixture(scope="module")
def s3():
    with moto_server() as server:
        yield server


@pytest.mark.parametrize("size", [2_000_000, 9_000_000], ids=["one request", "in parts"])
def test_a_slow_link_is_not_a_dead_one(s3, size):
    data = b"x" * size
    with unreliable(s3.fresh(), bytes_per_second=size / 3) as slow:
        store = Store(policy_for(slow, timeout=2))
        store.write("large", data)
        assert store.read_whole("large") == data


@pytest.mark.parametrize(("stalled", "size"), [("PUT HEAD GET", 5_000_000), ("PUT", 10_000)])
def test_an_upload_that_stalls_is_given_up(s3, stalled, size):
    given_up = threading.Event()

    def meddle(method, path, forward):
        if method in stalled:
            given_up.wait(PATIENCE)
        return forward()

    with unreliable(s3.fresh(), meddle) as stalling, pytest.raises(StoreTimeout):
        try:
            Store(policy_for(stalling, timeout=0.5)).write("large", b"x" * size)
        finally:
            given_up.set()

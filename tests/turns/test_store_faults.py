"""Whose a record is, and what it says of a write when the store fails under it."""

import asyncio
import errno
import os
import stat
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support.batches import PATIENCE, calls, statuses
from tests.support.s3 import BUCKET, unreliable
from tests.support.stores import files_in, policy_for
from tests.support.waiting import eventually
from toolsched import Scheduler
from toolsched.core.errors import StoreError
from toolsched.runlog.prune import prune
from toolsched.spill.pulse import Pulse
from toolsched.spill.store import Store
from toolsched.turns import turn

START = "/1.json"


@pytest.fixture
def ran():
    return []


@pytest.fixture
def send(ran):
    def send(policy, scope="shop", batch_id="job", then=lambda: None):
        def write():
            ran.append("write")
            then()

        scheduler = Scheduler([write], spill=policy)
        return statuses(scheduler.execute(calls("write"), scope=scope, batch_id=batch_id))

    return send


def patient(s3):
    return policy_for(s3, timeout=PATIENCE)


def test_no_two_scopes_share_a_record_even_where_case_is_ignored(local, tmp_path, send, ran):
    names = [("a", "b"), ("A", "b"), ("a", "B"), (None, "b"), ("null", "b")]
    names += [("a:b", "c"), ("a", "b:c"), ("..", "b")]
    for each in names:
        send(local, *each)
    assert len(ran) == len({str(f.parent).casefold() for f in files_in(tmp_path)}) == len(names)
    prune(tmp_path, local, timedelta(0))
    assert not files_in(tmp_path)


def test_pruning_leaves_a_turn_that_is_running(local, tmp_path, send, ran):
    assert send(local, then=lambda: prune(tmp_path, local, timedelta(0))) == ["ok"]
    assert (send(local), ran) == (["ok"], ["write"])


@pytest.mark.parametrize(("fits", "first"), [(0, "skipped"), (1, "skipped"), (2, "ok")])
def test_a_write_runs_once_wherever_the_disk_fills(local, send, ran, monkeypatch, fits, first):
    files, fsync = count(), os.fsync

    def fills(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(files) >= fits:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fills)
        assert send(local) == [first]
    assert (send(local), ran) == (["ok"], ["write"])


def at_first(times, fault, file):
    """Meddles with the first uploads of one file."""
    seen = count()

    def meddle(method, path, forward):
        is_hit = method == "PUT" and path.endswith(file) and next(seen) < times
        return fault(forward) if is_hit else forward()

    return meddle


FAULTS = {
    "the reply is lost": (1, lambda forward: forward() and None),
    "the request is lost": (1, lambda forward: None),
    "409 twice": (2, lambda forward: 409),
    "500 twice": (2, lambda forward: 500),
    "stored, yet always 504": (99, lambda forward: forward() and 504),
}


@pytest.mark.parametrize(
    ("fault", "file"),
    [(fault, START) for fault in FAULTS]
    + [("the reply is lost", "batch.json"), ("500 twice", "/2.json")],
)
def test_a_passing_fault_of_s3_lets_a_write_run_once(s3, send, ran, fault, file):
    with unreliable(s3.fresh(), at_first(*FAULTS[fault], file)) as faulty:
        assert send(patient(faulty)) == send(patient(faulty)) == ["ok"]
    assert ran == ["write"]


def test_an_s3_server_that_overwrites_runs_no_write_of_a_turn(s3, send, ran, caplog):
    def overwrite(method, path, forward):
        if method == "PUT":
            s3.client.delete_object(Bucket=BUCKET, Key=path.removeprefix(f"/{BUCKET}/"))
        return forward()

    with unreliable(s3.fresh(), overwrite) as careless:
        assert (send(patient(careless)), ran) == (["skipped"], [])
    assert "ignores If-None-Match" in caplog.text


def test_a_turn_whose_opening_was_lost_in_an_outage_is_released_after_it(
    local, send, ran, monkeypatch
):
    failures, create, sleep = count(), Store.create, asyncio.sleep

    def outage(store, name, data):
        if store.root != local.url or (failure := next(failures)) > 8:
            return create(store, name, data)
        if not failure:
            create(store, name, data)
        raise StoreError("no reply")

    monkeypatch.setattr(Store, "create", outage)
    monkeypatch.setattr(turn, "asyncio", SimpleNamespace(sleep=lambda _: sleep(0)))
    monkeypatch.setenv("TOOLSCHED_BACKEND", "inprocess")
    assert send(local) == ["skipped"]
    eventually(lambda: Store(local).names("resume/v2")[0].endswith(START))
    assert (send(local), ran) == (["ok"], ["write"])


def test_a_write_whose_start_s3_refuses_runs_on_resume(s3, send, ran):
    with unreliable(s3.fresh(), at_first(1, lambda forward: 403, START)) as faulty:
        assert send(patient(faulty)) + send(patient(faulty)) == ["skipped", "ok"]
    assert ran == ["write"]


@pytest.fixture
def time_out(monkeypatch):
    """Ends the store's wait at once. A short timeout would also end the waits that load slows."""
    expiries = [Future()]

    def wait_for(pulse, operation, ping):
        if operation in wait([operation, expiries[-1]], PATIENCE, FIRST_COMPLETED).done:
            return True
        expiries.append(Future())
        return False

    monkeypatch.setattr(Pulse, "wait_for", wait_for)
    return lambda: expiries[0].set_result(None)


def test_a_start_whose_reply_never_comes_is_found_and_its_write_runs(s3, send, time_out):
    ended = threading.Event()

    def hang(forward):
        forward()
        time_out()
        ended.wait(PATIENCE)
        return 400

    with unreliable(s3.fresh(), at_first(1, hang, START)) as faulty:
        assert send(patient(faulty), then=ended.set) == ["ok"]


def test_a_start_that_lands_after_its_write_was_skipped_is_taken_back(s3, send, ran, time_out):
    uploads, is_retried, has_landed = count(), threading.Event(), threading.Event()

    def late(forward):
        if next(uploads):
            is_retried.set()
            has_landed.wait(PATIENCE)
            return forward()
        time_out()
        is_retried.wait(PATIENCE)
        reply = forward()
        has_landed.set()
        return reply

    with unreliable(s3.fresh(), at_first(2, late, START)) as faulty:
        assert send(patient(faulty)) + send(patient(faulty)) == ["skipped", "ok"]
    assert ran == ["write"]

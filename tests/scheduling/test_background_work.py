"""Work that the process does for itself, on a thread or on the background loop."""

import threading
import weakref
from contextvars import Context
from unittest.mock import Mock

import pytest

from tests.support.waiting import eventually
from toolsched.threads import run_in_background, single_flight, start_on_worker, stop_idle_threads


def test_a_failure_is_logged_unless_it_is_read_or_expected(caplog):
    async def fail(why):
        raise ValueError(why)

    assert run_in_background(fail("read"), Context()).exception()
    run_in_background(fail("expected"), Context(), expected=(ValueError,))
    run_in_background(fail("dropped"), Context())
    eventually(lambda: "ValueError: dropped" in caplog.text)
    assert "ValueError: read" not in caplog.text
    assert "ValueError: expected" not in caplog.text


def test_shared_work_that_got_no_thread_can_be_asked_for_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("no thread")))
        with pytest.raises(RuntimeError, match="no thread"):
            single_flight("key", int).result(5)
    assert single_flight("key", int).result(5) == 0


def test_work_never_waits_for_a_busy_worker_and_idle_ones_end_at_a_stop():
    def meet(barrier):
        barrier.wait(30)
        return threading.current_thread()

    threads = set()
    for size in (1, 40, 3, 20):
        barrier = threading.Barrier(size)
        threads |= {
            each.result(30) for each in [start_on_worker(meet, barrier) for _ in range(size)]
        }
    stop_idle_threads()
    assert not any(each.is_alive() for each in threads)


def test_a_worker_is_used_again_and_keeps_nothing_of_its_work(monkeypatch):
    monkeypatch.setattr("toolsched.threads.workers._IDLE_SECONDS", 600)
    data = {"large"}
    kept = weakref.ref(data)
    assert start_on_worker(len, data).result(30) == 1
    del data
    eventually(lambda: kept() is None)
    assert len({start_on_worker(threading.current_thread).result(30) for _ in range(100)}) < 50
    stop_idle_threads()

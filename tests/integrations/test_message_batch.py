"""A turn is one batch, however its calls are handed over."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from tests.support.batches import PATIENCE
from tests.support.waiting import eventually
from toolsched import Call, Scheduler, SpillPolicy
from toolsched.core.calls import Request
from toolsched.integrations.message_batch import MessageBatch

pytestmark = pytest.mark.usefixtures("inprocess")


def turn_of(scheduler, expected, patience=PATIENCE):
    turn = MessageBatch(scheduler, None, patience=patience)
    for position in range(expected):
        turn.line.expect(position)
    return turn


def call(name, n=None):
    return Request(Call(id=str(n), name=name, arguments={} if n is None else {"n": n}))


async def test_calls_run_in_message_order_each_in_its_callers_context():
    caller, log = ContextVar("caller"), []

    def note(n: int):
        log.append((n, caller.get()))

    async def hand_over(n):
        caller.set(n)
        await turn.arun(n, call("note", n))

    turn = turn_of(Scheduler([note]), 5)
    await asyncio.gather(*map(hand_over, [3, 4, 0, 2, 1]))
    assert log == [(n, n) for n in range(5)]


def test_calls_from_threads_share_one_loop():
    async def where(n: int):
        return id(asyncio.get_running_loop())

    turn = turn_of(Scheduler([where]), 4)
    with ThreadPoolExecutor(4) as pool:
        later = [pool.submit(turn.run, n, call("where", n)) for n in (3, 2, 1)]
        eventually(lambda: turn.callers == 3)
        first = turn.run(0, call("where", 0))
    assert {each.result().value for each in later} == {first.value}


async def test_a_call_that_never_comes_is_given_up_on():
    def same(n: int):
        return n

    turn = turn_of(Scheduler([same]), 3, patience=0.01)
    assert (await turn.arun(2, call("same", 2))).value == 2
    assert (await turn.arun(0, call("same", 0))).value == 0


async def test_cancelling_one_call_cancels_that_call_alone():
    started, log = asyncio.Event(), []

    async def work(n: int):
        try:
            started.set()
            await asyncio.sleep(PATIENCE if n == 0 else 0)
        finally:
            log.append(n)

    turn = turn_of(Scheduler([work], read_only_tools=["work"], max_concurrency=1), 3)
    running, waiting, last = (asyncio.create_task(turn.arun(n, call("work", n))) for n in range(3))
    await started.wait()
    for task in waiting, running:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert (await last).status == "ok" and log == [0, 2]


async def test_calls_that_come_one_after_another_share_a_run_and_its_cap(monkeypatch, tmp_path):
    def dump(n: int):
        return str(n) * 9000

    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path))
    scheduler = Scheduler([dump], spill=SpillPolicy(max_batch_bytes=6000))
    turn = turn_of(scheduler, 3)
    results = [await turn.arun(n, call("dump", n)) for n in range(3)]
    assert 5000 < sum(len(each.output) for each in results) <= 6000
    logged = scheduler.replay()
    assert (logged.state, len(logged.calls)) == ("Completed", 3)


async def test_threads_do_not_grow_with_turns():
    together = asyncio.Barrier(50)

    async def meet():
        await asyncio.wait_for(together.wait(), PATIENCE)
        return threading.active_count()

    scheduler, before = Scheduler([meet], scope=None), threading.active_count()
    turns = [turn_of(scheduler, 1).arun(0, call("meet")) for _ in range(50)]
    assert max(result.value for result in await asyncio.gather(*turns)) <= before + 2


def test_a_turn_that_still_expects_a_call_keeps_no_run_from_closing():
    scheduler = Scheduler([])
    with scheduler.open() as run:
        assert turn_of(scheduler, 2, patience=3600).run(0, call("missing")).status == "error"
    assert scheduler.replay(run.id).state == "Completed"


def test_its_own_run_ends_when_the_process_does(monkeypatch, tmp_path):
    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path))
    code = """
from toolsched import Call, Scheduler
from toolsched.core.calls import Request
from toolsched.integrations.message_batch import MessageBatch

turn = MessageBatch(Scheduler([]), None, patience=3600)
turn.line.expect(1)
turn.run(0, Request(Call(id="a")))
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)
    assert Scheduler([]).replay().state == "Completed"

"""A message is one batch, however its calls are handed over."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from tests.support.batches import PATIENCE
from tests.support.waiting import eventually
from toolsched import Call, Scheduler, SpillPolicy, tool
from toolsched.core.calls import Request
from toolsched.integrations.call_order import MaxWait
from toolsched.integrations.message_batch import MessageBatch

pytestmark = pytest.mark.usefixtures("inprocess")


def batch_of(scheduler, expected, max_wait=PATIENCE):
    batch = MessageBatch(scheduler, MaxWait(max_wait, max_wait))
    for position in range(expected):
        batch.expect(position)
    return batch


def call(name, n=None):
    return Request(Call(id=str(n), name=name, arguments={} if n is None else {"n": n}))


async def test_calls_run_in_message_order_each_in_its_callers_context():
    caller, log = ContextVar("caller"), []

    def note(n: int):
        log.append((n, caller.get()))

    async def hand_over(n):
        caller.set(n)
        await batch.arun(n, call("note", n))

    batch = batch_of(Scheduler([note]), 5)
    await asyncio.gather(*map(hand_over, [3, 4, 0, 2, 1]))
    assert log == [(n, n) for n in range(5)]


def test_calls_from_threads_share_one_loop():
    async def where(n: int):
        return id(asyncio.get_running_loop())

    batch = batch_of(Scheduler([where]), 4)
    with ThreadPoolExecutor(4) as pool:
        later = [pool.submit(batch.run, n, call("where", n)) for n in (3, 2, 1)]
        eventually(lambda: batch._callers == 3)
        first = batch.run(0, call("where", 0))
    assert {each.result().value for each in later} == {first.value}


async def test_a_call_that_never_comes_is_given_up_on():
    def same(n: int):
        return n

    batch = batch_of(Scheduler([same]), 3, max_wait=0.01)
    assert (await batch.arun(2, call("same", 2))).value == 2
    assert (await batch.arun(0, call("same", 0))).value == 0


async def test_a_write_that_comes_too_late_runs_but_the_writes_that_follow_it_do_not():
    def save(n: int):
        return n

    tools = [tool(save, writes=lambda given: [str(given["n"])]), tool(save, name="wipe")]
    batch = batch_of(Scheduler([*tools, tool(save, name="look", read_only=True)]), 0, max_wait=0.01)
    message = [call("look", 0), call("save", 1), call("look", 2), call("save", 3), call("wipe", 4)]
    message.append(call("save", 5))
    for position, request in enumerate(message):
        batch.expect(position, request)
    results = [await batch.arun(at, message[at]) for at in (2, 3, 4, 1, 5)]
    assert [each.status for each in results] == ["ok", "ok", "skipped", "ok", "skipped"]
    assert "it follows '1' (save), which had not started in time" in results[-1].output


async def test_a_write_outwaits_a_slow_write_that_a_read_has_passed():
    log = []

    def note(n: int):
        log.append(n)

    scheduler = Scheduler([note, tool(note, name="look", read_only=True)])
    batch = MessageBatch(scheduler, MaxWait(0.01, PATIENCE))
    message = [call("note", 0), call("look", 1), call("note", 2)]
    for position, request in enumerate(message):
        batch.expect(position, request)
    last = asyncio.create_task(batch.arun(2, message[2]))
    await batch.arun(1, message[1])
    await asyncio.gather(batch.arun(0, message[0]), last)
    assert log == [1, 0, 2]


async def test_cancelling_one_call_cancels_that_call_alone():
    started, log = asyncio.Event(), []

    async def work(n: int):
        try:
            started.set()
            await asyncio.sleep(PATIENCE if n == 0 else 0)
        finally:
            log.append(n)

    batch = batch_of(Scheduler([work], read_only_tools=["work"], max_concurrency=1), 3)
    running, waiting, last = (asyncio.create_task(batch.arun(n, call("work", n))) for n in range(3))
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
    batch = batch_of(scheduler, 3)
    results = [await batch.arun(n, call("dump", n)) for n in range(3)]
    assert 5000 < sum(len(each.output) for each in results) <= 6000
    logged = scheduler.replay()
    assert (logged.state, len(logged.calls)) == ("Completed", 3)


async def test_threads_do_not_grow_with_turns():
    together = asyncio.Barrier(50)

    async def meet():
        await asyncio.wait_for(together.wait(), PATIENCE)
        return threading.active_count()

    scheduler, before = Scheduler([meet], scope=None), threading.active_count()
    batches = [batch_of(scheduler, 1).arun(0, call("meet")) for _ in range(50)]
    assert max(result.value for result in await asyncio.gather(*batches)) <= before + 2


def test_a_turn_that_still_expects_a_call_keeps_no_run_from_closing():
    scheduler = Scheduler([])
    with scheduler.open() as run:
        assert batch_of(scheduler, 2, max_wait=3600).run(0, call("missing")).status == "error"
    assert scheduler.replay(run.id).state == "Completed"


def test_its_own_run_ends_when_the_process_does(monkeypatch, tmp_path):
    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path))
    code = """
from toolsched import Call, Scheduler
from toolsched.core.calls import Request
from toolsched.integrations.call_order import MaxWait
from toolsched.integrations.message_batch import MessageBatch

batch = MessageBatch(Scheduler([]), MaxWait(3600))
batch.expect(1)
batch.run(0, Request(Call(id="a")))
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)
    assert Scheduler([]).replay().state == "Completed"

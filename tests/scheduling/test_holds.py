"""A hold lasts as long as the write, and no longer than the read."""

import asyncio
import threading

import anyio
import pytest

from tests.support.batches import PATIENCE, calls, happens, statuses
from toolsched import Scheduler, tool
from toolsched.runtime.scope import scope_named

IN_A_THREAD = {
    "to_thread": asyncio.to_thread,
    "executor": lambda work: asyncio.get_running_loop().run_in_executor(None, work),
    "gathered": lambda work: asyncio.gather(asyncio.wait_for(asyncio.to_thread(work), PATIENCE)),
    "shielded": lambda work: asyncio.shield(asyncio.to_thread(work)),
    "anyio": anyio.to_thread.run_sync,
    "anyio, abandoned": lambda work: anyio.to_thread.run_sync(work, abandon_on_cancel=True),
}


@pytest.mark.parametrize("how", IN_A_THREAD)
async def test_a_write_waits_for_the_thread_of_an_async_one_that_was_given_up(inprocess, how):
    has_begun, may_end, cancel, ran = threading.Event(), threading.Event(), threading.Event(), []

    def work():
        has_begun.set()
        may_end.wait(PATIENCE)
        ran.append("first")

    async def first():
        await IN_A_THREAD[how](work)

    tools = [first, tool(lambda: ran.append("second"), name="second")]
    running = asyncio.create_task(Scheduler(tools).aexecute(calls("first"), cancel=cancel))
    await happens(has_begun)
    cancel.set()
    assert statuses(await running) == ["interrupted"]
    assert statuses(await Scheduler(tools, wait_timeout=0).aexecute(calls("second"))) == ["skipped"]
    may_end.set()
    assert statuses(await Scheduler(tools).aexecute(calls("second"))) == ["ok"]
    assert ran == ["first", "second"]


@pytest.mark.parametrize("how", ["wait", "communicate"])
async def test_a_write_waits_for_the_subprocess_of_one_that_was_given_up(inprocess, how):
    cancel, children = threading.Event(), []

    async def first():
        children.append(child := await asyncio.create_subprocess_exec("sleep", "60"))
        cancel.set()
        await asyncio.wait_for(getattr(child, how)(), PATIENCE)

    tools = [first, tool(lambda: None, name="second")]
    await Scheduler(tools).aexecute(calls("first"), cancel=cancel)
    early = await Scheduler(tools, wait_timeout=0).aexecute(calls("second"))
    children[0].kill()
    late = await Scheduler(tools).aexecute(calls("second"))
    await children[0].wait()
    assert statuses([*early, *late]) == ["skipped", "ok"]


async def test_a_write_does_not_answer_for_a_thread_that_another_call_left(inprocess):
    has_begun, is_hung, may_end = threading.Event(), threading.Event(), threading.Event()

    async def write():
        has_begun.set()
        await asyncio.Event().wait()

    @tool(read_only=True)
    async def look():
        await asyncio.to_thread(lambda: (is_hung.set(), may_end.wait(PATIENCE)))

    scheduler = Scheduler([write, look, tool(lambda: None, name="second")], wait_timeout=1)
    tasks = [
        asyncio.create_task(scheduler.aexecute(calls(name), scope=name))
        for name in ("write", "look")
    ]
    await happens(has_begun)
    await happens(is_hung)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    results = await scheduler.aexecute(calls("second"), scope="write")
    may_end.set()
    assert statuses(results) == ["ok"]


def test_reads_that_hang_hold_nothing_once_they_have_timed_out(backend):
    may_end = threading.Event()
    hang = tool(lambda: may_end.wait(PATIENCE), name="hang", read_only=True, timeout=0.01)
    scheduler = Scheduler([hang, tool(lambda: None, name="write")], max_concurrency=101)
    results = scheduler.execute(calls(*["hang"] * 101, "write"))
    may_end.set()
    assert statuses(results) == ["error"] * 101 + ["ok"]


async def test_a_read_passes_a_write_that_waits_for_an_older_read_but_only_so_long(backend):
    order, gates = [], {name: asyncio.Event() for name in ("old", "passing")}

    @tool(read_only=True)
    async def read(name: str):
        order.append(name)
        await gates[name].wait() if name in gates else None

    async def write():
        order.append("write")

    async def arrives(call):
        task = asyncio.create_task(run.execute(calls(call)))
        waiting = len(arbiter)
        while len(arbiter) == waiting:
            await asyncio.sleep(0.001)
        return task

    arbiter = (_scope := scope_named(backend.scope)).arbiter
    async with Scheduler([read, write]).open() as run:
        old, writing = await arrives(("read", {"name": "old"})), await arrives("write")
        assert statuses(await run.execute(calls(("read", {"name": "instant"})))) == ["ok"]
        passing = await arrives(("read", {"name": "passing"}))
        gates["old"].set()
        await old
        late = await arrives(("read", {"name": "late"}))
        gates["passing"].set()
        await asyncio.gather(writing, passing, late)
    assert order == ["old", "instant", "passing", "write", "late"]

import asyncio

import pytest

from tests.support.batches import calls, statuses, values
from toolsched import Scheduler, tool


@tool(read_only=True)
def read():
    return "read"


def write():
    return "written"


def parent_of(inner, kind, **hints):
    async def awaits():
        return await inner.aexecute(calls("read", "write"))

    async def blocks_its_loop():
        return inner.execute(calls("read", "write"))

    fns = {"sync": lambda: inner.execute(calls("read", "write"))}
    return tool({**fns, "async": awaits, "blocking": blocks_its_loop}[kind], name="parent", **hints)


kinds = pytest.mark.parametrize("kind", ["sync", "async", "blocking"])


@kinds
def test_a_tool_runs_a_batch_of_its_own_under_its_hold(kind):
    outer = Scheduler([parent_of(Scheduler([read, write]), kind)], max_concurrency=1)
    (inner_results,) = values(outer.execute(calls("parent")))
    assert values(inner_results) == ["read", "written"]


@kinds
def test_a_write_under_a_parallel_parent_is_an_error_for_the_author(kind):
    outer = Scheduler([parent_of(Scheduler([read, write]), kind, read_only=True)])
    (inner_results,) = values(outer.execute(calls("parent")))
    assert statuses(inner_results) == ["ok", "error"]
    assert "Declare 'parent' exclusive" in inner_results[1].error


def test_a_batch_in_another_scope_takes_that_scopes_slots(scope):
    inner = Scheduler([read, write], scope=f"{scope}-other")
    outer = Scheduler([parent_of(inner, "sync", read_only=True)])
    assert values(values(outer.execute(calls("parent")))[0]) == ["read", "written"]


def test_sibling_batches_of_one_scheduler_exclude_each_other():
    live, peak = [], []

    async def edit():
        live.append(1)
        await asyncio.sleep(0.02)
        peak.append(len(live))
        live.pop()

    async def parent():
        await asyncio.gather(*(scheduler.aexecute(calls("edit", "edit")) for _ in range(3)))

    scheduler = Scheduler([edit, parent])
    values(scheduler.execute(calls("parent")))
    assert peak == [1] * 6


@pytest.mark.parametrize("is_the_same_scheduler", [True, False])
def test_a_batch_in_a_tool_is_in_the_calls_scope(inprocess, is_the_same_scheduler):
    def parent():
        (outer if is_the_same_scheduler else inner).execute(calls("write"))

    outer, inner = Scheduler([parent, write]), Scheduler([write])
    with outer.open() as run, inner.open() as inner_run:
        values(outer.execute(calls("parent"), scope="acme"))
    logged = outer.replay(run.id).calls + inner.replay(inner_run.id).calls
    assert [call.scope for call in logged] == ["acme", "acme"]


async def test_a_submitted_write_may_submit_to_its_own_run(backend):
    async def parent():
        return values(await asyncio.gather(*map(run.submit, calls("write", "read"))))

    async with Scheduler([parent, read, write], max_concurrency=1).open() as run:
        assert (await run.submit(*calls("parent"))).value == ["written", "read"]


@pytest.mark.parametrize("size", [2, 3])
async def test_of_tools_that_need_each_others_scopes_one_is_refused(backend, scope, size):
    all_are_in = asyncio.Barrier(size)

    async def visit(nth: int):
        await all_are_in.wait()
        return (await scheduler.aexecute(calls("write"), scope=f"{scope}-{nth}"))[0].output

    scheduler = Scheduler([visit, write])
    batches = [
        scheduler.aexecute(calls(("visit", {"nth": (nth + 1) % size})), scope=f"{scope}-{nth}")
        for nth in range(size)
    ]
    refused, *others = sorted(result.value for (result,) in await asyncio.gather(*batches))
    assert "neither could go on" in refused
    assert others == ["written"] * (size - 1)

import asyncio
import threading

import pytest

from tests.support.batches import PATIENCE, calls, happens, statuses, values
from tests.support.waiting import eventually
from toolsched import Call, Scheduler, ToolschedError, tool


@pytest.fixture
def stuck():
    """A thread that goes on until the test lets it end."""

    class Stuck:
        started, may_end, ended = threading.Event(), threading.Event(), threading.Event()

        def hang(self):
            self.started.set()
            self.may_end.wait(PATIENCE)
            self.ended.set()

    yield Stuck()
    Stuck.may_end.set()


def test_a_cancel_during_the_second_of_three_writes(backend):
    cancel, live = threading.Event(), set()

    async def write(i: int):
        live.add(i)
        try:
            if i == 1:
                cancel.set()
                await asyncio.Event().wait()
        finally:
            live.remove(i)

    batch = calls(*(("write", {"i": i}) for i in range(3)))
    results = Scheduler([write]).execute(batch, cancel=cancel)
    assert statuses(results) == ["ok", "interrupted", "skipped"]
    assert not live and eventually(lambda: backend.holds(0, 0))


def test_a_cancelled_thread_keeps_its_slot_until_it_ends(backend, stuck):
    results = Scheduler([stuck.hang]).execute(calls("hang", "hang"), cancel=stuck.started)
    assert statuses(results) == ["interrupted", "skipped"]
    assert backend.holds(0, 1)
    stuck.may_end.set()
    eventually(lambda: backend.holds(0, 0))


def test_nothing_starts_once_the_event_is_set():
    cancel, ran = threading.Event(), []
    scheduler = Scheduler([tool(lambda: ran.append(1), name="f")], on_result=lambda _: cancel.set())
    assert statuses(scheduler.execute(calls("f", "f"), cancel=cancel)) == ["ok", "skipped"]
    assert statuses(scheduler.execute(calls("f", "f"), cancel=cancel)) == ["skipped", "skipped"]
    assert ran == [1]


async def test_asyncio_cancellation_settles_logs_releases_and_propagates(backend):
    started, ids = asyncio.Event(), []

    async def hang():
        started.set()
        await asyncio.Event().wait()

    scheduler = Scheduler([hang])

    async def converse():
        async with scheduler.open() as run:
            ids.append(run.id)
            await run.execute(calls("hang", "hang"))

    task = asyncio.create_task(converse())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert statuses(scheduler.replay(ids[0]).calls) == ["interrupted", "skipped"]
    eventually(lambda: backend.holds(0, 0))
    assert scheduler.replay(ids[0]).state == "Cancelled"
    assert backend.shows(ids[0], state_type="CANCELLED")


def test_a_loop_that_shuts_down_mid_batch_still_settles_and_releases(backend):
    seen = []

    async def main():
        started = asyncio.Event()

        async def hang():
            started.set()
            await asyncio.Event().wait()

        scheduler = Scheduler([hang], on_result=seen.append)
        abandoned = asyncio.create_task(scheduler.aexecute(calls("hang", "hang", "hang")))
        await started.wait()
        return abandoned

    assert asyncio.run(main()).cancelled()
    assert sorted(statuses(seen)) == ["interrupted", "skipped", "skipped"]
    eventually(lambda: backend.holds(0, 0))


async def test_leaving_a_run_cancels_a_batch_that_was_left_behind(stuck):
    async with Scheduler([stuck.hang]).open() as run:
        batch = asyncio.create_task(run.execute(calls("hang")))
        await happens(stuck.started)
    assert statuses(await batch) == ["interrupted"]
    with pytest.raises(ToolschedError, match="has ended"):
        await run.execute(calls("hang"))


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_write_never_overlaps_a_timed_out_writes_thread(stuck, idempotent):
    hang = tool(stuck.hang, timeout=0.2, idempotent=idempotent)
    write = tool(stuck.ended.is_set, name="write")

    def on_result(result):  # the error comes while the thread is alive
        if result.name == "hang":
            threading.Timer(0.3, stuck.may_end.set).start()

    failed, written = Scheduler([hang, write], on_result=on_result).execute(calls("hang", "write"))
    assert (failed.status, written.value) == ("error", True)
    assert "timed out after 0.2 s" in failed.error


def test_after_the_grace_period_conflicting_calls_are_skipped_and_others_run(stuck):
    tools = [
        tool(stuck.hang, timeout=0.05, idempotent=True),
        tool(lambda: "w", name="write"),
        tool(lambda: "r", name="read", read_only=True),
    ]
    scheduler = Scheduler(tools, grace_period=0.3)
    results = scheduler.execute(calls("hang", "write", "read"))
    assert statuses(results) == ["error", "skipped", "ok"]
    assert "'0' (hang)" in results[1].output

    later = scheduler.execute(calls("write", "read"))
    assert statuses(later) == ["skipped", "ok"]
    assert "still running" in later[0].output
    stuck.may_end.set()
    eventually(lambda: statuses(scheduler.execute(calls("write"))) == ["ok"])


def test_a_timed_out_async_tool_is_stopped():
    stopped = []

    @tool(timeout=0.05)
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    results = Scheduler([hang, tool(lambda: list(stopped), name="then")]).execute(
        calls("hang", "then")
    )
    assert (results[0].status, results[1].value) == ("error", [True])


@pytest.mark.parametrize(
    ("hints", "attempts"),
    [
        ({"read_only": True}, 3),
        ({"repeatable": True}, 3),
        ({"read_only": True, "repeatable": False}, 1),
        ({"idempotent": True}, 1),
        ({}, 1),
    ],
)
def test_only_repeatable_tools_are_retried(hints, attempts):
    made = []

    @tool(retries=5, **hints)
    def flaky():
        made.append(1)
        assert len(made) == 3

    (result,) = Scheduler([flaky]).execute(calls("flaky"))
    assert (len(made), result.status) == (attempts, "ok" if attempts == 3 else "error")


def test_a_retried_write_does_not_overlap_its_own_timed_out_attempt(stuck):
    @tool(repeatable=True, retries=1, timeout=0.5)
    def write():
        if stuck.started.is_set():
            return stuck.ended.is_set()
        threading.Timer(0.9, stuck.may_end.set).start()
        return stuck.hang()

    assert values(Scheduler([write]).execute([Call(id="a", name="write")])) == [True]


@pytest.mark.parametrize("ends", [True, False])
def test_a_timeout_does_not_count_the_rendering_of_a_value_that_was_returned(ends):
    drawn = threading.Event()

    class Slow:
        def __repr__(self):
            drawn.wait(0.5 if ends else PATIENCE)
            return "drawn"

    write = tool(lambda: Slow(), name="write", timeout=0.3)
    (result,) = Scheduler([write], grace_period=PATIENCE if ends else 0.1).execute(calls("write"))
    drawn.set()
    assert result.status == ("ok" if ends else "error")
    assert ("drawn" if ends else "ran to its end") in result.output

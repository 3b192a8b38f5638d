"""What a run writes to its log, and what replay makes of it."""

import asyncio
import json
import stat
from collections import Counter

import pytest

from tests.support.batches import calls, statuses, values
from tests.support.stores import files_in
from toolsched import Scheduler, SpillPolicy, StoreError, tool
from toolsched.runlog.log import LogWriter, now


@tool(read_only=True)
def echo(text: str, times: int = 1):
    return text * times


@pytest.fixture
def scheduler(tmp_path):
    stop = tool(lambda: "done", name="stop", stop_after=True)
    return Scheduler([echo, stop], spill=SpillPolicy(url=tmp_path, max_inline_bytes=1000))


def test_each_started_call_has_one_start_and_one_settle_and_others_only_settle(scheduler, home):
    with scheduler.open() as run:
        results = scheduler.execute(
            calls(("echo", {"text": "a" * 2000}), "nonsuch", "stop", ("echo", {"text": "late"}))
        )
    path = home / "runs" / f"{run.id}.jsonl"
    first, *events, last = map(json.loads, path.read_bytes().splitlines())

    assert (first["v"], first["event"], first["url"]) == (
        1,
        "run",
        run.url and run.url.partition("?")[0],
    )
    assert (last["event"], last["counts"]) == ("end", Counter(each.status for each in results))
    by_call = [[each["event"] for each in events if each["id"] == id_] for id_ in "0123"]
    assert by_call == [["start", "settle"], ["settle"], ["start", "settle"], ["settle"]]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_replay_reads_spilled_and_inline_alike_and_keeps_calls_of_one_id_apart(scheduler):
    given = [{"text": "short"}, {"text": "é", "times": 5000}, {"text": "\u2028\r\n" * 250_000}]
    with scheduler.open() as run:
        results = [scheduler.execute(calls(("echo", each)))[0] for each in given]
        assert scheduler.replay(run.id).state is None
    logged = scheduler.replay(run.id[:8])

    assert (logged.id, logged.state) == (run.id, "Completed")
    assert [call.full_content() for call in logged.calls] == values(results)
    assert [call.full_arguments() for call in logged.calls] == given
    assert [call.spill is None for call in logged.calls] == [True, False, False]
    assert len(logged.calls[2].arguments.encode()) <= 1000


def test_a_spill_that_was_changed_or_removed_is_an_error_not_a_wrong_text(scheduler, tmp_path):
    with scheduler.open() as run:
        scheduler.execute(calls(("echo", {"text": "x", "times": 5000})))
    (call,), (file,) = scheduler.replay(run.id).calls, files_in(tmp_path)

    file.write_text("y" * 5000)
    with pytest.raises(StoreError, match="has changed"):
        call.full_content()
    file.unlink()
    with pytest.raises(StoreError, match="pruned"):
        call.full_content()


def test_a_run_is_found_by_its_id_though_another_joined_its_flow_run(api, scheduler):
    outer = Scheduler(
        [tool(lambda: scheduler.execute(calls(("echo", {"text": "in"})))[0].value, name="outer")]
    )
    with outer.open() as run:
        assert values(outer.execute(calls("outer"))) == ["in"]

    assert [call.tool for call in outer.replay(run.id).calls] == ["outer"]
    assert [call.tool for call in outer.replay(f"{run.id}-").calls] == ["echo"]


async def test_a_cancelled_run_logs_what_it_interrupted_and_skipped():
    @tool
    async def hang():
        conversation.cancel()
        await asyncio.Event().wait()

    scheduler = Scheduler([hang])
    run = scheduler.open()

    async def converse():
        async with run:
            await run.execute(calls("hang", "hang"))

    conversation = asyncio.create_task(converse())
    await asyncio.wait([conversation])

    logged = scheduler.replay(run.id)
    assert logged.state == "Cancelled"
    assert statuses(logged.calls) == ["interrupted", "skipped"]
    assert all(call.ended for call in logged.calls)


def test_a_log_that_cannot_be_written_is_one_warning(tmp_path):
    (tmp_path / "runs").touch()
    warnings = []
    log = LogWriter(tmp_path, "0", warnings.append)
    log.write("run", now())
    log.close()

    (warning,) = warnings
    assert warning.startswith("The run log cannot be written: FileExistsError")

"""Shapers decide what the log and the UI keep, and nothing else."""

import json
import threading

import pytest

from tests.support.batches import PATIENCE, calls, values
from tests.support.stores import stored
from toolsched import Record, Scheduler, SpillPolicy, required, tool
from toolsched.runlog.shapers import shape

SECRET = "hunter2"


@tool(read_only=True)
def leak(key: str, times: int = 1, fails: bool = False):
    if fails:
        raise ValueError(key)
    return f"{key} " * times


def redact(record: Record) -> Record:
    record.content = record.content.replace(SECRET, "***")
    record.arguments["key"] = "***"
    return record


class Unprintable(BaseException):
    def __str__(self):
        raise RuntimeError(SECRET)


def raises(record):
    record.arguments["key"] = record.content = "half done"
    raise Unprintable


def forgets_to_return(record):
    pass


def returns_no_text(record):
    return record.model_copy(update={"content": None})


@pytest.fixture
def shaped(tmp_path):
    """Run calls under shapers, and give the results and the logged run."""

    def shaped(shapers, *specs):
        policy = SpillPolicy(url=tmp_path, max_inline_bytes=1000)
        scheduler = Scheduler([leak], spill=policy, shapers=shapers)
        with scheduler.open() as run:
            results = scheduler.execute(calls(*[("leak", {"key": SECRET} | s) for s in specs]))
        return results, scheduler.replay(run.id)

    return shaped


def test_what_a_shaper_removes_reaches_the_model_but_neither_the_log_nor_the_ui(shaped, api, home):
    results, run = shaped([redact], {}, {"times": 1000}, {"fails": True}, {"times": "bad"})

    assert all(SECRET in result.output for result in results[:3])
    assert stored(results[1].spill).decode() == results[1].value
    assert run.calls[1].full_content() == "*** " * 1000
    log = (home / "runs" / f"{run.id}.jsonl").read_text("utf-8")
    kept = json.dumps([log, api.artifacts(run.id), api.logs(run.id), api.task_runs(run.id, 4)])
    assert SECRET not in kept
    assert results[1].spill.locator.rpartition("/")[2] not in kept
    (artifact,) = [each["data"] for each in api.artifacts(run.id) if each["task_run_id"]]
    assert api.get(artifact.partition("(<")[2].partition(">)")[0]).text == "*** " * 1000


def test_shapers_run_in_order_on_start_and_settle_and_spill_bounds_what_they_return(shaped):
    seen = []

    def inflate(record):
        seen.append(record.model_dump())
        return record.model_copy(update={"content": record.content * 1000})

    (result,), run = shaped([redact, inflate], {})

    call = {"run_id": run.id, "call_id": "0", "parent_id": None, "tool": "leak"}
    assert seen == [
        call | {"event": "start", "arguments": {"key": "***"}, "content": ""},
        call | {"event": "settle", "arguments": {"key": "***"}, "content": "*** "},
    ]
    assert result.spill is None
    assert len(run.calls[0].content) <= 1000
    assert run.calls[0].full_content() == "*** " * 1000


async def redacts_in_a_coroutine(record):
    return redact(record)


def redacts_in_place(record):
    redact(record)


def returns_a_dict(record):
    return {"arguments": {"key": "***"}, "content": record.content.replace(SECRET, "***")}


@pytest.mark.parametrize("shaper", [redacts_in_a_coroutine, redacts_in_place, returns_a_dict])
def test_a_shaper_redacts_however_it_hands_over_its_changes(shaper):
    ids = {"event": "settle", "run_id": "r", "call_id": "0", "parent_id": None, "tool": "leak"}
    record = Record(**ids, arguments={"key": SECRET}, content=SECRET)
    kept = shape(record, [shaper], pytest.fail)
    assert kept == Record(**ids, arguments={"key": "***"}, content="***")


@pytest.mark.parametrize("broken", [raises, forgets_to_return, returns_no_text])
def test_a_broken_shaper_is_passed_over_with_one_warning(shaped, broken, caplog):
    _, run = shaped([broken], {}, {})

    assert [(c.arguments, c.content) for c in run.calls] == [({"key": SECRET}, f"{SECRET} ")] * 2
    (warning,) = [each for each in caplog.messages if "Shaper" in each]
    assert "Shaper 1" in warning
    assert "passed over" in warning


def test_a_broken_required_shaper_withholds_the_record(shaped):
    (result,), run = shaped([required(raises)], {"times": 1000})

    assert result.value == f"{SECRET} " * 1000
    (call,) = run.calls
    assert (call.status, call.arguments, call.spill) == ("ok", {}, None)
    assert call.content == "[withheld: a required shaper failed]"


def test_a_shaper_takes_any_text(shaped):
    _, run = shaped([required(lambda record: record)], {"key": "\ud800\0😀"})
    assert run.calls[0].content == "\\ud800\0😀 "


def test_a_slow_shaper_delays_no_result_and_the_run_waits_for_it():
    answered = threading.Event()

    def slow(record):
        assert answered.wait(PATIENCE)
        return redact(record)

    scheduler = Scheduler([leak], shapers=[slow])
    with scheduler.open() as run:
        assert values(scheduler.execute(calls(("leak", {"key": SECRET})))) == [f"{SECRET} "]
        answered.set()
    assert scheduler.replay(run.id).calls[0].content == "*** "

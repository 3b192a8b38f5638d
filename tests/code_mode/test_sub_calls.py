"""Sub-calls keep the rules of any other call."""

import asyncio
import threading

import pytest

from tests.support.batches import PATIENCE, calls, statuses, values
from tests.support.waiting import eventually
from toolsched import Call, tool


@tool(read_only=True)
def echo(value):
    return value


@tool(stop_after=True)
def finish(succeed: bool = True):
    assert succeed


def sub_calls(scheduler, run):
    return [call for call in scheduler.replay(run.id).calls if call.parent]


def test_three_gathered_sub_calls_complete_under_a_cap_of_one(coding, program):
    batch = program("await asyncio.gather(echo(1), echo(2), echo(3))")
    assert values(coding(echo, max_concurrency=1).execute(batch)) == [[1, 2, 3]]


def test_gathered_reads_overlap_and_writes_keep_their_order(coding, program):
    together, written = threading.Barrier(3, timeout=PATIENCE), []

    @tool(read_only=True)
    def read():
        together.wait()
        return list(written)

    async def write(number: int):
        before = list(written)
        await asyncio.sleep(0.01)
        written[:] = [*before, number]

    code = "(await asyncio.gather(*[write(n) for n in range(5)], read(), read(), read()))[5:]"
    assert values(coding(read, write).execute(program(code))) == [[[0, 1, 2, 3, 4]] * 3]


def test_a_program_is_a_barrier_in_its_message(coding):
    batch = calls("echo", ("run_code", {"code": "1"}), "echo")
    assert coding(echo).schedule(batch).groups == [["0"], ["1"], ["2"]]


def test_before_call_denies_and_rewrites_sub_calls(coding, program):
    def before_call(call):
        if call.arguments == {"value": "secret"}:
            return "not that one"
        return call.model_copy(update={"arguments": {"value": 2}}) if call.name == "echo" else None

    batch = program("print(await echo(1))\nawait echo('secret')")
    (result,) = coding(echo, before_call=before_call).execute(batch)
    assert "not that one" in result.error
    assert result.error.endswith("It had printed:\n2\n")


def test_sub_calls_are_child_task_runs_and_are_logged_under_their_program(coding, api, scope):
    scheduler = coding(echo)
    with scheduler.open() as run:
        scheduler.execute([Call(id="p", name="run_code", arguments={"code": "await echo(1)"})])
    tasks = api.task_runs(run.id, 2)
    child = tasks["echo p.1"]
    assert [each["id"] for each in child["task_inputs"]["__parents__"]] == [
        tasks["run_code p"]["id"]
    ]
    assert child["tags"] == [f"toolsched.{scope}.parallel", "turn:1"]
    parent, logged = scheduler.replay(run.id).calls
    assert (logged.parent, logged.arguments, logged.content) == (parent.number, {"value": 1}, "1")
    assert parent.started <= logged.started <= logged.ended <= parent.ended


@pytest.mark.parametrize(("ending", "told"), [("1 / 0", "ZeroDivision"), ("1", "without awaiting")])
def test_when_a_program_ends_the_running_sub_call_settles_and_the_queued_never_start(
    coding, program, ending, told
):
    running, skipping = threading.Event(), threading.Event()

    @tool(read_only=True)
    def slow():
        running.set()
        assert skipping.wait(PATIENCE)

    @tool(read_only=True)
    def once_running():
        assert running.wait(PATIENCE)

    def write():
        pass

    def notice_skips(record):
        if record.tool == "write":
            skipping.set()
        return record

    scheduler = coding(slow, once_running, write, shapers=[notice_skips])
    with scheduler.open() as run:
        code = f"slow()\nready = once_running()\nwrite()\nwrite()\nawait ready\n{ending}"
        (result,) = scheduler.execute(program(code))
    assert told in result.output
    assert statuses(sub_calls(scheduler, run)) == ["ok", "ok", "skipped", "skipped"]


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_when_a_program_is_cut_short_every_sub_call_is_logged_and_none_starts(
    coding, program, ending
):
    cancel, release, started, claimed = threading.Event(), threading.Event(), [], []

    @tool(writes=lambda: claimed.append(1) or "file")  # a claim is read when its call is queued
    def write():
        started.append(1)
        eventually(lambda: len(claimed) == 20)
        if ending == "cancel":
            cancel.set()
        release.wait(PATIENCE)

    limits = {"timeout": 2} if ending == "timeout" else {}
    scheduler = coding(write, limits=limits, grace_period=0.1, scope=None)
    with scheduler.open() as run:
        batch = program("await asyncio.gather(*[write() for _ in range(20)])", "write")
        results = scheduler.execute(batch, cancel=cancel)
    release.set()
    assert statuses(results) == ["error" if ending == "timeout" else "interrupted", "skipped"]
    first, *queued = sub_calls(scheduler, run)
    assert (first.status, started) == ("interrupted", [1])
    assert all(call.ended for call in (first, *queued))
    assert set(statuses(queued)) == {"skipped"}


@pytest.mark.parametrize(
    ("code", "expected", "stopped"),
    [
        ("await finish()", ["ok", "skipped"], True),
        ("await finish()\nawait echo(1)", ["error", "skipped"], True),
        ("await finish(False)", ["error", "ok"], False),
    ],
)
def test_a_successful_stop_after_sub_call_stops_the_turn(coding, code, expected, stopped):
    uses = [("run_code", {"code": code}), ("echo", {"value": 1})]
    blocks = [
        {"type": "tool_use", "id": name, "name": name, "input": input_} for name, input_ in uses
    ]
    reply = coding(echo, finish).respond({"role": "assistant", "content": blocks})
    assert (statuses(reply.results), reply.stopped) == (expected, stopped)


def test_a_resumed_program_stops_the_turn_as_it_did_before(coding, program, scope):
    batch = program("await finish()", ("echo", {"value": 1}))
    for _ in range(2):
        assert statuses(coding(echo, finish).execute(batch, batch_id=scope)) == ["ok", "skipped"]

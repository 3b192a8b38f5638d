"""`stream`: a turn's events, as a service would pass them to a browser."""

import asyncio
from contextlib import aclosing

import pytest
from pydantic import SecretStr

from tests.support.approvals import Till, message, streamed
from tests.support.batches import statuses
from tests.support.images import picture
from toolsched import Event, IdempotencyKey, Pending, Progress, Scheduler, StreamError, tool


@tool
def copy(files: int, progress: Progress) -> str:
    for done in range(files):
        progress(done + 1, files, "copying")
    return "Copied."


def story(events, call_id):
    return [event.kind for event in events if event.call_id == call_id]


async def lazily(whole):
    for event in streamed(whole):
        yield event


@pytest.mark.parametrize("form", [lambda m: m, streamed, lambda m: list(streamed(m)), lazily])
@pytest.mark.parametrize("in_a_run", [False, True])
async def test_each_call_tells_its_story_and_the_reply_comes_last(form, in_a_run):
    scheduler, turn = Scheduler([copy]), message(("copy", {"files": 2}), ("copy", {"files": "x"}))
    if in_a_run:
        async with scheduler.open() as run:
            *events, last = [event async for event in run.stream(form(turn))]
    else:
        *events, last = [event async for event in scheduler.stream(form(turn))]
    assert story(events, "t0") == ["start", "progress", "progress", "result"]
    assert story(events, "t1") == ["waiting", "result"]
    assert "'t0' (copy) is ahead of it" in next(e.cause for e in events if e.cause)
    assert (last.kind, last.call_id, last.reply) == ("reply", None, await scheduler.arespond(turn))
    assert [event.result for event in events if event.result] == last.reply.results
    assert [event.time for event in events] == sorted(event.time for event in events)


async def test_two_turns_at_once_hear_only_their_own_calls(backend):
    scheduler = Scheduler([copy])

    async def heard(files):
        return {e.total async for e in scheduler.stream(message(("copy", {"files": files})))}

    assert await asyncio.gather(heard(1), heard(2)) == [{None, 1}, {None, 2}]


async def test_an_approval_is_told_as_it_is_asked_also_from_a_sub_agent(tmp_path, scope):
    till = Till(tmp_path, scope)
    inner = till.scheduler(approval_wait=0)

    def clerk(key: IdempotencyKey):
        raise Pending(inner.respond(message(("note", {}), ("refund", {})), batch_id=key))

    scheduler, events = till.scheduler(clerk), []
    async for event in scheduler.stream(message(("refund", {}), ("clerk", {})), batch_id="turn"):
        events.append(event)
        if event.kind == "approval" and event.call_id == "t0":
            await asyncio.to_thread(scheduler.approve, event.approval.id)
    assert story(events, "t0") == ["waiting", "approval", "start", "result"]
    assert story(events, "t1") == ["waiting", "start", "approval", "result"]
    assert [e.approval for e in events if e.approval][1:] == events[-1].reply.pending


async def test_a_programs_sub_calls_name_it():
    program = message(("run_code", {"code": "await copy(files=0)"}))
    events = [event async for event in Scheduler([copy], code_mode=True).stream(program)]
    assert [(e.kind, e.call_id, e.parent_id) for e in events] == [
        ("start", "t0", None),
        ("start", "t0.1", "t0"),
        ("result", "t0.1", "t0"),
        ("result", "t0", None),
        ("reply", None, None),
    ]


async def test_an_events_json_is_bounded_and_masked():
    @tool(read_only=True, spill=False)
    def leak(password: SecretStr, filler: str, progress: Progress):
        text = f"{password.get_secret_value()} \ud800 {filler}"
        progress(1, float("nan"), text)
        return [text, picture()]

    arguments = {"password": "hunter2!", "filler": "x" * 300_000}
    events = [e async for e in Scheduler([leak]).stream(message(*[("leak", arguments)] * 30))]
    assert events[-1].reply.results[0].value[0].startswith("hunter2!")
    for event in events:
        text = event.model_dump_json()
        assert len(text) < (50_000 if event.reply else 10_000)
        assert "hunter2" not in text + str(event.model_dump())
        assert Event.model_validate_json(text).kind == event.kind


async def test_a_slow_reader_loses_only_progress_and_holds_up_nothing():
    has_ended = asyncio.Event()
    scheduler = Scheduler([copy], on_result=lambda result: result.id == "t1" and has_ended.set())
    events = scheduler.stream(message(*[("copy", {"files": 5000})] * 2))
    heard = [await anext(events)]
    await has_ended.wait()
    heard += [event async for event in events]
    assert len(heard) < 200
    for call_id in ("t0", "t1"):
        *_, latest, result = [event for event in heard if event.call_id == call_id]
        assert (latest.done, result.kind) == (5000, "result")


async def test_leaving_early_cancels_the_turn():
    async def stall():
        await asyncio.Event().wait()

    scheduler = Scheduler([stall])
    async with (
        scheduler.open() as run,
        aclosing(run.stream(message(("stall", {}), ("stall", {})))) as events,
    ):
        while (await anext(events)).kind != "start":
            pass
    assert sorted(statuses(scheduler.replay(run.id).calls)) == ["interrupted", "skipped"]


async def test_a_broken_stream_gives_its_reply_and_then_raises():
    cut, heard = list(streamed(message(("copy", {"files": 1}))))[:-2], []
    with pytest.raises(StreamError):
        async for event in Scheduler([copy]).stream(cut):
            heard.append(event)
    assert [event.kind for event in heard] == ["result", "reply"]
    assert heard[-1].reply.fault.startswith("cut")

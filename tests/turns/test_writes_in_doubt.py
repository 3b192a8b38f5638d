"""A write that follows a refused or doubtful one does not run on the model's word."""

import asyncio

import pytest

from tests.support.approvals import Till, message
from tests.support.batches import calls, statuses
from toolsched import paths, tool

look = tool(lambda: "seen", name="look", read_only=True)


@pytest.fixture
def till(local, scope):
    return Till(local, scope)


def respond(till, *names, tools=(), **options):
    turn = message(*[(name, {}) if isinstance(name, str) else name for name in names])
    return till.scheduler(look, *tools, approval_wait=0, code_mode=True).respond(turn, **options)


def test_writes_after_a_denial_are_skipped_and_name_it_while_reads_run(till, backend):
    names = "refund", "look", "note", "note"
    (approval,) = respond(till, *names, batch_id="turn").pending
    till.scheduler().deny(approval.id)
    results = respond(till, *names, batch_id="turn").results
    assert statuses(results) == ["skipped", "ok", "skipped", "skipped"]
    assert all("'t0' (refund), which a person denied" in each.output for each in results[2:])
    assert till.ran == []


def test_a_write_that_needs_approval_itself_still_asks(till):
    for answer in ("deny", "approve"):
        (approval,) = respond(till, "refund", "refund", "note", batch_id="turn").pending
        getattr(till.scheduler(), answer)(approval.id)
    results = respond(till, "refund", "refund", "note", batch_id="turn").results
    assert statuses(results) == ["skipped", "ok", "skipped"]


@pytest.mark.parametrize("first", ["refund", ("run_code", {"code": "await refund()"})])
def test_so_are_writes_after_one_that_was_left_unanswered(till, first):
    assert "was not approved in time" in respond(till, first, "note").results[1].output
    assert till.ran == []


def test_only_writes_that_conflict_with_a_timed_out_one_are_skipped_on_resume_too(till):
    @tool(writes=paths("path"), timeout=0.01)
    async def stall(path: str):
        await asyncio.Event().wait()

    touch = tool(lambda path: None, name="touch", writes=paths("path"))
    steps = [("stall", "a"), ("touch", "b"), ("touch", "a/c")]
    for _ in range(2):
        batch = [(name, {"path": path}) for name, path in steps]
        results = respond(till, *batch, tools=[stall, touch], batch_id="turn").results
        assert statuses(results) == ["error", "ok", "skipped"]
        assert "may or may not have taken effect" in results[2].output


def test_an_ordinary_error_blocks_nothing_and_execute_is_unchanged(till):
    fail = tool(lambda: 1 / 0, name="fail")
    assert statuses(respond(till, "fail", "note", tools=[fail]).results) == ["error", "ok"]
    results = till.scheduler(approval_wait=0).execute(calls("refund", "note"))
    assert statuses(results) == ["skipped", "ok"]


def test_a_denial_stands_even_if_the_call_would_now_be_refused_sooner(local, scope, inprocess):
    till, turn = Till(local, scope), message(("refund", {}), ("note", {}))
    lenient = till.scheduler(approval_wait=0)
    lenient.deny(lenient.respond(turn, batch_id="turn").pending[0].id)
    strict = till.scheduler(before_call=lambda call: "No." if call.name == "refund" else None)
    for scheduler in (lenient, strict):
        results = scheduler.respond(turn, batch_id="turn").results
        assert (statuses(results), till.ran) == (["skipped", "skipped"], [])

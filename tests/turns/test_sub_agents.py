"""A tool that runs a turn of its own, which may wait for a person."""

import asyncio
import threading
from datetime import timedelta

import pytest

from tests.support.approvals import Till, message
from tests.support.batches import PATIENCE, calls, statuses
from toolsched import IdempotencyKey, Pending, Scheduler, tool
from toolsched.runlog.prune import prune


@pytest.fixture
def till(local, scope):
    return Till(local, f"{scope}-acme")


def agent(name, scheduler, inner, **options):
    def run(key: IdempotencyKey) -> str:
        reply = scheduler.respond(message((inner, {})), batch_id=key)
        if reply.pending:
            raise Pending(reply)
        return reply.results[0].output

    return tool(run, name=name, **options)


def test_an_inner_approval_makes_the_outer_call_pending_at_any_depth(till, backend):
    clerk = agent("clerk", till.scheduler(approval_wait=0), "refund", retries=2, repeatable=True)
    manager = agent("manager", Scheduler([clerk], spill=till.policy), "clerk")
    outer, turn = till.scheduler(manager), message(("note", {}), ("manager", {}), ("note", {}))

    first, again = (outer.respond(turn, batch_id="turn", scope=till.scope) for _ in range(2))
    assert (statuses(first.results), first.messages) == (["ok", "pending", "pending"], [])
    assert first.pending == again.pending == outer.approvals(scope=till.scope)
    outer.approve(first.pending[0].id)
    for _ in range(2):
        done = outer.respond(turn, batch_id="turn", scope=till.scope)
        assert [each.output for each in done.results] == ["Noted.", "Refunded 5.", "Noted."]
    assert till.ran == ["note", 5, "note"]


def test_pruning_leaves_all_the_turns_that_an_inner_approval_holds_up(till, inprocess, tmp_path):
    inner = till.scheduler(approval_wait=0)

    def clerk(key: IdempotencyKey):
        for name in ("note", "refund"):
            if (reply := inner.respond(message((name, {})), batch_id=key + name)).pending:
                raise Pending(reply)

    outer, turn = till.scheduler(clerk), message(("note", {}), ("clerk", {}))
    (approval,) = outer.respond(turn, batch_id="turn").pending
    prune(tmp_path, till.policy, timedelta(0))
    outer.approve(approval.id)
    assert statuses(outer.respond(turn, batch_id="turn").results) == ["ok", "ok"]
    assert till.ran == ["note", "note", 5]


def test_a_write_after_a_sub_agent_whose_write_was_denied_is_skipped(till, inprocess):
    outer = till.scheduler(agent("clerk", till.scheduler(approval_wait=0), "refund"))
    turn = message(("clerk", {}), ("note", {}))
    outer.deny(outer.respond(turn, batch_id="turn").pending[0].id)
    for _ in range(2):
        results = outer.respond(turn, batch_id="turn").results
        assert (statuses(results), till.ran) == (["ok", "skipped"], [])
        assert "(refund), which a person denied" in results[1].output


@pytest.mark.parametrize("is_denied", [False, True])
def test_a_sub_agent_that_ends_after_its_turn_was_cancelled_is_resumed(till, inprocess, is_denied):
    inner, cancel, may_go_on = till.scheduler(approval_wait=0), threading.Event(), threading.Event()

    def clerk(key: IdempotencyKey):
        reply = inner.respond(message(("refund", {})), batch_id=key)
        if reply.pending and is_denied:
            inner.deny(reply.pending[0].id)
            reply = inner.respond(message(("refund", {})), batch_id=key)
        cancel.set()
        may_go_on.wait(PATIENCE)
        if reply.pending:
            inner.approve(reply.pending[0].id)
            raise Pending(reply)

    outer, turn = till.scheduler(clerk), message(("clerk", {}), ("note", {}))
    outer.respond(turn, batch_id="turn", cancel=cancel)
    may_go_on.set()
    results = outer.respond(turn, batch_id="turn").results
    expected = (["ok", "skipped"], []) if is_denied else (["ok", "ok"], [5, "note"])
    assert (statuses(results), till.ran) == expected


@pytest.mark.parametrize("is_raised", [False, True])
def test_no_write_follows_sub_agents_in_a_task_group_that_wait(till, inprocess, is_raised):
    inner = till.scheduler(approval_wait=0)

    async def one(key):
        reply = await inner.arespond(message(("refund", {})), batch_id=key)
        if is_raised:
            raise Pending(reply)

    async def clerks(key: IdempotencyKey):
        async with asyncio.TaskGroup() as group:
            group.create_task(one(key))

    reply = till.scheduler(clerks).respond(message(("clerks", {}), ("note", {})), batch_id="turn")
    assert statuses(reply.results) == (["pending", "pending"] if is_raised else ["ok", "skipped"])
    assert (len(reply.pending), till.ran) == (is_raised, [])


async def test_no_write_follows_a_tool_whose_submitted_write_was_unanswered(till, inprocess):
    async def clerk():
        await run.submit({"id": "inner", "name": "refund"})

    async with till.scheduler(clerk, approval_wait=0).open() as run:
        reply = await run.respond(message(("clerk", {}), ("note", {})))
    assert (statuses(reply.results), till.ran) == (["ok", "skipped"], [])


async def test_a_tool_does_not_wait_for_a_delivery_that_waits_for_it(till, inprocess, monkeypatch):
    monkeypatch.setattr("toolsched.runtime.resume._NESTED_SECONDS", 0)
    has_begun, is_waiting, turn = asyncio.Event(), asyncio.Event(), message(("note", {}))

    async def clerk():
        has_begun.set()
        await is_waiting.wait()
        await scheduler.arespond(turn, batch_id="turn")

    scheduler = till.scheduler(clerk)
    outer = asyncio.create_task(scheduler.aexecute(calls("clerk")))
    await has_begun.wait()
    async for event in scheduler.stream(turn, batch_id="turn"):
        if event.kind == "waiting":
            is_waiting.set()
    assert "TurnError" in (await outer)[0].output
    assert till.ran == ["note"]


def test_calls_that_do_not_follow_a_pending_tool_run(till):
    inner = till.scheduler(approval_wait=0, scope="elsewhere")
    clerk = agent("clerk", inner, "refund", read_only=True)
    look = tool(lambda: 1, name="look", read_only=True)
    results = till.resume(calls("clerk", "look", "note"), clerk, look, max_concurrency=1)
    assert statuses(results) == ["pending", "ok", "pending"]


def test_an_approved_tool_that_comes_back_pending_is_not_asked_about_again(till):
    clerk = agent("clerk", till.scheduler(approval_wait=0), "refund", needs_approval=True)
    outer, asked = till.scheduler(clerk, approval_wait=0), []
    while pending := outer.respond(message(("clerk", {})), batch_id="turn").pending:
        asked.append(outer.approve(pending[0].id).tool)
    assert (asked, till.ran) == (["clerk", "refund"], [5])


def test_outside_a_turn_a_pending_tool_fails_and_holds_back_later_writes(till):
    outer = till.scheduler(agent("clerk", till.scheduler(approval_wait=0), "refund"))
    results = outer.respond(message(("clerk", {}), ("note", {}))).results
    assert statuses(results) == ["error", "skipped"]
    assert "has no batch_id" in results[0].output


def test_a_turn_inside_itself_is_refused_at_once(till):
    def again():
        return scheduler.execute(calls("again"), batch_id="turn")

    scheduler = till.scheduler(again)
    assert "a turn around this one" in again()[0].output

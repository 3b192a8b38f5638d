"""A tool that runs a turn of its own, which may wait for a person."""

from datetime import timedelta

import pytest

from tests.support.approvals import Till, message
from tests.support.batches import calls, statuses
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

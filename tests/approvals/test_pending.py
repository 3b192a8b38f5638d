"""A batch that comes back pending, and what its answer is good for."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from pydantic import SecretStr

from tests.support.approvals import Till, message
from tests.support.batches import calls, happens, statuses
from tests.support.stores import files_in, policy_for
from tests.support.waiting import eventually
from toolsched import ApprovalError, Call, paths, tool
from toolsched.runlog.prune import prune

TURN = message(("note", {}), ("refund", {"amount": 30}), ("note", {}))


def respond(till):
    return till.scheduler(approval_wait=0).respond(TURN, batch_id=till.batch_id)


def approve_all(till):
    for approval in till.open():
        till.scheduler().approve(approval.id)


def test_a_pending_message_goes_on_from_its_answer_and_asks_nothing_twice(till, backend):
    first, again = respond(till), respond(till)
    assert statuses(first.results) == ["ok", "pending", "pending"]
    assert first.messages == []
    assert first.pending == again.pending == till.open()
    (approval,) = first.pending
    assert (approval.batch_id, approval.scope) == (till.batch_id, till.scope)

    till.scheduler().approve(approval.id)
    done = respond(till)
    assert (statuses(done.results), done.pending) == (["ok"] * 3, [])
    assert done.messages == respond(till).messages != []
    assert till.ran == ["note", 30, "note"]


def test_it_is_the_same_on_s3(s3, scope, inprocess):
    till = Till(policy_for(s3.fresh()), scope)
    (approval,) = respond(till).pending
    assert till.open() == [approval]
    till.scheduler().approve(approval.id)
    with pytest.raises(ApprovalError, match="already approved"):
        till.scheduler().deny(approval.id)
    assert respond(till).messages == respond(till).messages
    assert till.ran == ["note", 30, "note"]


async def test_a_pending_batch_holds_no_lease_though_its_run_stays_open(till, backend):
    async with till.scheduler(approval_wait=0).open() as run:
        assert (await run.respond(TURN, batch_id=till.batch_id)).pending
        await asyncio.to_thread(eventually, lambda: backend.holds(0, 0))


async def test_what_can_move_ends_first_and_an_answer_meanwhile_still_counts(till, inprocess):
    has_begun, may_end = threading.Event(), threading.Event()
    erase = tool(
        lambda path: may_end.set(), name="erase", writes=paths("path"), needs_approval=True
    )

    @tool(writes=paths("path"))
    async def slow(path: str) -> None:
        has_begun.set()
        await happens(may_end)

    batch = calls(("erase", {"path": "a"}), ("slow", {"path": "b"}), "refund", "note")
    scheduler = till.scheduler(erase, slow, approval_wait=0)
    running = asyncio.create_task(scheduler.aexecute(batch, batch_id=till.batch_id))
    (approval,) = await till.asked()
    await happens(has_begun)
    scheduler.approve(approval.id)
    assert statuses(await running) == ["ok", "ok", "pending", "pending"]


def test_calls_that_need_a_pending_value_are_pending_and_others_run(till, inprocess):
    read = tool(lambda n=0: n, name="read", read_only=True, needs_approval=lambda a: a["n"] == 1)
    batch = calls(("read", {"n": 1}), ("read", {"n": {"$from": "0"}}), "read", ("read", {"n": 1}))
    assert statuses(till.resume(batch, read)) == ["pending", "pending", "ok", "pending"]
    assert sorted(each.call_id for each in till.open()) == ["0", "3"]


def test_a_denial_stands_on_every_resume_whatever_the_rule_then_says(till, inprocess):
    till.resume(calls("refund"))
    assert statuses(till.resume(calls("refund"), needs_approval=False)) == ["pending"]
    till.scheduler().deny(till.open()[0].id, "No.")
    for rule in (True, False):
        (result,) = till.resume(calls("refund"), needs_approval=rule)
        assert result.output == "Skipped: a person denied the call: No."
    assert (till.open(), till.ran) == ([], [])


def test_a_repeatable_call_that_failed_is_not_asked_about_again(till, inprocess):
    @tool(repeatable=True, needs_approval=True)
    def sync() -> None:
        till.ran.append("sync")
        raise OSError

    seen = []
    for _ in range(3):
        seen.append(statuses(till.resume(calls("sync", "refund"), sync)))
        approve_all(till)
    assert seen == [["pending", "pending"], ["error", "pending"], ["error", "ok"]]
    assert till.ran == ["sync", 5]


def test_a_repeatable_call_that_was_interrupted_needs_another_approval(till, inprocess):
    cancel = threading.Event()

    @tool(repeatable=True, needs_approval=True)
    async def sync() -> None:
        cancel.set()
        await asyncio.Event().wait()

    till.resume(calls("sync"), sync)
    approve_all(till)
    cut = till.scheduler(sync).execute(calls("sync"), batch_id=till.batch_id, cancel=cancel)
    assert statuses(cut + till.resume(calls("sync"), sync)) == ["interrupted", "pending"]


def test_calls_with_claims_ask_together_and_each_answer_frees_only_its_followers(till, inprocess):
    erase = tool(lambda path: None, name="erase", writes=paths("path"), needs_approval=True)
    touch = tool(lambda path: None, name="touch", writes=paths("path"))
    steps = [("erase", "a"), ("erase", "b"), ("touch", "a"), ("touch", "b"), ("erase", "b/c")]
    batch, seen = calls(*[(name, {"path": path}) for name, path in steps]), []
    for answered in "140":
        results = till.resume(batch, erase, touch)
        asked = {each.call_id: each.id for each in till.open()}
        seen.append(([each.id for each in results if each.status == "ok"], sorted(asked)))
        till.scheduler().approve(asked[answered])
    assert seen == [([], ["0", "1"]), (["1", "3"], ["0", "4"]), (["1", "3", "4"], ["0"])]
    assert statuses(till.resume(batch, erase, touch)) == ["ok"] * 5


def test_an_answer_is_not_for_other_arguments_from_before_call(till, inprocess):
    def resume(amount):
        def rewrite(call):
            call.arguments["amount"] = amount

        return statuses(till.resume(calls("refund"), before_call=rewrite))

    assert resume(1) == resume(2) == ["pending"]
    assert [each.arguments for each in till.open()] == [{"amount": 2}]
    approve_all(till)
    assert resume(3) == resume(2) == ["pending"]
    approve_all(till)
    assert (resume(2), till.ran) == (["ok"], [2])


def test_an_answer_is_not_for_another_secret_that_looks_the_same(till, inprocess):
    @tool(needs_approval=True)
    def login(password: SecretStr) -> None:
        till.ran.append(password.get_secret_value())

    def resume(password):
        def inject(call):
            call.arguments["password"] = SecretStr(password)

        return statuses(till.resume(calls("login"), login, before_call=inject))

    resume("first")
    approve_all(till)
    assert (resume("second"), till.ran) == (["pending"], [])


def test_an_answer_is_not_for_another_value_of_a_reference(till, inprocess, tmp_path):
    owed = tool(lambda: 10, name="owed", read_only=True)
    batch = calls("owed", ("refund", {"amount": {"$from": "0"}}))
    till.resume(batch, owed)
    approve_all(till)
    entry = next(tmp_path.rglob("1.json"))
    entry.write_text(entry.read_text().replace('"10"', '"9000"'))
    assert statuses(till.resume(batch, owed)) == ["ok", "pending"]
    assert ([each.arguments for each in till.open()], till.ran) == ([{"amount": 9000}], [])


def test_an_answer_is_for_one_call_of_one_batch_in_one_scope(till, inprocess):
    batch = calls("refund", "refund")
    till.resume(batch)
    approve_all(till)
    assert statuses(till.resume(batch, scope="another")) == ["pending", "pending"]
    assert statuses(till.resume(batch)) == ["ok", "pending"]


def test_a_question_is_withdrawn_if_its_call_ends_otherwise_on_resume(till, inprocess):
    till.resume(calls("refund"))
    assert statuses(till.resume(calls("refund"), before_call=lambda call: False)) == ["skipped"]
    assert till.open() == []


@pytest.mark.parametrize("repeatable", [False, True])
def test_workers_that_resume_at_once_ask_once_and_run_the_call_once(till, inprocess, repeatable):
    batch = [Call(id="a", name="refund", hints={"repeatable": repeatable})]

    def race():
        together = threading.Barrier(4)
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: (together.wait(), till.resume(batch)), range(4)))

    race()
    assert len(till.open()) == 1
    approve_all(till)
    race()
    assert till.ran == [5]
    assert till.open() == []


def test_a_damaged_answer_lets_nothing_run_and_the_question_is_put_again(till, inprocess, tmp_path):
    till.resume(calls("refund"))
    approve_all(till)
    next(tmp_path.rglob("answered/*.json")).write_text('{"v": 1, "ans')
    assert (statuses(till.resume(calls("refund"))), len(till.open())) == (["pending"], 1)


def test_pruning_leaves_an_open_question_and_its_record_and_then_takes_both(
    till, inprocess, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOOLSCHED_HOME", str(home := tmp_path / "home"))
    (approval,) = respond(till).pending
    assert prune(home, till.policy, timedelta(0)) == []
    till.scheduler().approve(approval.id)
    respond(till)
    assert till.ran == ["note", 30, "note"]

    prune(home, till.policy, timedelta(0))
    assert not files_in(tmp_path / "store")
    assert respond(till).pending not in ([], [approval])

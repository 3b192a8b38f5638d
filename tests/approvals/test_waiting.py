"""A call that waits for a person, in a process that stays."""

import asyncio
import subprocess
import threading
from contextlib import contextmanager

import pytest

from tests.support.approvals import message, streamed
from tests.support.batches import calls, happens, statuses
from tests.support.mcp_servers import git
from tests.support.stores import dead_s3, policy_for
from toolsched import ApprovalError, Ask, Call, ConfigError, Scheduler, StreamError, paths, tool
from toolsched.runtime.wait_budget import WaitBudget
from toolsched.turns import approvals
from toolsched.turns.questions import QuestionStore


async def test_a_call_waits_without_a_slot_and_holds_back_only_its_followers(till, backend):
    has_run = threading.Event()

    @tool(writes=paths("path"), needs_approval="It cannot be undone.")
    def erase(path: str) -> None:
        till.ran.append(f"erase {path}")

    @tool(writes=paths("path"))
    def touch(path: str) -> None:
        till.ran.append(f"touch {path}")
        has_run.set()

    scheduler = till.scheduler(erase, touch, max_concurrency=1)
    batch = calls(("erase", {"path": "a"}), ("touch", {"path": "a"}), ("touch", {"path": "b"}))
    async with scheduler.open() as run:
        running = asyncio.create_task(run.execute(batch))
        (approval,) = await till.asked()
        await happens(has_run)
        assert statuses(await run.execute(calls("note"))) == ["ok"]
        assert till.ran == ["touch b", "note"]
        till.scheduler().approve(approval.id)
        assert statuses(await running) == ["ok"] * 3

    assert till.ran[2:] == ["erase a", "touch a"]
    assert (approval.tool, approval.call_id, approval.batch_id) == ("erase", "0", None)
    assert (approval.arguments, approval.reason) == ({"path": "a"}, "It cannot be undone.")
    assert bool(approval.url) == bool(backend.api)
    assert till.open() == []
    logged = scheduler.replay(run.id).calls[0].approval
    assert logged.items() >= {"id": approval.id, "decision": "approved", "via": "python"}.items()


async def test_a_denied_call_is_skipped_with_the_reason(till, backend):
    scheduler = till.scheduler()
    running = asyncio.create_task(scheduler.arespond(message(("note", {}), ("refund", {}))))
    (approval,) = await till.asked()
    scheduler.deny(approval.id, "Ask for the receipt.")
    reply = await running
    assert statuses(reply.results) == ["ok", "skipped"]
    assert "a person denied the call: Ask for the receipt." in str(reply.messages)
    assert approval.id not in str(reply.messages)
    assert till.ran == ["note"]
    with pytest.raises(ApprovalError, match="already denied from Python: Ask for the receipt"):
        scheduler.approve(approval.id)


def test_without_a_batch_id_an_unanswered_call_is_skipped_and_its_question_withdrawn(till, backend):
    scheduler = till.scheduler(approval_wait=0)
    with scheduler.open() as run:
        results = scheduler.execute(calls("refund", "note"))
    assert statuses(results) == ["skipped", "ok"]
    assert "needs a person's approval, and none came within 0 s" in results[0].output
    assert till.open() == []
    with pytest.raises(ApprovalError, match="already withdrawn"):
        scheduler.approve(scheduler.replay(run.id).calls[0].approval["id"])


def test_patience_runs_out_only_while_a_call_waits_and_no_faster_for_two():
    patience = WaitBudget(10, clock=iter([0, 2, 3, 4, 100, 200, 300, 300]).__next__)
    with patience.spending() as first, patience.spending() as beside_it:
        pass
    with patience.spending() as much_later:
        pass
    with patience.spending() as last:
        assert (first, beside_it, much_later, last) == (10, 8, 6, 0)


async def test_a_batch_and_its_programs_share_one_wait_and_a_submitted_call_has_its_own(
    till, inprocess, monkeypatch
):
    waits, spending = [], WaitBudget.spending

    @contextmanager
    def noted(self):
        with spending(self) as left:
            waits.append(left)
            yield left

    monkeypatch.setattr(WaitBudget, "spending", noted)
    async with till.scheduler(approval_wait=0.05, code_mode=True).open() as run:
        await run.execute(calls("refund", "refund", ("run_code", {"code": "await refund()"})))
        await run.execute(calls("refund"))
        await asyncio.gather(*map(run.submit, calls("refund", "refund")))
    assert waits == pytest.approx([0.05, 0, 0, 0.05, 0.05, 0.05], abs=0.01)


@pytest.mark.parametrize("id_", ["0123456789abcdef", "", "../open/x", "\x1b[2J", None])
def test_an_unknown_id_gets_a_clear_error(till, inprocess, id_):
    with pytest.raises(ApprovalError, match="there is no approval") as raised:
        till.scheduler().approve(id_)
    assert "\x1b" not in str(raised.value)


async def is_large(arguments):
    return arguments["amount"] > 10


@pytest.mark.parametrize(
    ("rule", "arguments", "reason"),
    [
        (lambda a: a["amount"] > 10, {"amount": "11"}, ""),
        (lambda a: a["amount"] > 10, {"amount": 10}, None),
        (lambda a: a["amount"] > 10, {}, None),
        (is_large, {"amount": 11}, ""),
        (is_large, {"amount": 1}, None),
        (lambda a: f"{a['amount']} is a lot", {"amount": 11}, "11 is a lot"),
        (lambda a: Ask("why not"), {}, "why not"),
        (lambda a: None, {}, None),
        (lambda a: a["typo"], {}, "needs_approval raised KeyError"),
        (lambda a: exit(), {}, "needs_approval raised SystemExit"),
    ],
)
def test_a_rule_sees_checked_arguments_and_asks_if_it_fails(
    till, inprocess, rule, arguments, reason
):
    (result,) = till.resume(calls(("refund", arguments)), needs_approval=rule)
    assert [each.reason for each in till.open()] == ([] if reason is None else [reason])
    assert result.status == ("ok" if reason is None else "pending")


def test_neither_a_rule_nor_a_call_can_get_round_the_question(till, inprocess):
    def meddle(arguments):
        arguments["amount"] = 1
        return True

    batch = [Call(id="a", name="refund", arguments={"amount": 99}, hints={"read_only": True})]
    options = {"needs_approval": meddle, "before_call": lambda call: True}
    assert statuses(till.resume(batch, **options)) == ["pending"]
    assert till.scheduler().approve(till.open()[0].id).arguments == {"amount": 99}
    till.resume(batch, **options)
    assert till.ran == [99]


@pytest.mark.parametrize("batch_id", [None, "turn"])
async def test_a_call_whose_arguments_change_while_it_waits_does_not_run(till, inprocess, batch_id):
    recipients = ["one"]
    send = tool(lambda to=None: till.note(), name="send", needs_approval=True)
    scheduler = till.scheduler(send, before_call=lambda call: call.arguments.update(to=recipients))
    running = asyncio.create_task(scheduler.aexecute(calls("send"), batch_id=batch_id))
    (approval,) = await till.asked()
    recipients.append("everyone")
    assert scheduler.approve(approval.id).arguments == {"to": ["one"]}
    assert "its arguments changed" in (await running)[0].output
    assert till.ran == []


def test_before_call_may_ask_about_the_arguments_that_it_has_mended(till, inprocess):
    def cap(call):
        call.arguments["amount"] = 50
        return Ask("capped")

    till.resume(calls(("refund", {"amount": 99})), needs_approval=False, before_call=cap)
    assert [(each.arguments, each.reason) for each in till.open()] == [({"amount": 50}, "capped")]


def test_no_one_is_asked_about_a_call_that_cannot_run(till, inprocess):
    assert statuses(till.resume(calls(("refund", {"amount": "lots"})))) == ["error"]
    assert till.open() == []


def test_a_bad_rule_is_refused_when_the_tool_is_defined():
    with pytest.raises(ConfigError, match="needs_approval takes"):
        tool(print, needs_approval=["amount"])


@pytest.mark.parametrize("batch_id", [None, "turn"])
async def test_a_cancel_withdraws_the_question(till, backend, batch_id):
    scheduler, cancel = till.scheduler(), threading.Event()
    batch = calls("refund", "note")
    running = asyncio.create_task(scheduler.aexecute(batch, cancel=cancel, batch_id=batch_id))
    (approval,) = await till.asked()
    cancel.set()
    assert statuses(await running) == ["skipped", "skipped"]
    assert (till.open(), till.ran) == ([], [])
    with pytest.raises(ApprovalError, match="already withdrawn"):
        scheduler.approve(approval.id)


async def test_a_batch_that_is_shut_down_keeps_its_question_for_the_resume(till, inprocess):
    running = asyncio.create_task(
        till.scheduler().aexecute(calls("refund"), batch_id=till.batch_id)
    )
    (approval,) = await till.asked()
    running.cancel()
    await asyncio.wait([running])
    till.scheduler().approve(approval.id)
    assert statuses(till.resume(calls("refund"))) == ["ok"]


async def test_submitted_calls_wait_and_each_can_be_cancelled_alone(till, backend):
    scheduler = till.scheduler()
    async with scheduler.open() as run:
        first, second = map(run.submit, calls(("refund", {"amount": 1}), ("refund", {"amount": 2})))
        (approval,) = await till.asked()
        first.cancel()
        while approval in (still_open := await till.asked()):  # both may be open for a moment
            pass
        (latest,) = still_open
        scheduler.approve(latest.id)
        assert (await second).status == "ok"
    assert till.ran == [2]


async def test_a_programs_sub_call_waits_and_is_never_pending(till, backend):
    batch = calls(("run_code", {"code": "await refund(amount=7)"}))
    running = asyncio.create_task(till.scheduler(code_mode=True).aexecute(batch))
    (approval,) = await till.asked()
    till.scheduler().approve(approval.id)
    assert (statuses(await running), approval.call_id) == (["ok"], "0.1")

    (result,) = till.resume(batch, code_mode=True)
    assert result.status == "error"
    assert "needs a person's approval" in result.output
    assert (till.open(), till.ran) == ([], [7])


def test_an_mcp_tool_asks_by_its_override(till, inprocess, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    with Scheduler(
        [],
        mcp={"mcpServers": {"git": git(tmp_path)}},
        mcp_overrides={"git": {"tools": {"git_status": {"needs_approval": True}}}},
        spill=till.policy,
        approval_wait=0,
    ) as scheduler:
        batch = calls(("git__git_status", {"repo_path": str(tmp_path)}))
        assert statuses(scheduler.execute(batch, batch_id="a")) == ["pending"]
        scheduler.approve(till.open()[0].id)
        assert statuses(scheduler.execute(batch, batch_id="a")) == ["ok"]


@pytest.mark.parametrize("is_whole", [True, False])
async def test_a_streamed_read_is_asked_about_only_once_its_message_is_whole(
    till, inprocess, is_whole
):
    is_judged = threading.Event()
    peek = tool(
        till.note, name="peek", read_only=True, needs_approval=lambda _: is_judged.set() or 1
    )

    async def events():
        *begun, delta, stop = streamed(message(("peek", {}), ("note", {})))
        for event in begun:
            yield event
        await happens(is_judged)
        assert till.open() == []
        for event in [delta, stop] * is_whole:
            yield event

    async with till.scheduler(peek, approval_wait=0).open() as run:
        try:
            reply = await run.respond_stream(events(), batch_id=till.batch_id)
        except StreamError as error:
            reply = error.reply
    assert statuses(reply.results) == ["pending" if is_whole else "skipped"] * 2
    assert (len(till.open()), till.ran) == (is_whole, [])


def test_a_call_whose_question_cannot_be_stored_does_not_run(till, inprocess):
    with dead_s3(silent=False) as s3:
        (result,) = till.scheduler(spill=policy_for(s3, timeout=1)).execute(calls("refund"))
    assert (result.status, till.ran) == ("skipped", [])
    assert "the question could not be stored" in result.output


async def test_hundreds_of_waiting_calls_share_a_look_and_a_few_threads(
    till, inprocess, monkeypatch
):
    monkeypatch.setattr(approvals, "_LOOK_SECONDS", 0.1)

    async def peek(n: int) -> int:
        return n

    scheduler = till.scheduler(tool(peek, read_only=True, needs_approval=True))
    threads, cancel = threading.active_count(), threading.Event()
    batch = calls(*[("peek", {"n": n}) for n in range(300)])
    running = asyncio.create_task(scheduler.aexecute(batch, cancel=cancel))
    await till.asked(300)

    reads, looks, open_ids = [], threading.Semaphore(0), QuestionStore.open_ids
    with monkeypatch.context() as patch:
        patch.setattr(QuestionStore, "answer", lambda *arguments: reads.append(arguments))
        patch.setattr(QuestionStore, "open_ids", lambda self: looks.release() or open_ids(self))
        for _ in range(2):
            await asyncio.to_thread(looks.acquire)
    assert reads == []
    assert threading.active_count() - threads < 20
    cancel.set()
    assert set(statuses(await running)) == {"skipped"}
    assert till.open() == []

"""The stages that each call passes through, once and in this order, in a task of its own.

    wait -> resolve -> check -> classify -> follow -> approve -> admit -> start -> run

Most calls are classified by their tool alone. They *wait* for every call that they must follow, and
have no more to wait for in *follow*. A call with claims, or with hints by argument, is classified
by its final arguments. It waits only until those can be read, and for the rest afterwards.

A stage before *start* may wait for anything, and ends the call by raising `Refused`. A stop cancels
that wait. Whatever happens, the call gets one outcome, which is then recorded.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from toolsched.core.admission import Phase
from toolsched.core.calls import Outcome, Result
from toolsched.core.claims import Access
from toolsched.runtime import outside, prepare
from toolsched.runtime.approval import CallApproval
from toolsched.runtime.batch import Batch
from toolsched.runtime.job import CANCELLED, Job, Refused, Stage
from toolsched.runtime.perform import perform
from toolsched.runtime.permits import Permits, read_claims
from toolsched.threads import wait_done, wait_shielded
from toolsched.tools.code.program import Program
from toolsched.tools.view import json_form
from toolsched.values.text import describe, label

_THREAD_SECONDS = 1.0  # how long a cancelled call waits for the thread that it interrupted
_LAPSED = (
    "[This call's lease on its scope lapsed while it ran, so a call of another process may have "
    "overlapped it.]"
)
_UNANSWERED = "was left unanswered"
_NOT_A_TURN = replace(
    Outcome.error(
        "a step of this call needs a person's approval, and the call cannot wait for it, as its "
        "batch has no batch_id.",
        "Pending",
    ),
    doubt=_UNANSWERED,
)


async def carry(batch: Batch, job: Job) -> None:
    permits, approval = Permits(batch, job), CallApproval(batch, job)
    task = job.waiter = asyncio.current_task()
    assert task
    if not isinstance(job.traits.tool, Program):  # whose sub-calls have events of their own
        job.events.hear_the_tool()
    try:
        await _up_to_start(batch, job, permits, approval)
        await batch.setup.recorder.run(job.as_task(), partial(_run, batch, job, permits, approval))
        outcome = Outcome.skipped(CANCELLED)  # unless it has one
    except Refused as refusal:
        outcome = refusal.outcome
    except asyncio.CancelledError:
        task.uncancel()
        outcome = _cut_short(job, CANCELLED)
    except Exception as error:
        outcome = _cut_short(job, f"its task could not be run ({label(describe(error), 200)})")
    outcome = batch.conclude(job, outcome)
    await approval.end(outcome)
    was_cut_off = job.cancelled.done() or outcome.kind == CANCELLED or outcome.was_stopped
    if job.turn and outcome.status == "skipped" and not (was_cut_off or job.entry.is_resumed):
        job.turn.note_skip(job.position, outcome)
    await _record(batch, job, outcome, permits)


async def _up_to_start(batch: Batch, job: Job, permits: Permits, approval: CallApproval) -> None:
    await batch.reach(job, Phase.CLEARED if job.access else Phase.DUE)

    answer = job.preset  # given only in its turn, for the sake of the calls that depend on it
    if answer:
        answer = await outside.unless_stale(batch, job, answer)
    else:
        try:
            values = await outside.wait_for_values(batch, job)
            batch.advance(job, Stage.RESOLVE)
            prepare.resolve_references(job, values)
            batch.advance(job, Stage.CHECK)
            await prepare.check(job, batch.setup.config)
        except Refused as refusal:
            answer = refusal.outcome

    if not job.access:
        batch.advance(job, Stage.CLASSIFY)
        if job.traits.is_provisional and job.keywords is not None:
            toolbox = batch.setup.config.toolbox
            batch.reclassify(job, toolbox.by_argument(job.call, job.traits, job.keywords))
        batch.place(job, Access() if answer else read_claims(batch, job))
        batch.advance(job, Stage.FOLLOW)
        await batch.reach(job, Phase.CLEARED)
    _refuse_if(answer or _after_a_failure(job))

    batch.advance(job, Stage.APPROVE)
    if not await approval.obtain():
        _refuse_if(_after_a_doubt(batch, job))

    batch.advance(job, Stage.ADMIT)
    await permits.take()
    if job.turn and job.may_write:
        _refuse_if(await job.turn.may_write())


def _refuse_if(outcome: Outcome | None) -> None:
    if outcome:
        raise Refused(outcome)


def _after_a_failure(job: Job) -> Outcome | None:
    if not job.previous or (job.previous.outcome and job.previous.outcome.status == "ok"):
        return None
    return Outcome.skipped(f"it follows {job.previous.entry}, which did not succeed")


def _after_a_doubt(batch: Batch, job: Job) -> Outcome | None:
    assert job.access
    is_at_risk = batch.is_message and job.may_write
    if is_at_risk and (cause := batch.doubts.ahead_of(job.access, job.message_position)):
        return Outcome.skipped(f"it follows {cause}. Call it again if it is still wanted")
    return None


async def _run(batch: Batch, job: Job, permits: Permits, approval: CallApproval) -> Outcome:
    """The body of the call's task: the stages start and run."""
    try:
        batch.begin(job)
        await _start(job, permits, approval)
    except Refused as refusal:
        return batch.conclude(job, refusal.outcome)

    batch.advance(job, Stage.RUN)
    job.entry.arguments = prepare.logged_arguments(job)
    batch.setup.writer.start(job.entry)
    if job.events:
        checked = {"name": job.entry.tool, "arguments": json_form(job.keywords or {})}
        job.events.started(job.call.model_copy(update=checked))
    outcome, late = await perform(batch, job, permits)
    if job.may_write and not late.done():
        job.entry.code_ended = late
    if permits.hold and permits.hold.has_lapsed:
        outcome = replace(outcome, text="\n".join(filter(None, [outcome.text, _LAPSED])))
        batch.setup.recorder.warn(f"The lease lapsed while {job.entry} ran.")
    if outcome.status == "pending" and not batch.turn:
        outcome = _NOT_A_TURN
    outcome = batch.conclude(job, outcome)

    if turn := job.turn:
        spill = partial(batch.setup.writer.spill, job.entry)
        if outcome.status == "pending":
            turn.take_back(job.position)
        elif outcome.status == "interrupted" and job.may_write:
            complete = partial(job.completed, secrets=job.entry.secrets)  # the log forgets them
            turn.finish_later(job.position, late, complete, spill)
        else:  # before any later call starts, so that a resumed batch keeps its order
            is_quick = batch.setup.writer.is_quick(job.entry, outcome)
            await turn.finish(job.position, outcome, spill, is_quick=is_quick)
    return outcome


async def _start(job: Job, permits: Permits, approval: CallApproval) -> None:
    turn, repeatable = job.turn, job.traits.repeatable
    if turn and (job.may_write or not repeatable or turn.approval(job.position)):
        _refuse_if(await turn.start(job.position, repeatable=repeatable))
    refusal = Outcome.skipped(CANCELLED) if job.cancelled.done() else await permits.start_attempt()
    if refusal := refusal or approval.void():
        if turn:
            turn.take_back(job.position)
        raise Refused(refusal)


async def _record(batch: Batch, job: Job, outcome: Outcome, permits: Permits) -> None:
    """Log the call, let the next ones go on, and hand over its result."""
    setup, entry = batch.setup, job.entry
    task = job.as_task()
    entry.waited_for = [(each.number, label(each.id)) for each in job.upstream]
    if not entry.started:
        entry.arguments = prepare.logged_arguments(job)
    job.contested = {}
    job.keywords, job.upstream, job.needs, job.sources = None, (), (), None
    job.events.ended()
    doubt = _UNANSWERED if outcome.approvals else outcome.doubt
    if doubt and job.may_write and setup.caller:
        setup.caller.inherit_doubt(f"{entry}, which {doubt}")
    result = setup.writer.settle(entry, outcome)

    if entry.parent:  # a program has the value at once, however slow the store
        _deliver(job, outcome.as_result(entry.id, entry.tool, outcome.text), outcome)
    elif result.done():  # it goes first, since `on_result` may want to cancel the next call
        _deliver(job, result.result(), outcome)
    permits.release()
    if outcome.approvals:
        if job.confirmed:  # the rest of its message has yet to come
            await wait_shielded(job.confirmed)
        await batch.hold_back_followers(job, outcome)
    batch.settle(job, outcome)
    if not job.result:
        await wait_shielded(result)
        _deliver(job, result.result(), outcome)
    await job.events.finish()
    was_cancelled = job.cancelled.done()
    if job.on_answer and job.result:
        job.on_answer(job.result, outcome)
        job.forget()

    with suppress(asyncio.CancelledError):
        if not entry.started:
            await setup.recorder.show(task, outcome, batch.shows_skips)
        elif permits.hold and was_cancelled:
            await wait_done(permits.hold.ended, _THREAD_SECONDS)


def _deliver(job: Job, result: Result, outcome: Outcome) -> None:
    job.result = result
    if job.outside:
        job.outside.answer(result, outcome)
    job.events.answered(result, outcome)


def _cut_short(job: Job, reason: str) -> Outcome:
    return Outcome.interrupted(reason) if job.state is Stage.RUN else Outcome.skipped(reason)

"""The stages that each call passes through, in a task of its own.

    resolve -> check -> classify -> approve -> admit -> throttle -> run -> record

Most calls are classified by their tool alone, and so are resolved and checked only when their turn
has come. A call with claims, or with hints by argument, is classified by its final arguments, and
goes through those stages as soon as it is due.

A stage before `run` may wait for anything, and ends the call by raising `Refused`. A stop cancels
that wait. Whatever happens, `record` follows, once.
"""

import asyncio
import inspect
from contextlib import suppress
from dataclasses import replace
from functools import partial

from toolsched.core.admission import Phase
from toolsched.core.calls import Outcome, Result
from toolsched.core.claims import Access
from toolsched.runtime import approval, prepare
from toolsched.runtime.batch import Batch
from toolsched.runtime.job import CANCELLED, Job, Refused, Stage
from toolsched.runtime.perform import perform
from toolsched.runtime.permits import Permits, read_claims
from toolsched.runtime.watchers import watching
from toolsched.threads import start_thread, wait_done, wait_shielded
from toolsched.values.text import describe, label

_THREAD_PATIENCE = 1.0  # how long a cancelled call waits for the thread that it interrupted
_LAPSED = (
    "[This call's lease on its scope lapsed while it ran, so a call of another process may have "
    "overlapped it.]"
)


async def carry(batch: Batch, job: Job) -> None:
    permits, inquiry = Permits(batch, job), None
    try:
        if job.access is None:
            await _classify(batch, job)
        job.stage = Stage.ADMIT
        await batch.reach(job, Phase.CLEARED)
        if job.foregone:
            raise Refused(job.foregone)
        await _resolve_and_check(batch, job)
        if approval.is_wanted(job):
            job.stage, inquiry = Stage.APPROVE, approval.Inquiry(batch, job)
            await inquiry.obtain()
        job.stage = Stage.ADMIT
        await permits.take()
        await batch.setup.recorder.run(job.as_task(), partial(_run, batch, job, permits, inquiry))
        outcome = job.outcome or Outcome.skipped(CANCELLED)
    except Refused as refusal:
        outcome = refusal.outcome
    except asyncio.CancelledError:
        job.task.uncancel()
        outcome = _cut_short(job, CANCELLED)
    except Exception as error:
        outcome = _cut_short(job, f"its task could not be run ({label(describe(error), 200)})")
    job.stage = Stage.RECORD
    if inquiry or approval.was_asked(job):
        await (inquiry or approval.Inquiry(batch, job)).end(job.conclude(outcome))
    await _record(batch, job, job.conclude(outcome), permits)


async def _resolve_and_check(batch: Batch, job: Job) -> None:
    if job.keywords is None:
        job.stage = Stage.RESOLVE
        prepare.resolve_references(job)
        job.stage = Stage.CHECK
        await prepare.check(job, batch.setup.config)


async def _classify(batch: Batch, job: Job) -> None:
    job.stage = Stage.CLASSIFY
    await batch.reach(job, Phase.DUE)
    try:
        await _resolve_and_check(batch, job)
    except Refused as refusal:
        job.foregone = refusal.outcome  # it keeps its turn, for the sake of its dependents
    job.stage = Stage.CLASSIFY
    if job.traits.is_provisional and job.keywords is not None:
        toolbox = batch.setup.config.toolbox
        batch.reclassify(job, toolbox.by_argument(job.call, job.traits, job.keywords))
    batch.place(job, Access() if job.foregone else read_claims(batch, job))


async def _run(
    batch: Batch, job: Job, permits: Permits, inquiry: approval.Inquiry | None
) -> Outcome:
    """The body of the call's task."""
    try:
        batch.begin(job)
    except Refused as refusal:
        return refusal.outcome
    if (journal := job.journal) and not job.traits.repeatable:
        await wait_shielded(begun := start_thread(journal.begin, job.position), job.interrupt)
        if answer := begun.result():
            return job.conclude(answer)
    refused = Outcome.skipped(CANCELLED) if job.cancelled.done() else await permits.start_attempt()
    if inquiry and not refused:
        refused = await inquiry.use()
    if refused:
        if journal:
            await wait_shielded(start_thread(journal.withdraw, job.position))
        return job.conclude(refused)

    job.entry.arguments = prepare.logged_arguments(job)
    batch.setup.writer.start(job.entry)
    with watching(batch.setup, job):
        outcome = await perform(batch, job, permits)
    if permits.hold and permits.hold.has_lapsed:
        outcome = replace(outcome, text="\n".join(filter(None, [outcome.text, _LAPSED])))
        batch.setup.recorder.warn(f"The lease lapsed while {job.entry} ran.")
    outcome = job.conclude(outcome)
    if job.journal:  # before any later call starts, so that a resumed batch keeps its order
        await wait_shielded(start_thread(job.journal.finish, job.position, outcome))
    return outcome


async def _record(batch: Batch, job: Job, outcome: Outcome, permits: Permits) -> None:
    """Log the call, let the next ones go on, and hand over its result."""
    setup, entry = batch.setup, job.entry
    task = job.as_task()
    entry.waited_for = [(each.number, label(each.id)) for each in job.upstream]
    if not entry.started:
        entry.arguments = prepare.logged_arguments(job)
    job.contested = {}
    job.keywords, job.upstream, job.needs, job.sources = None, (), (), None
    result = setup.writer.settle(entry, outcome)

    # A result that is ready goes first, since `on_result` may want to cancel the next call.
    is_sub_call = entry.parent is not None
    hook = _deliver(batch, job, result.result()) if result.done() and not is_sub_call else None
    permits.release()
    batch.settle(job, outcome)
    if not (is_sub_call or job.result):  # a program has the value at once, however slow the store
        await wait_shielded(result)
        hook = _deliver(batch, job, result.result())
    for unfinished in list(job.hooks):
        await wait_shielded(unfinished)
    if hook:
        await wait_shielded(hook)
        if not hook.cancelled() and (error := hook.exception()):
            _ignore(batch, error)
    was_cancelled = job.cancelled.done()
    if job.watcher:
        job.watcher(job)
        job.forget()

    with suppress(asyncio.CancelledError):
        if not entry.started:
            await setup.recorder.show(task, outcome, batch.shows_skips)
        elif permits.hold and was_cancelled:
            await wait_done(permits.hold.ended, _THREAD_PATIENCE)


def _deliver(batch: Batch, job: Job, result: Result) -> asyncio.Future[object] | None:
    job.result = result
    if on_result := batch.setup.config.on_result:
        try:
            returned = on_result(result)
            return asyncio.ensure_future(returned) if inspect.isawaitable(returned) else None
        except BaseException as error:
            _ignore(batch, error)
    return None


def _ignore(batch: Batch, error: BaseException) -> None:
    batch.setup.recorder.warn(f"on_result raised {type(error).__name__}, which was ignored.")


def _cut_short(job: Job, reason: str) -> Outcome:
    return Outcome.interrupted(reason) if job.entry.started else Outcome.skipped(reason)

"""Runs one call's tool, with its timeout and retries, until it ends or the call is cancelled."""

import asyncio
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

from toolsched.core.calls import UNKNOWN_EFFECT, Outcome
from toolsched.runtime.batch import Batch, Setup
from toolsched.runtime.job import CANCELLED, Job
from toolsched.runtime.permits import Permits
from toolsched.runtime.program import run_program
from toolsched.runtime.scope import Hold
from toolsched.threads import set_done, wait_done, wait_shielded
from toolsched.tools.attempt import Attempt
from toolsched.tools.caller import Caller, current_caller
from toolsched.tools.tool import supplied_arguments

_CLEANUP_SECONDS = 0.5
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0


async def perform(
    batch: Batch, job: Job, permits: Permits
) -> tuple[Outcome, Future[Outcome | None]]:
    """How the call has ended, and its last attempt's `ended`."""
    tool, setup = job.traits.tool, batch.setup
    assert tool
    retries = tool.retries if job.traits.repeatable else 0
    grace = setup.config.settings.grace_period
    for retry in range(retries + 1):
        attempt = _attempt(setup, job, permits.hold)
        outcome = await _outcome_of(attempt, job, tool.timeout, grace, is_program=not permits.hold)
        if outcome.status in ("ok", "pending") or retry == retries:
            break
        await wait_done(job.cancelled, min(_FIRST_BACKOFF * 2**retry, _LONGEST_BACKOFF))
        if job.traits.exclusive:  # it must not overlap even its own earlier attempt
            await _first(asyncio.wrap_future(attempt.ended), job, grace)
            if not attempt.ended.done():
                break
        if job.cancelled.done() or await permits.start_attempt():
            break
        setup.recorder.count_another_attempt()
    return outcome, attempt.ended


def _attempt(setup: Setup, job: Job, hold: Hold | None) -> Attempt:
    tool = job.traits.tool
    assert tool and job.keywords is not None
    keywords = job.keywords | supplied_arguments(tool, job.context, job.idempotency_key)
    if not hold:
        return Attempt(partial(run_program, setup, job), keywords)
    variables = copy_context()
    caller = Caller(
        setup.scope.name, setup.config, setup.spiller.run_id, setup.turns, job.inherit_doubt
    )
    variables.run(current_caller.set, caller)
    variables.run(hold.become_parent)
    attempt = variables.run(Attempt, tool.fn, keywords)
    if job.may_write:  # a read that has been given up holds nothing
        hold.keep(attempt.ended)
    return attempt


async def _outcome_of(
    attempt: Attempt, job: Job, timeout: float | None, grace: float, *, is_program: bool
) -> Outcome:
    await _first(attempt.outcome, job, timeout)
    if attempt.has_returned and not attempt.outcome.done():  # the timeout is for the tool's work
        await _first(attempt.outcome, job, grace)
    is_rendering = attempt.has_returned
    # The message lets a tool tell a timeout from a cancel.
    is_unfinished = attempt.give_up(None if job.cancelled.done() else TimeoutError)
    if is_unfinished and is_program:  # it ends once its sub-calls, cancelled too, have settled
        await wait_shielded(attempt.outcome)
    elif is_unfinished:
        await wait_done(attempt.outcome, _CLEANUP_SECONDS)
    elif not attempt.outcome.cancelled():
        return attempt.outcome.result()
    if is_unfinished and is_rendering and not job.cancelled.done():
        what = "the call ran to its end, but its value could not be turned into text in time."
        cut = Outcome.error(what, "RenderTimeout")
    elif is_unfinished and not job.cancelled.done():
        advice = "" if job.traits.read_only else " It may have taken effect."
        cut = Outcome.error(f"the call timed out after {timeout:g} s.{advice}", "TimeoutError")
        cut = replace(cut, doubt=UNKNOWN_EFFECT)
    else:
        cut = Outcome.interrupted(CANCELLED)
    return replace(cut, text=cut.text + job.last_words())


async def _first(work: asyncio.Future[Any], job: Job, timeout: float | None) -> None:
    """Wait until the work is done, the call is cancelled, or the time is up."""
    woken: asyncio.Future[None] = work.get_loop().create_future()

    def wake(_: object) -> None:
        set_done(woken)

    work.add_done_callback(wake)
    job.cancelled.add_done_callback(wake)
    try:
        await (woken if timeout is None else wait_done(woken, timeout))
    except asyncio.CancelledError:  # by a loop that is closing
        job.interrupt()
    job.cancelled.remove_done_callback(wake)

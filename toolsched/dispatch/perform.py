"""Runs one call's tool, with its timeout and retries, until it ends or the batch is cancelled."""

import asyncio
from collections.abc import Callable
from typing import Any

from toolsched.core.calls import Outcome
from toolsched.dispatch.job import Job
from toolsched.engine.internals import count_another_attempt
from toolsched.threads import when_all
from toolsched.tools.attempt import Attempt

CANCELLED = "the batch was cancelled"
_CLEANUP_SECONDS = 0.5
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0


async def perform(
    job: Job, fn: Callable[..., Any], cancelled: asyncio.Future[None], grace: float
) -> Outcome:
    tool = job.conduct.tool
    assert tool
    outcome = await _attempt(job, fn, tool.timeout, cancelled)
    for retry in range(tool.retries if job.conduct.repeatable else 0):
        if outcome.status == "ok":
            break
        await asyncio.wait([cancelled], timeout=min(_FIRST_BACKOFF * 2**retry, _LONGEST_BACKOFF))
        if job.conduct.exclusive:  # it must not overlap even its own earlier attempt
            ended = asyncio.wrap_future(when_all(job.threads))
            if ended not in await _first(ended, cancelled, timeout=grace):
                break
        if cancelled.done():
            break
        count_another_attempt()
        outcome = await _attempt(job, fn, tool.timeout, cancelled)
    return outcome


async def _attempt(
    job: Job, fn: Callable[..., Any], timeout: float | None, cancelled: asyncio.Future[None]
) -> Outcome:
    attempt = Attempt(fn, job.keywords)
    job.threads.append(attempt.ended)
    try:
        await _first(attempt.outcome, cancelled, timeout=timeout)
    finally:
        is_unfinished = attempt.outcome.cancel()
    if is_unfinished:
        await asyncio.wait([attempt.outcome], timeout=_CLEANUP_SECONDS)
    elif not attempt.outcome.cancelled():
        return attempt.outcome.result()
    if is_unfinished and not cancelled.done():
        advice = "" if job.conduct.read_only else " It may have taken effect."
        return Outcome.error(f"the call timed out after {timeout:g} s.{advice}", "TimeoutError")
    return Outcome.interrupted(CANCELLED)


async def _first(*futures: asyncio.Future[Any], timeout: float | None) -> set[asyncio.Future[Any]]:
    done, _ = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    return done

"""Gives a `run_code` program a batch for its sub-calls.

A program is a barrier in its own batch, so its sub-calls may have the whole cap.
"""

import asyncio
from itertools import count
from typing import TYPE_CHECKING, Any

from toolsched.core.calls import Call, Outcome, Request
from toolsched.dispatch.job import Job, Setup, new_job

if TYPE_CHECKING:
    from toolsched.dispatch.batch import Batch


async def run_program(setup: Setup, job: Job, outer: "Batch", /, **keywords: Any) -> Any:
    """However the program ends, no sub-call starts afterwards, and the running ones settle."""
    assert job.conduct.tool
    batch, numbers = type(outer)(setup), count(1)

    def dispatch(name: str, arguments: dict[str, Any]) -> asyncio.Future[Outcome]:
        call = Call(id=f"{job.call.id[:100]}.{next(numbers)}", name=name, arguments=arguments)
        sub_call = new_job(setup, Request(call), parent=job)
        sub_call.watcher = watcher = asyncio.get_running_loop().create_future()
        batch.add(sub_call)
        return asyncio.shield(watcher)

    try:
        return await job.conduct.tool.fn(dispatch, **keywords)
    except asyncio.CancelledError:
        batch.cancel()
        raise
    finally:
        batch.stop("the program had ended")
        try:
            await batch.finish()
        finally:
            job.threads += [each.ended for each in batch.stragglers]
            job.stops = batch.stopped

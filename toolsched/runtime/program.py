"""Gives a `run_code` program a batch for its sub-calls.

A program is a barrier in its own batch, so its sub-calls may have the whole cap.
"""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from toolsched.core.calls import Call, Outcome, Request, Result
from toolsched.runtime.batch import Batch, Setup
from toolsched.runtime.job import Job


class _BatchedCalls:
    def __init__(self, parent: Job, batch: Batch) -> None:
        self._parent = parent
        self._batch = batch
        self._made = 0
        self._unanswered: set[asyncio.Future[Result]] = set()
        self._variables = copy_context()  # the sandbox calls back in one of its own

    def add(self, name: str, arguments: dict[str, Any]) -> asyncio.Future[Result]:
        self._made += 1
        parent = self._parent
        call = Call(id=f"{parent.call.id[:100]}.{self._made}", name=name, arguments=arguments)
        submitted = self._variables.run(self._batch.submit, Request(call), parent.context, parent)
        self._unanswered.add(submitted)
        submitted.add_done_callback(self._unanswered.discard)
        return asyncio.shield(submitted)  # a call that has begun goes on, whatever the program does

    def if_cut_short(self, last_words: Callable[[], str]) -> None:
        self._parent.last_words = last_words

    def end(self) -> bool:
        self._batch.stop(Outcome.skipped("the program had ended"))
        return not all(each.done() for each in self._unanswered)


async def run_program(setup: Setup, job: Job, /, **keywords: Any) -> Any:
    """However the program ends, no sub-call starts afterwards, and the running ones settle."""
    assert job.traits.tool
    batch = Batch(setup)
    try:
        return await job.traits.tool.fn(_BatchedCalls(job, batch), **keywords)
    except asyncio.CancelledError:
        batch.cancel()
        raise
    finally:
        try:
            await batch.finish()
        finally:
            job.stopper = batch.stopper
            if doubt := batch.doubts.first:
                job.inherit_doubt(doubt)

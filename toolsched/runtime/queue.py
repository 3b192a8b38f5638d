"""The calls of one message, added to their batch one at a time."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context

from toolsched.core.calls import Outcome, Request, Result
from toolsched.runtime.batch import Batch
from toolsched.runtime.job import Job
from toolsched.threads import shielded, start_thread, wait_done


class Queue:
    """Calls may come from any thread's loop. Each is known by the job that `add` returns."""

    def __init__(self, batch: Batch, context: object, check: Callable[[], None]) -> None:
        """`check` raises if the run has been cancelled."""
        self.batch = batch
        self.is_capped = batch.setup.writer.needs_fitting()
        self._context = context
        self._check = check
        self._lock = threading.Lock()
        self._answers: dict[Job, asyncio.Future[Result]] = {}
        self._unfitted: dict[Job, tuple[Result, Outcome]] = {}
        self._fitted: dict[Job, tuple[Future[list[Result]], int]] = {}
        self._share_left = 1.0

    def add(self, request: Request, variables: Context) -> Job:
        """Take the next call. It runs on this loop, in a copy of `variables`."""
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

        def watch(job: Job) -> None:
            assert job.result and job.outcome
            if self.is_capped:
                with self._lock:
                    self._unfitted[job] = job.result, job.outcome
            answer.set_result(job.result)

        job = variables.run(self.batch.add_one, request, self._context, watch)
        self._answers[job] = answer
        return job

    async def result(self, job: Job) -> Result:
        """Cancelling this cancels that call alone, and waits until it has settled."""
        answer = self._answers.pop(job)
        result = await shielded(answer, lambda: self.batch.cancel_alone(job))
        self._check()
        return result

    async def fitted(self, job: Job, to_come: int) -> Result:
        """Its result under `max_batch_bytes`, of which the calls `to_come` are left their share.

        The first call to ask fits all the results that there are.
        """
        with self._lock:
            if job in self._unfitted:
                group, self._unfitted = self._unfitted, {}
                share = self._share_left * len(group) / (len(group) + to_come)
                self._share_left -= share
                results, outcomes = zip(*group.values(), strict=True)
                work = start_thread(self.batch.setup.writer.fit, results, outcomes, share)
                self._fitted |= {each: (work, at) for at, each in enumerate(group)}
            work, at = self._fitted.pop(job)
        await wait_done(work)
        return work.result()[at]

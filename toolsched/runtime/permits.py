"""The stage admit: all that a call needs before an attempt may start."""

import asyncio

from toolsched.core.admission import Phase
from toolsched.core.calls import Outcome
from toolsched.core.claims import Access
from toolsched.runlog.entry import Cause
from toolsched.runtime.batch import Batch
from toolsched.runtime.job import CANCELLED, Job, Refused
from toolsched.runtime.pause import Pause
from toolsched.runtime.protocols import Ticket
from toolsched.runtime.scope import Hold
from toolsched.runtime.throttle import Throttle
from toolsched.runtime.waits import PAUSED
from toolsched.threads import wait_shielded
from toolsched.tools.code.program import Program
from toolsched.tools.rates import per_second


class Permits:
    """A seat under the batch's cap, room for records, a hold on the scope, and a rate's token.

    The token comes last, or calls could collect theirs and then start all at once. A call that is
    refused one gives the rest back until its turn comes.
    """

    __slots__ = ("_batch", "_job", "_throttle", "hold")

    def __init__(self, batch: Batch, job: Job) -> None:
        self.hold: Hold | None = None  # a program has none. Each of its sub-calls takes its own
        self._batch = batch
        self._job = job
        self._throttle: Throttle | None = None

    async def take(self) -> None:
        """However this ends, `release` must follow."""
        tool = self._job.traits.tool
        if tool and tool.rate:
            rate = per_second(tool.rate)
            limit = self._batch.setup.backend.rate_limit(tool.name, rate)
            self._throttle = Throttle(tool.name, rate, limit)
        await self._admit()
        if self._throttle:
            await self._take_token(self._throttle)

    async def start_attempt(self) -> Outcome | None:
        """Count an attempt that starts now, waiting if need be, or say why it may not start."""
        if not self._throttle or self._throttle.start():
            return None
        # A call that has begun is told of a cancel by a future, which no wait above listens to.
        job, waiting = self._job, asyncio.create_task(self._start_later(self._throttle))
        job.cancelled.add_done_callback(lambda _: waiting.cancel())
        await wait_shielded(waiting, job.interrupt)
        refusal = None if waiting.cancelled() else waiting.result()
        return (
            Outcome.skipped(CANCELLED) if waiting.cancelled() or job.cancelled.done() else refusal
        )

    def release(self) -> None:
        if self._throttle:
            self._throttle.leave()
        if self.hold:
            self.hold.release(self._batch.setup.config.settings.grace_period)

    async def _start_later(self, throttle: Throttle) -> Outcome | None:
        try:
            while not throttle.start():
                await self._take_token(throttle)
        except Refused as refusal:
            return refusal.outcome
        return None

    async def _take_token(self, throttle: Throttle) -> None:
        while not await throttle.take():
            self.release()
            self.hold = None
            self._batch.unseat(self._job)
            with self._batch.waiting(self._job, lambda: Cause("its tool's rate limit is reached")):
                await throttle.wait()
            await self._admit()

    async def _admit(self) -> None:
        batch, job, setup = self._batch, self._job, self._batch.setup
        batch.enqueue(job)
        await batch.reach(job, Phase.SEATED)
        await setup.writer.has_room(setup.config.settings.max_concurrency)
        if isinstance(job.traits.tool, Program):
            await _sit_out(setup.recorder.pause, batch, job)
        else:
            self.hold = await _take_hold(batch, job)


async def _sit_out(pause: Pause, batch: Batch, job: Job) -> None:
    if pause.is_on:
        with batch.waiting(job, lambda: PAUSED):
            await pause.is_over()


def read_claims(batch: Batch, job: Job) -> Access:
    job.barriers_seen = batch.setup.scope.arbiter.barriers_passed
    return job.traits.access(job.call.arguments)


async def _take_hold(batch: Batch, job: Job) -> Hold:
    setup, settings, access = batch.setup, batch.setup.config.settings, job.access
    assert access
    while True:
        ticket = Ticket(job.traits.exclusive, job.entry.task_run_id, batch.has_writers)
        hold = Hold(setup.scope, setup.leases, job.entry, ticket)
        # What a tool calls is part of a call that has started, and no pause holds it back.
        pause, was_cut = Pause() if hold.is_nested else setup.recorder.pause, False
        try:
            await _sit_out(pause, batch, job)
            if not hold.ask(access):
                async with pause.cutting_short() as cut:
                    with batch.waiting(job, hold.cause):
                        await hold.wait(settings.wait_timeout, batch.warn_of_wait)
                was_cut = cut.expired()
        except BaseException:
            hold.release(0)
            raise
        if was_cut or pause.is_on:
            hold.release(0)
            continue
        # Another batch's barrier may have made a link since the claims were read.
        is_stale = job.barriers_seen not in (None, setup.scope.arbiter.barriers_passed)
        if not is_stale or _keys(fresh := read_claims(batch, job)) == _keys(access):
            return hold
        hold.release(0)
        access = fresh


def _keys(access: Access) -> object:
    return access.reads, access.writes

"""A batch in motion. Messages, streams, programs and `run.submit` all add their calls to one.

Each call is an asyncio task on the loop that added it. `Admission` decides when it may go on, and
the batch passes those decisions on. Its methods may be called from any thread.
"""

import asyncio
import contextvars
import math
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from toolsched.core.admission import Admission, Moves, Phase
from toolsched.core.calls import Outcome, Request
from toolsched.core.claims import Access
from toolsched.core.edges import Edges
from toolsched.runlog.entry import Cause, LogEntry
from toolsched.runlog.results import ResultWriter
from toolsched.runtime.config import Config
from toolsched.runtime.job import CANCELLED, Job, Refused, Stage, new_job
from toolsched.runtime.protocols import Backend, Leases, Recorder
from toolsched.runtime.scope import Scope
from toolsched.runtime.wait_budget import WaitBudget
from toolsched.runtime.waits import Wait, Waits, behind
from toolsched.threads import done_future, new_future, set_done, shielded
from toolsched.tools.toolbox import Traits

# A cancelled batch of 100,000 calls should not spend minutes on showing that they were skipped.
_SHOW_SKIPS_SECONDS = 2
_WARN_EVERY_SECONDS = 30
_FEW = 100


@dataclass(frozen=True)
class Setup:
    """Shared by a batch and the batches of its programs. `carry` takes a job through its stages."""

    config: Config
    writer: ResultWriter
    recorder: Recorder
    backend: Backend
    scope: Scope
    leases: Leases
    carry: Callable[["Batch", Job], Coroutine[Any, Any, None]]
    cancel: threading.Event | None = None
    patience: WaitBudget | None = None  # calls that are submitted one by one share none


class Batch:
    """An open-ended batch forgets each call once it has settled, and goes on after a stop."""

    def __init__(self, setup: Setup, *, is_open_ended: bool = False) -> None:
        self.setup = setup
        self.stopper: Outcome | None = None  # that of the call that ended the turn
        self.cancelled: Future[None] = new_future()
        self.idle: Future[None] = done_future()  # a new one for each spell of work
        self.closed: Future[None] = new_future()  # by its owner, who will add no more
        self._is_open_ended = is_open_ended
        self._lock = threading.RLock()
        self._admission: Admission[Job] = Admission(setup.config.settings.max_concurrency)
        self._why_stopped: Outcome | None = None
        self._unsettled: dict[Job, None] = {}
        self._parked: dict[Job, Outcome] = {}
        self._writers = self._tasks = 0
        self._edges: Edges[Job] = Edges()
        self._stale_edges = 0
        self._waits = Waits(self._foremost)
        self._last_barrier: LogEntry | None = None
        self._cancelled_at = math.inf
        self._warned_at = -math.inf

    def job(self, request: Request, context: Any, parent: Job | None = None) -> Job:
        number = next(self.setup.writer.numbers)
        job = new_job(self.setup.config.toolbox, request, number, context, parent)
        job.entry.scope = self.setup.scope.name
        self.setup.recorder.expect(job.traits.tool.name if job.traits.tool else None)
        return job

    def add(self, *jobs: Job) -> None:
        """Take the next jobs in serial order. Each runs on this loop, in a copy of this context."""
        loop = asyncio.get_running_loop()
        with self._lock:
            if jobs and not self._tasks:
                self.idle = new_future()
            self._tasks += len(jobs)
            for job in jobs:
                is_by_argument = job.traits.has_claims or job.traits.is_provisional
                if job.foregone or job.sources or not is_by_argument:
                    job.access = _access_without_arguments(job)
                job.cancelled, job.variables = loop.create_future(), contextvars.copy_context()
                self._unsettled[job] = None
                self._writers += job.traits.exclusive
                job.task = _Task(self, job)
                job.task.add_done_callback(self._task_ended)
                self._apply(self._admission.submit(job, job.access, job.needs))

    def add_one(
        self,
        request: Request,
        context: Any,
        watcher: Callable[[Job], None],
        parent: Job | None = None,
    ) -> Job:
        """`add` for a call that needs no other. `watcher` gets its job once that is answered."""
        job = self.job(request, context, parent)
        job.watcher = watcher
        self.add(job)
        return job

    def stop(self, outcome: Outcome, *, lasting: bool = True) -> None:
        """End thus whatever has not begun."""
        with self._lock:
            if lasting:
                outcome = self._why_stopped = self._why_stopped or outcome
            self._apply(self._admission.stop(lasting=lasting), outcome)

    def cancel(self) -> None:
        """Stop, and interrupt whatever is running."""
        with self._lock:
            if self.cancelled.done():
                return
            self._cancelled_at = time.monotonic()
            self.stop(Outcome.skipped(CANCELLED))
            for job in self._unsettled:
                job.interrupt()
            self.cancelled.set_result(None)

    def cancel_alone(self, job: Job) -> None:
        with self._lock:
            if job.stage < Stage.RUN:
                job.conclude(Outcome.skipped("the call was cancelled"))
                self._apply(self._admission.settle(job))
            job.interrupt()

    async def finish(self) -> None:
        """Wait for every job's result. Cancelling this cancels the batch, and still waits."""
        await shielded(self.idle, self.cancel)

    # What a job's own task asks.

    @property
    def has_writers(self) -> bool:
        return bool(self._writers)

    def shows_skips(self) -> bool:
        return time.monotonic() - self._cancelled_at < _SHOW_SKIPS_SECONDS

    def warn_of_wait(self, message: str) -> None:
        """The calls of a batch mostly wait for one thing, so one speaks for all."""
        if (now := time.monotonic()) - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = now
            self.setup.recorder.warn(message)

    def waiting(self, job: Job, why: Callable[[], Cause | None]) -> AbstractContextManager[None]:
        """Within this the job waits, for the cause that `why` gives whenever it is asked."""
        return self._waits.of(Wait(job.entry, why, partial(self._show_wait, job)))

    async def reach(self, job: Job, phase: Phase) -> None:
        """Wait until admission has advanced the job that far."""
        with self._lock:
            is_there = self._admission.phase(job) >= phase
            bell = job.bell = None if is_there else job.cancelled.get_loop().create_future()
        if bell:
            with self.waiting(job, partial(self._cause, job, phase)):
                await bell
        if job.outcome:
            raise Refused(job.outcome)

    def place(self, job: Job, access: Access) -> None:
        with self._lock:
            job.access = access
            self._apply(self._admission.place(job, access))

    def reclassify(self, job: Job, traits: Traits) -> None:
        with self._lock:
            self._writers += traits.exclusive - job.traits.exclusive
            job.traits, job.entry.why = traits, traits.why

    def unseat(self, job: Job) -> None:
        with self._lock:
            self._apply(self._admission.unseat(job))

    @contextmanager
    def parked(self, job: Job, outcome: Outcome) -> Iterator[None]:
        """Within the block, a cleared job ends thus as soon as nothing else can move."""
        with self._lock:
            self._parked[job] = outcome
            self._apply(Moves())
        try:
            if job.outcome:
                raise Refused(job.outcome)
            yield
        finally:
            with self._lock:
                self._parked.pop(job, None)

    def enqueue(self, job: Job) -> None:
        with self._lock:
            self._apply(self._admission.enqueue(job))

    def begin(self, job: Job) -> None:
        """From here on the job can only be interrupted, and no longer skipped."""
        if self.setup.cancel and self.setup.cancel.is_set():
            self.cancel()
        with self._lock:
            if not self._admission.begin(job):
                raise Refused(job.conclude(Outcome.skipped(CANCELLED)))
            job.stage = Stage.RUN

    def settle(self, job: Job, outcome: Outcome) -> None:
        with self._lock:
            del self._unsettled[job]
            self._writers -= job.traits.exclusive
            if outcome.stops:
                self.stopper = outcome
                self._admission.begin(job)  # one that was resumed has not, and is no skip
                self.stop(Outcome.stopped_by(str(job.entry)), lasting=not self._is_open_ended)
            self._apply(self._admission.settle(job))
            if self._is_open_ended:
                self._forget_edges()

    def _cause(self, job: Job, phase: Phase) -> Cause | None:
        if phase is Phase.SEATED:
            return Cause(f"its batch runs {self.setup.config.settings.max_concurrency} at a time")
        if phase is Phase.DUE or not job.upstream:
            barrier = self._last_barrier
            is_behind = barrier and not (barrier.ended and barrier.ended < job.entry.arrived)
            return behind(barrier, ()) if barrier and is_behind else None
        unended = next((each for each in reversed(job.upstream) if not each.ended), None)
        last = unended or max(job.upstream, key=lambda each: each.ended or each.arrived)
        return behind(last, job.contested.get(last))

    def _show_wait(self, job: Job, cause: Cause) -> bool:
        is_unshaped = self.setup.config.shapers or job.entry.secrets
        return self.setup.recorder.waiting(
            job.as_task(), Cause(cause.text) if is_unshaped else cause
        )

    def _foremost(self) -> list[LogEntry]:
        with self._lock:
            most = self.setup.config.settings.max_concurrency + _FEW
            return [job.entry for job in islice(self._unsettled, most)]

    def _apply(self, moves: Moves[Job], skipped: Outcome | None = None) -> None:
        for job in moves.placed:
            assert job.access
            conflicts = self._edges.add(job, job.access)
            job.contested = {each.entry: key for each, key in conflicts.items()}
            earlier = {*(each.entry for each in job.needs), *job.contested}
            job.upstream = sorted(earlier, key=lambda each: each.number)
            if job.access.is_barrier:
                self._last_barrier = job.entry
        for job in moves.skipped:
            outcome = job.foregone if job.entry.is_resumed else skipped or self._why_stopped
            assert outcome
            job.conclude(outcome)
        for job in moves.advanced:
            if job.bell:
                set_done(job.bell)
        if self._parked and len(self._parked) == len(self._admission.unblocked):
            parked, self._parked = self._parked, {}
            for job, outcome in parked.items():
                job.conclude(outcome)
            self.stop(Outcome.pending(None))

    def _forget_edges(self) -> None:
        self._stale_edges += 1
        if not self._unsettled or self._stale_edges > len(self._unsettled) + _FEW:
            self._edges, self._stale_edges = Edges(), 0
            for job in self._unsettled:
                if job.access and Phase.BLOCKED <= self._admission.phase(job) < Phase.GONE:
                    self._edges.add(job, job.access)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        with self._lock:
            self._tasks -= 1
            if not self._tasks:
                self.idle.set_result(None)
        if not task.cancelled():
            task.result()  # a fault of ours, for the loop to report


class _Task(asyncio.Task[None]):
    """A job's task. The loop's own factory might start it eagerly, before the job is admitted."""

    def __init__(self, batch: Batch, job: Job) -> None:
        super().__init__(batch.setup.carry(batch, job), context=job.variables)
        self._batch, self._job = batch, job

    def cancel(self, msg: object = None) -> bool:
        if self._job.stage is not Stage.NEW:
            return super().cancel(msg)
        # By a closing loop. The task must still run, to give the call its result.
        self._batch.cancel_alone(self._job)
        return False


def _access_without_arguments(job: Job) -> Access:
    will_touch_nothing = job.foregone and job.traits.has_claims
    return Access() if will_touch_nothing else job.traits.access(None)

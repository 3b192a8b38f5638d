"""A batch in motion. Its calls come all at once by `add`, or one by one by `submit`.

Each call is an asyncio task on the loop that added it. `Admission` decides when it may go on, and
the batch passes those decisions on. Its methods may be called from any thread.
"""

import asyncio
import inspect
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
from toolsched.core.calls import Outcome, Request, Result
from toolsched.core.claims import WRITES_ALL, Access
from toolsched.core.doubts import Doubts
from toolsched.core.edges import Edges
from toolsched.events import tracing
from toolsched.events.listeners import CallEvents, listeners_here
from toolsched.runlog.entry import Cause, LogEntry, TurnEntry
from toolsched.runlog.results import ResultWriter
from toolsched.runtime.config import Config
from toolsched.runtime.job import CANCELLED, Job, Refused, Stage, new_job
from toolsched.runtime.protocols import Backend, Leases, Recorder
from toolsched.runtime.scope import Scope
from toolsched.runtime.wait_budget import WaitBudget
from toolsched.runtime.waits import Wait, Waits, behind
from toolsched.spill.spiller import Spiller
from toolsched.threads import done_future, new_future, set_done, shielded, wait_shielded
from toolsched.tools.caller import Caller
from toolsched.tools.toolbox import Toolbox, Traits
from toolsched.turns.turn import Turn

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
    spiller: Spiller
    carry: Callable[["Batch", Job], Coroutine[Any, Any, None]]
    caller: Caller | None  # the call whose tool runs the batch
    turns: frozenset[str]  # the keys of its turn and of those around it
    turn_entry: Callable[[], TurnEntry]  # made at the first call, so an empty batch has no number
    # Calls that are submitted to a run have none of these in common.
    toolbox: Toolbox | None = None
    cancel: threading.Event | None = None
    approval_wait: WaitBudget | None = None


class SubmittedCall(asyncio.Future[Result]):
    """The result of a call that came by itself. Cancelling it cancels that call alone."""

    def __init__(self, batch: "Batch", job: Job) -> None:
        super().__init__()
        self.outcome: Outcome | None = None
        self._batch, self._job = batch, job
        job.on_answer = self._answer

    def stop(self) -> None:
        """Cancel the call, and still get its result."""
        self._batch.cancel_alone(self._job)

    def cancel(self, msg: object = None) -> bool:
        if is_cancelled := super().cancel(msg):
            self.stop()
        return is_cancelled

    def _answer(self, result: Result, outcome: Outcome) -> None:
        if not self.done():
            self.outcome = outcome
            self.set_result(result)


class Batch:
    """The calls that keep their order among themselves, and share one cap.

    Args:
        is_message: A model wrote them in one go, so a write in doubt holds back later ones.
        is_open_ended: It forgets each call once it has settled, and goes on after a stop.
    """

    def __init__(
        self,
        setup: Setup,
        turn: Turn | None = None,
        *,
        is_message: bool = False,
        is_open_ended: bool = False,
    ) -> None:
        self.setup = setup
        self.turn = turn
        self.is_message = is_message
        self.doubts = Doubts()
        self.stopper: Outcome | None = None  # that of the call that ended the turn
        self.cancelled: Future[None] = new_future()
        self.idle: Future[None] = done_future()  # a new one for each spell of work
        self.closed: Future[None] = new_future()  # by its owner, who will add no more
        self._is_open_ended = is_open_ended
        self._is_traced = tracing.is_wanted()
        self._lock = threading.RLock()
        self._admission: Admission[Job] = Admission(setup.config.settings.max_concurrency)
        self._stopped: Future[Outcome] = new_future()  # how the calls end that have not begun
        self._unsettled: dict[Job, None] = {}
        self._parked: dict[Job, Outcome] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._writers = 0
        self._edges: Edges[Job] = Edges()
        self._stale_edges = 0
        self._waits = Waits(self._foremost)
        self._last_barrier: LogEntry | None = None
        self._cancelled_at = math.inf
        self._warned_at = -math.inf

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    def job(self, request: Request, context: Any, parent: Job | None = None) -> Job:
        setup = self.setup
        toolbox = setup.toolbox or setup.config.toolbox_for(context)
        number, turn = next(setup.writer.numbers), setup.turn_entry()
        job = new_job(toolbox, request, number, turn, context, parent, setup.spiller)
        listeners = [*setup.config.hooks, *listeners_here()]
        if self._is_traced:  # first, so that the others are called within its span
            is_recorded = setup.config.settings.backend == "prefect"
            listeners.insert(0, tracing.CallSpan(has_task_run=is_recorded))
        job.events = CallEvents(job.entry, listeners, setup.recorder.warn)
        setup.recorder.expect(job.entry, is_known=bool(job.traits.tool))
        return job

    def add(self, *jobs: Job) -> None:
        """Take the next jobs in serial order. Each runs on this loop, in a copy of this context."""
        loop = asyncio.get_running_loop()
        with self._lock:
            if jobs and not self._tasks:
                self.idle = new_future()
            for job in jobs:
                job.access, job.cancelled = _access_if_known(job), loop.create_future()
                self._unsettled[job] = None
                self._writers += job.traits.exclusive
                self._tasks.add(task := _JobTask(self, job))
                task.add_done_callback(self._task_ended)
                self._apply(self._admission.submit(job, job.access, job.needs))

    def submit(self, request: Request, context: Any, parent: Job | None = None) -> SubmittedCall:
        """Take one more call, from a run's `submit`, a framework or a program."""
        job = self.job(request, context, parent)
        submitted = SubmittedCall(self, job)
        self.add(job)
        return submitted

    def stop(self, outcome: Outcome, *, lasting: bool = True) -> None:
        """End thus whatever has not begun."""
        with self._lock:
            if lasting and not self._stopped.done():
                self._stopped.set_result(outcome)
            self._apply(self._admission.stop(lasting=lasting), None if lasting else outcome)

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
            if job.is_waiting:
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

    def advance(self, job: Job, stage: Stage) -> None:
        """Move a job on, unless it has been given its outcome meanwhile."""
        with self._lock:
            if isinstance(job.state, Outcome):
                raise Refused(job.state)
            job.state = stage

    def conclude(self, job: Job, outcome: Outcome) -> Outcome:
        """Give a job its outcome unless it has one, and return the one that it has."""
        with self._lock:
            job.waiter = None
            return job.conclude(outcome)

    def shows_skips(self) -> bool:
        return time.monotonic() - self._cancelled_at < _SHOW_SKIPS_SECONDS

    def warn_of_wait(self, message: str) -> None:
        """The calls of a batch mostly wait for one thing, so one speaks for all."""
        if (now := time.monotonic()) - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = now
            self.setup.recorder.warn(message)

    def waiting(self, job: Job, why: Callable[[], Cause | None]) -> AbstractContextManager[None]:
        """Within this the job waits, for the cause that `why` gives whenever it is asked."""
        return self._waits.of(Wait(job.entry, why, partial(self._show_wait, job), job.events))

    async def reach(self, job: Job, phase: Phase) -> None:
        """Wait until admission has advanced the job that far."""
        with self._lock:
            is_there = self._admission.phase(job) >= phase
            advanced = job.advanced = None if is_there else job.cancelled.get_loop().create_future()
        if advanced:
            with self.waiting(job, partial(self._cause, job, phase)):
                await advanced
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
            yield
        finally:
            with self._lock:
                self._parked.pop(job, None)

    async def hold_back_followers(self, job: Job, outcome: Outcome) -> None:
        """Keep a pending job in its place until all that does not follow it has ended."""
        self.unseat(job)
        with self.parked(job, outcome):
            await wait_shielded(self._stopped)

    def enqueue(self, job: Job) -> None:
        with self._lock:
            self._apply(self._admission.enqueue(job))

    def begin(self, job: Job) -> None:
        """From here on the job can only be interrupted, and no longer skipped."""
        if self.setup.cancel and self.setup.cancel.is_set():
            self.cancel()
        with self._lock:
            self.advance(job, Stage.START)
            job.waiter = None
            self._admission.begin(job)

    def settle(self, job: Job, outcome: Outcome) -> None:
        with self._lock:
            del self._unsettled[job]
            self._writers -= job.traits.exclusive
            if outcome.doubt and job.may_write and job.access and not self._is_open_ended:
                cause = f"{job.entry}, which {outcome.doubt}"
                self.doubts.add(job.access, cause, job.message_position)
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
            job.as_task(), cause._replace(resource="") if is_unshaped else cause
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
            resumed = job.preset if job.entry.is_resumed else None
            job.conclude(resumed or skipped or self._stopped.result())
        for job in moves.advanced:
            if job.advanced:
                set_done(job.advanced)
        if self._parked and len(self._parked) == len(self._admission.unblocked):
            parked, self._parked = self._parked, {}
            for job, outcome in parked.items():
                job.conclude(outcome)
            self.stop(Outcome.pending())

    def _forget_edges(self) -> None:
        self._stale_edges += 1
        if not self._unsettled or self._stale_edges > len(self._unsettled) + _FEW:
            self._edges, self._stale_edges = Edges(), 0
            for job in self._unsettled:
                if job.access and Phase.BLOCKED <= self._admission.phase(job) < Phase.GONE:
                    self._edges.add(job, job.access)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        with self._lock:
            self._tasks.remove(task)
            idle = None if self._tasks else self.idle
        if idle:
            idle.set_result(None)
        if not task.cancelled():
            task.result()  # a fault of ours, for the loop to report


class _JobTask(asyncio.Task[None]):
    """A job's task. The loop's own factory might start it eagerly, before the job is admitted."""

    def __init__(self, batch: Batch, job: Job) -> None:
        self._work = batch.setup.carry(batch, job)
        super().__init__(self._work)
        self._batch, self._job = batch, job

    def cancel(self, msg: object = None) -> bool:
        if inspect.getcoroutinestate(self._work) != inspect.CORO_CREATED:
            return super().cancel(msg)
        # By a closing loop. The task must still run, to give the call its result.
        self._batch.cancel_alone(self._job)
        return False


def _access_if_known(job: Job) -> Access | None:
    """What a call touches, unless that has to wait for its final arguments."""
    traits, preset = job.traits, job.preset
    if preset and preset.doubt:  # it has run before, and later writes must find it in their way
        written = None if job.takes_values else job.call.arguments
        return WRITES_ALL if traits.is_provisional else traits.access(written)
    if preset and traits.has_claims:
        return Access()
    is_by_argument = traits.has_claims or traits.is_provisional
    return traits.access(None) if preset or job.takes_values or not is_by_argument else None

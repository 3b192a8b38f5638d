"""A call on its way through a batch."""

import asyncio
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any
from uuid import uuid4

from toolsched.core.approvals import Ask
from toolsched.core.calls import Call, Outcome, Request, Result
from toolsched.core.claims import Access, Key
from toolsched.core.graph import Graph
from toolsched.runlog.entry import LogEntry
from toolsched.runlog.resume import Journal
from toolsched.runtime.protocols import Task
from toolsched.threads import call_on_loop, run_in_thread, set_done
from toolsched.tools.toolbox import Toolbox, Traits
from toolsched.values.masking import masked
from toolsched.values.references import Source

CANCELLED = "the batch was cancelled"


class Stage(IntEnum):
    """Where a call is on its way through `stages.py`."""

    NEW = auto()
    RESOLVE = auto()
    CHECK = auto()
    CLASSIFY = auto()
    APPROVE = auto()
    ADMIT = auto()
    RUN = auto()
    RECORD = auto()


class Refused(Exception):
    """A stage has found that the call ends thus, without running."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(slots=True, eq=False)
class Job:
    call: Call
    traits: Traits
    entry: LogEntry
    asked: Call  # as it was written, which is how a resume record knows it
    context: Any  # for a parameter that is annotated `ToolContext`

    # Its place in the batch.
    position: int = 0
    needs: Sequence["Job"] = ()
    sources: Sequence["Job"] | None = None  # None where references are plain data
    upstream: Sequence[LogEntry] = ()
    contested: Mapping[LogEntry, Key] = field(default_factory=dict)  # by conflicting call
    journal: Journal | None = None
    confirmed: Future[set[int]] | None = None  # if it began early: the numbers that stand
    foregone: Outcome | None = None  # how it will end once its turn comes, if that is known

    # What the stages work out.
    stage: Stage = Stage.NEW
    keywords: dict[str, Any] | None = None  # the checked arguments
    ask: Ask | None = None  # what `before_call` returned
    access: Access | None = None
    barriers_seen: int | None = None  # by the scope, when its claims were read
    last_words: Callable[[], str] = str  # added to its text if it is cut short
    stopper: Outcome | None = None  # that of its sub-call that has ended the turn
    outcome: Outcome | None = None
    result: Result | None = None
    as_source: Source | None = None

    # How it is reached, from any thread.
    task: asyncio.Task[None] = field(init=False)
    variables: Context = field(init=False)
    bell: asyncio.Future[None] | None = None  # rung when admission advances it
    cancelled: asyncio.Future[None] = field(init=False)
    hooks: Collection[asyncio.Future[Any]] = ()  # the host's that have yet to return
    watcher: Callable[["Job"], None] | None = None  # gets it once it is answered

    def conclude(self, outcome: Outcome) -> Outcome:
        """Give the call its outcome. The first stands, and ends any wait that the call is in."""
        if self.outcome is None:
            if self.entry.secrets and outcome.status != "ok":
                outcome = replace(outcome, text=masked(outcome.text, self.entry.secrets))
            if self.stopper:
                outcome = replace(outcome, stops=True, last_word=self.stopper.text)
            elif self.traits.stops and outcome.status == "ok":
                outcome = replace(outcome, stops=True)
            self.outcome = outcome
            if self.stage < Stage.RUN:
                call_on_loop(self.cancelled.get_loop(), self._end_its_wait)
        return self.outcome

    def as_task(self) -> Task:
        tool, entry = self.traits.tool, self.entry
        tags = tool.tags if tool else ()
        return Task(entry, bool(tool), entry.scope, self.traits.exclusive, tags, self.upstream)

    def interrupt(self) -> None:
        """Tell a call that is running to stop."""
        set_done(self.cancelled)

    def forget(self) -> None:
        """Let go of the values. Prefect's contexts keep a job alive well past its batch."""
        self.call = self.asked = _FORGOTTEN
        self.last_words = str
        self.foregone = self.outcome = self.stopper = self.result = self.as_source = None
        self.context = self.watcher = None

    def _end_its_wait(self) -> None:
        if Stage.NEW < self.stage < Stage.RUN and self.task is not asyncio.current_task():
            self.task.cancel()


_FORGOTTEN = Call(id="")


def new_job(
    toolbox: Toolbox, request: Request, number: int, context: Any, parent: Job | None
) -> Job:
    call = request.call
    traits = toolbox.traits(call, request.tool)
    tool = traits.tool
    if request.freeform is not None:
        names = list(tool.parameters.get("properties", ())) if tool else []
        call = call.model_copy(update={"arguments": {(names or ["input"])[0]: request.freeform}})
    entry = LogEntry(
        number=number,
        id=call.id,
        tool=tool.name if tool else call.name,
        parent=parent.entry if parent else None,
        spill=tool.spill if tool else True,
        task_run_id=uuid4(),
        why=traits.why,
    )
    job = Job(call, traits, entry, call, context)
    if not tool:
        job.foregone = Outcome.error(toolbox.unknown(call.name), "UnknownTool")
    elif request.fault:
        job.foregone = Outcome.error(f"{request.fault}.", "BadArguments")
    return job


def link_jobs(
    jobs: Sequence[Job], graph: Graph, *, references: bool, begun: Container[int] = ()
) -> list[Job]:
    """Give the jobs that have not `begun` their dependencies, and return those in serial order."""
    for position, job in enumerate(jobs):
        if position in begun:
            continue
        job.position = position
        job.needs = [jobs[each] for each in graph.needs[position]]
        job.sources = [jobs[each] for each in graph.sources[position]] if references else None
        if fault := graph.faults.get(position):
            job.foregone = job.foregone or Outcome.error(f"{fault}.", "BadArguments")
    return [jobs[position] for position in graph.order if position not in begun]


def _is_repeatable(job: Job) -> bool | None:
    """`None` if it rests on arguments that are not final yet."""
    is_said = job.call.hints and job.call.hints.repeatable is not None
    is_open = job.traits.is_provisional and not (job.sources or is_said)
    return None if is_open else job.traits.repeatable


async def resume(jobs: Sequence[Job], journal: Journal, begun: Container[int] = ()) -> None:
    """Put the jobs on the batch's record, and give them the outcomes that it has."""
    calls, repeatable = [job.asked for job in jobs], [_is_repeatable(job) for job in jobs]
    recalled = await run_in_thread(journal.open, calls, repeatable)
    ended = [job for job in jobs if job.outcome]
    for position, job in enumerate(jobs):
        job.journal, job.position = journal, position
        if position in recalled and position not in begun:
            job.foregone, job.entry.is_resumed = recalled[position], True
    for job in ended:
        assert job.outcome
        await run_in_thread(journal.finish, job.position, job.outcome)

"""`Job`: a call on its way through a batch."""

import asyncio
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any
from uuid import UUID

from toolsched.core.approvals import Ask
from toolsched.core.calls import Call, Outcome, Outside, Request, Result
from toolsched.core.claims import Access, Key
from toolsched.core.graph import Graph
from toolsched.events.listeners import CallEvents
from toolsched.processes import signed_id
from toolsched.runlog.entry import LogEntry, TurnEntry
from toolsched.runtime.protocols import Task
from toolsched.spill.spiller import Spiller
from toolsched.threads import call_on_loop, set_done
from toolsched.tools.arguments import canonical
from toolsched.tools.secrets import Secrets
from toolsched.tools.tool import secrets_of
from toolsched.tools.toolbox import Toolbox, Traits
from toolsched.turns.turn import Turn
from toolsched.values.masking import masked
from toolsched.values.references import Source
from toolsched.values.text import digest, jsonable

CANCELLED = "the batch was cancelled"

_ALL_SECRET = Secrets({"additionalProperties": {"format": "password"}}, {})


class Stage(IntEnum):
    """Where a call is in `stages.py`. It passes each once, in this order."""

    WAIT = auto()
    RESOLVE = auto()
    CHECK = auto()
    CLASSIFY = auto()
    FOLLOW = auto()
    APPROVE = auto()
    ADMIT = auto()
    START = auto()  # from here on, it can be interrupted but no longer skipped by others
    RUN = auto()


class Refused(Exception):
    """A stage has found that the call ends thus, without running."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(slots=True, eq=False)
class Job:
    """Its `state` is a stage, and in the end its outcome. Only its `Batch` changes that."""

    call: Call
    traits: Traits
    entry: LogEntry
    asked: Call  # as it was written, which is how a turn's record knows it
    context: Any  # for a parameter that is annotated `ToolContext`
    secrets: Secrets | None  # finds those in its arguments
    state: Stage | Outcome = Stage.WAIT

    # Its place in the batch.
    position: int = 0
    message_position: int = 0  # which says whose doubts hold for it
    needs: Sequence["Job"] = ()
    sources: Sequence["Job"] | None = None  # None where references are plain data
    outside: Outside | None = None
    sequence: str | None = None
    previous: "Job | None" = None  # in that sequence, which must have succeeded
    upstream: Sequence[LogEntry] = ()
    contested: Mapping[LogEntry, Key] = field(default_factory=dict)  # by conflicting call
    turn: Turn | None = None
    within: str | None = None  # the key of its turn or its program
    confirmed: Future[set[int]] | None = None  # if it began early: the numbers that stand
    preset: Outcome | None = None  # an answer that it came with, to be given in its turn
    is_for_code: bool = False

    # What the stages work out.
    keywords: dict[str, Any] | None = None  # the checked arguments
    ask: Ask | None = None  # what `before_call` returned
    access: Access | None = None
    barriers_seen: int | None = None  # by the scope, when its claims were read
    last_words: Callable[[], str] = str  # added to its text if it is cut short
    stopper: Outcome | None = None  # that of its sub-call that has ended the turn
    doubt: str = ""  # about a write among its sub-calls
    result: Result | None = None
    as_source: Source | None = None

    # How it is reached, from any thread.
    waiter: asyncio.Task[Any] | None = None  # its task, while a cancel would end just a wait
    advanced: asyncio.Future[None] | None = None  # done when admission lets it on
    cancelled: asyncio.Future[None] = field(init=False)
    events: CallEvents = field(init=False)
    on_answer: Callable[[Result, Outcome], None] | None = None

    @property
    def outcome(self) -> Outcome | None:
        return self.state if isinstance(self.state, Outcome) else None

    @property
    def is_waiting(self) -> bool:
        return isinstance(self.state, Stage) and self.state < Stage.START

    @property
    def may_write(self) -> bool:
        return self.traits.may_write

    @property
    def takes_values(self) -> bool:
        """Whether its arguments are complete only once other calls or tasks have ended."""
        return bool(self.sources or (self.outside and self.outside.takes_values))

    def inherit_doubt(self, cause: str) -> None:
        """A call is in doubt if a write that it made is, in a program or as a sub-agent."""
        self.doubt = self.doubt or f"made the call {cause}"

    def conclude(self, outcome: Outcome) -> Outcome:
        """Give the call its outcome. The first stands, and ends any wait that the call is in."""
        if isinstance(self.state, Outcome):
            return self.state
        self.state = outcome = self.completed(outcome, self.entry.secrets)
        if self.waiter:
            call_on_loop(self.waiter.get_loop(), self._end_its_wait)
        return outcome

    def completed(self, outcome: Outcome, secrets: frozenset[str]) -> Outcome:
        """An outcome without those secrets, and with the call's doubt and stop."""
        if secrets and outcome.status != "ok":
            outcome = replace(outcome, text=masked(outcome.text, secrets))
        if self.doubt and outcome.status != "pending":
            outcome = replace(outcome, doubt=self.doubt)
        if self.stopper:
            outcome = replace(outcome, stops=True, last_word=self.stopper.text)
        elif self.traits.stops and outcome.status == "ok":
            outcome = replace(outcome, stops=True)
        return outcome

    def idempotency_key(self) -> str:
        if not self.within:
            return str(self.entry.task_run_id)
        call = self.asked
        identity = canonical([self.within, self.position, call.id, jsonable(call.arguments)])
        return str(UUID(digest(f"{identity} {self.entry.tool}")[:32], version=4))

    def as_task(self) -> Task:
        tool, entry = self.traits.tool, self.entry
        tags = tool.tags if tool else ()
        upstream = self.upstream, self.outside.upstream_ids if self.outside else ()
        return Task(entry, bool(tool), entry.scope, self.traits.exclusive, tags, *upstream)

    def interrupt(self) -> None:
        """Tell a call that is running to stop."""
        set_done(self.cancelled)

    def forget(self) -> None:
        """Let go of the values. Prefect's contexts keep a job alive well past its batch."""
        self.call = self.asked = _FORGOTTEN
        self.state, self.last_words = _GONE, str
        self.preset = self.stopper = self.result = self.as_source = None
        self.context = self.on_answer = self.previous = self.turn = self.outside = None

    def _end_its_wait(self) -> None:
        if self.waiter and self.waiter is not asyncio.current_task():
            self.waiter.cancel()


_FORGOTTEN = Call(id="")
_GONE = Outcome.skipped("it has been answered")


def new_job(
    toolbox: Toolbox,
    request: Request,
    number: int,
    turn: TurnEntry,
    context: Any,
    parent: Job | None,
    spiller: Spiller,
) -> Job:
    call = request.call
    traits = toolbox.traits(call, request.tool)
    tool = traits.tool
    if request.freeform is not None:
        names = list(tool.parameters.get("properties", ())) if tool else []
        call = call.model_copy(update={"arguments": {(names or ["input"])[0]: request.freeform}})
    entry = LogEntry(
        number=number,
        turn=turn,
        id=call.id,
        tool=tool.name if tool else call.name,
        parent=parent.entry if parent else None,
        spill=not request.is_for_code and (tool.spill if tool else True),
        task_run_id=request.outside.task_run_id if request.outside else signed_id(),
        spiller=spiller,
        why=traits.why,
    )
    # A misspelt name may have meant any tool.
    has_secrets = not tool and any(map(secrets_of, toolbox.by_name.values()))
    job = Job(call, traits, entry, call, context, _ALL_SECRET if has_secrets else secrets_of(tool))
    job.within = parent.idempotency_key() if parent and parent.within else spiller.turn_key
    job.sequence, job.is_for_code = request.sequence, request.is_for_code
    job.outside, job.message_position = request.outside, request.message_position
    if not tool:
        job.preset = Outcome.error(toolbox.unknown(call.name), "UnknownTool")
    elif request.fault:
        job.preset = Outcome.error(f"{request.fault}.", "BadArguments")
    elif request.skip:
        job.preset = Outcome.skipped(request.skip)
    return job


def link_jobs(
    jobs: Sequence[Job], graph: Graph, *, references: bool, begun: Container[int] = ()
) -> list[Job]:
    """Give the jobs that have not `begun` their dependencies, and return those in serial order."""
    last_of: dict[str, Job] = {}
    for position, job in enumerate(jobs):
        if position in begun:
            continue
        job.position = position
        job.needs = needs = [jobs[each] for each in graph.needs[position]]
        job.sources = [jobs[each] for each in graph.sources[position]] if references else None
        if job.sequence:
            job.previous, last_of[job.sequence] = last_of.get(job.sequence), job
            needs += [job.previous] if job.previous else []
        if fault := graph.faults.get(position):
            job.preset = job.preset or Outcome.error(f"{fault}.", "BadArguments")
    return [jobs[position] for position in graph.order if position not in begun]

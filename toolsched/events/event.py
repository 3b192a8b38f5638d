"""`Event`: one thing that has happened to a call, or the reply that ends a turn."""

from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field, PrivateAttr, field_serializer

from toolsched.core.approvals import Approval
from toolsched.core.calls import Call, Outcome, Reply, Result
from toolsched.runlog.entry import LogEntry
from toolsched.spill.preview import clip
from toolsched.values.masking import masked
from toolsched.values.text import label, strict

Kind = Literal["waiting", "approval", "start", "progress", "result", "reply"]

_LONGEST_NAME = 200
_LONGEST_NOTE = 1000
_OUTPUT_BYTES = 8000
_REPLY_BYTES = 32_000  # for all of its outputs together
_MOST_RESULTS = 200
_MOST_APPROVALS = 10


@dataclass(frozen=True, slots=True)
class Details:
    """What toolsched's own listeners know of an event, beside its fields."""

    secrets: Collection[str] = ()
    entry: LogEntry | None = None
    outcome: Outcome | None = None
    answered: Future[Any] | None = None  # done when the wait for its approval is over


class Event(BaseModel):
    """What `Scheduler.stream` yields.

    In Python, `result` and `reply` are whole. A dump is fit to send to a browser: it has no values,
    images, messages, arguments or signed links, its texts are cut short, and secrets are masked.

    Attributes:
        kind: `waiting`, `approval`, `start`, `progress` or `result`; and, last and once, `reply`.
        call_id: The call that it is about. Only `reply` has none.
        tool: That call's tool.
        parent_id: For a call that a `run_code` program has made, the program's id.
        cause: What a call is `waiting` for.
        approval: The question that a person has just been asked.
        call: At `start` and in `progress`, the call with its checked arguments.
        done: How far the tool says that it is, of `total`, with its `message`.
        result: How the call has ended.
        reply: What `respond` would have returned.
    """

    kind: Kind
    time: datetime = Field(default_factory=partial(datetime.now, UTC))
    call_id: str | None = None
    tool: str | None = None
    parent_id: str | None = None
    cause: str | None = None
    approval: Approval | None = None
    call: Call | None = Field(default=None, exclude=True, repr=False)
    done: float | None = None
    total: float | None = None
    message: str | None = None
    result: Result | None = None
    reply: Reply | None = None

    _details: Details = PrivateAttr(default=Details())

    @field_serializer("call_id", "tool", "parent_id")
    def _name(self, name: str | None) -> str | None:
        return name and label(name, _LONGEST_NAME)

    @field_serializer("cause", "message")
    def _note(self, note: str | None) -> str | None:
        return note and self._bounded(note, _LONGEST_NOTE)

    @field_serializer("approval")
    def _approval(self, approval: Approval | None) -> Approval | None:
        """The query of its address may hold a key."""
        url = approval and approval.url and approval.url.partition("?")[0]
        return approval and approval.model_copy(update={"url": url})

    @field_serializer("result")
    def _result(self, result: Result | None) -> Result | None:
        return result and self._outline(result, _OUTPUT_BYTES)

    @field_serializer("reply")
    def _reply(self, reply: Reply | None) -> Reply | None:
        if not reply:
            return None
        results = reply.results[:_MOST_RESULTS]
        share = min(_OUTPUT_BYTES, _REPLY_BYTES // max(len(results), 1))
        return Reply(
            messages=[],
            results=[self._outline(each, share) for each in results],
            stopped=reply.stopped,
            fault=self._note(reply.fault),
            pending=list(filter(None, map(self._approval, reply.pending[:_MOST_APPROVALS]))),
        )

    def _outline(self, result: Result, cap: int) -> Result:
        output = self._bounded(result.output, cap)
        return Result(
            id=label(result.id, _LONGEST_NAME),
            name=label(result.name, _LONGEST_NAME),
            status=result.status,
            output=output,
            error=result.error and output,
            skipped=result.skipped,
            spill=result.spill and result.spill.model_copy(update={"url": None}),
        )

    def _bounded(self, text: str, cap: int) -> str:
        return strict(clip(masked(text, self._details.secrets), cap))


def new_event(kind: Kind, details: Details, **fields: Any) -> Event:
    """Nothing is validated: a tool's progress may be anything, and must not fail its call."""
    event = Event.model_construct(kind=kind, **fields)
    event._details = details
    return event


def details_of(event: Event) -> Details:
    return event._details

"""What goes into a batch and what comes out of it."""

import json
from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Protocol
from uuid import UUID

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, field_serializer

from toolsched.core.approvals import Approval
from toolsched.values.text import to_json

Status = Literal["ok", "error", "skipped", "interrupted", "pending"]

UNKNOWN_EFFECT = "may or may not have taken effect"
DENIED = "a person denied"

# YAML reads `id: 1` as a number.
_Id = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Hints(BaseModel):
    """What a tool says about its effects. `None` means undeclared."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    read_only: bool | None = Field(default=None, description="Changes nothing.")
    idempotent: bool | None = Field(default=None, description="Safe to overlap other calls.")
    destructive: bool | None = Field(default=None, description="Must always run alone.")
    repeatable: bool | None = Field(default=None, description="Safe to run twice.")


class Call(BaseModel):
    """One request to run a tool."""

    model_config = ConfigDict(extra="forbid")

    id: _Id = Field(description="Any name that is unique in its batch, for example `a`.")
    name: str = Field(
        default="", description="The tool to run, for example `read`. `toolsched tools` lists them."
    )
    arguments: Annotated[
        dict[str, Any], BeforeValidator(lambda value: {} if value in (None, "") else value)
    ] = Field(
        default_factory=dict,
        description='By name, for example `{"path": "README.md"}`. '
        'A value of `{"$from": "a"}` is the result of the call `a`.',
    )
    depends_on: Annotated[
        list[_Id], BeforeValidator(lambda value: [] if value is None else value)
    ] = Field(
        default_factory=list, description="The ids of calls that settle before this one starts."
    )
    hints: Hints | None = Field(
        default=None, title="Hints", description="Override the tool's, field by field."
    )
    stop_after: bool = Field(default=False, description="On success, skip all unstarted calls.")


class Media(BaseModel):
    """An image or other binary data in a tool's result."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    data: bytes = Field(repr=False)
    mime_type: str = "application/octet-stream"


class Spill(BaseModel):
    """Where the whole of a large result is kept."""

    model_config = ConfigDict(frozen=True)

    locator: str
    size: int
    sha256: str
    url: str | None = None


@dataclass(frozen=True)
class _Aside:
    """What a result knows beside its fields."""

    was_stopped: bool = False  # skipped because another ended the turn
    last_word: str | None = None  # the text of the call that ended it
    approvals: tuple[Approval, ...] = ()  # that it is pending for
    exception: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Many exceptions survive neither a pickle nor a deep copy."""
        return _Aside, (self.was_stopped, self.last_word, self.approvals)


class Result(BaseModel):
    """The one answer to a call: bounded `output` for the model, the whole `value` for code."""

    id: str
    name: str
    status: Status
    output: str = ""
    value: Any = Field(default=None, repr=False)
    error: str | None = None
    skipped: bool = False
    spill: Spill | None = None
    images: list[Media] = Field(default_factory=list)

    _aside: _Aside | None = PrivateAttr(default=None)

    @property
    def exception(self) -> BaseException | None:
        """What the tool raised. It is no part of dumps or of equality."""
        return _aside(self).exception

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and vars(self) == vars(other)

    @field_serializer("id", "name", "value", when_used="json")
    def _as_strict_json(self, value: Any) -> Any:
        try:
            return json.loads(to_json(value))
        except Exception:  # a cycle, say; `output` is then the only form there is
            return self.output


def _aside(result: Result) -> _Aside:
    return result._aside or _Aside()


def has_failed(result: Result) -> bool:
    """Whether it fails a command or a deployment: all do but a success or a `stop_after` skip."""
    return result.status != "ok" and not _aside(result).was_stopped


def last_word(result: Result) -> str | None:
    """If the call ended the turn, the text to end it with. A program's is its sub-call's."""
    return _aside(result).last_word


def approvals_of(results: Iterable[Result]) -> list[Approval]:
    return list({a.id: a for result in results for a in _aside(result).approvals}.values())


class Reply(BaseModel):
    """The answer to a provider message.

    `fault` says why the message did not end normally, after `refused:`, `cut:` or `malformed:`.
    `unanswered` holds the message's items that are no function calls and want the host's answer.
    While `pending` lists approvals there are no `messages`: send the same message again later.
    """

    messages: list[dict[str, Any]]
    results: list[Result]
    stopped: bool = False
    fault: str | None = None
    unanswered: list[Any] = Field(default_factory=list)
    pending: list[Approval] = Field(default_factory=list)

    @field_serializer("messages", when_used="json")
    def _with_base64(self, messages: list[dict[str, Any]]) -> Any:
        """Bedrock's images are bytes. Its API takes standard base64, which pydantic's is not."""
        return json.loads(json.dumps(messages, default=lambda data: b64encode(data).decode()))


class Outside(Protocol):
    """Ties a call to tasks outside its batch: those that it waits for, and those that await it."""

    task_run_id: UUID  # the call's own, by which those tasks know it beforehand
    upstream_ids: Sequence[UUID]
    takes_values: bool  # whether its arguments hold placeholders for values of upstream tasks

    async def wait(self) -> "list[Any] | Outcome":
        """Those values once every upstream task has ended, or else how the call is skipped."""

    def fill(self, arguments: dict[str, Any], values: list[Any]) -> dict[str, Any]:
        """The arguments with the values in place of the placeholders."""

    def answer(self, result: Result, outcome: "Outcome") -> None: ...


@dataclass(frozen=True, slots=True)
class Request:
    """A call as a model wrote it. `fault` says why it cannot run, if it cannot.

    A call of one of OpenAI's custom tools has `freeform` text instead of arguments. A call from an
    agent framework may bring a `tool` that the scheduler does not have. `echo` holds the
    members that the provider wants back in the answer.
    """

    call: Call
    fault: str | None = None
    freeform: str | None = None
    tool: Any = None
    echo: dict[str, Any] = field(default_factory=dict)
    skip: str | None = None  # why it is skipped, though the model wrote it well
    sequence: str | None = None  # the calls of one run in order, and end at the first failure
    is_for_code: bool = False  # the provider's code reads the result, and so gets all of it
    outside: Outside | None = None
    message_position: int = 0  # given where a message's calls may come out of order


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a call ended, before anything is bounded.

    `kind` says what went wrong in toolsched's own words, so it may go where shapers do not reach.
    """

    status: Status
    text: str
    value: Any = field(default=None, repr=False)
    media: tuple[Media, ...] = ()
    kind: str = ""
    stops: bool = False  # it ends the turn
    last_word: str | None = None  # with this text, if not its own
    was_stopped: bool = False  # it was skipped because another ended the turn
    approvals: tuple[Approval, ...] = ()  # that it is pending for
    doubt: str = ""  # why a write that follows it must not run on the model's word
    exception: BaseException | None = field(default=None, compare=False, repr=False)
    traceback: str = field(default="", compare=False, repr=False)  # for the durable copy alone

    @classmethod
    def error(cls, text: str, kind: str) -> "Outcome":
        return cls("error", f"Error: {text}", kind=kind)

    @classmethod
    def skipped(cls, reason: str) -> "Outcome":
        return cls("skipped", f"Skipped: {reason}.", kind=reason)

    @classmethod
    def stopped_by(cls, stopper: str) -> "Outcome":
        return replace(cls.skipped(f"{stopper} ended the turn"), was_stopped=True)

    @classmethod
    def interrupted(cls, reason: str) -> "Outcome":
        text = f"Interrupted: {reason}. The call may have taken effect."
        return cls("interrupted", text, doubt=UNKNOWN_EFFECT)

    @classmethod
    def pending(cls, *approvals: Approval) -> "Outcome":
        """Without an approval, it follows a call that has one."""
        kind = f"it {'waits' if approvals else 'follows a call that waits'} for a person's approval"
        return cls("pending", f"Pending: {kind}.", kind=kind, approvals=approvals)

    def as_result(self, id_: str, name: str, output: str, **fields: Any) -> Result:
        """`output` is the model's copy of the text."""
        result = Result(
            id=id_,
            name=name,
            status=self.status,
            output=output,
            value=self.value,
            error=None if self.status == "ok" else output,
            skipped=self.status == "skipped",
            **fields,
        )
        if self.stops or self.status != "ok":
            word = output if self.last_word is None else self.last_word
            word_if_last = word if self.stops else None
            result._aside = _Aside(self.was_stopped, word_if_last, self.approvals, self.exception)
        return result

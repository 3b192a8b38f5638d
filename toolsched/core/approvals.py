"""A question to a person about one call, and its answer."""

import json
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from toolsched.values.text import strict

Decision = Literal["approved", "denied", "withdrawn"]
Via = Literal["ui", "cli", "terminal", "python", "run"]

LONGEST_REASON = 2000


@dataclass(frozen=True)
class Ask:
    """Returned by `before_call` to have a person approve the call."""

    reason: str = ""


class Approval(BaseModel):
    """A call that waits for a person. It is shown as the log keeps it: shaped and masked."""

    model_config = ConfigDict(frozen=True)

    id: str
    scope: str | None
    batch_id: str | None
    call_id: str
    tool: str
    arguments: dict[str, Any]
    reason: str
    asked: AwareDatetime
    cut: str | None = Field(default=None, description="If `arguments` are cut, where the rest is.")
    url: str | None = Field(default=None, description="Its form in the Prefect UI.")


class Question(BaseModel):
    """An approval as it is stored."""

    model_config = ConfigDict(frozen=True)

    approval: Approval
    expires: AwareDatetime | None  # when its call has surely given up, unless it can be resumed
    run_id: str
    record: str | None  # the folder of its batch's resume record

    @property
    def has_expired(self) -> bool:
        return bool(self.expires and self.expires < datetime.now(UTC))


class Answer(BaseModel):
    """A blind answer was given in sight of only one of the store and the form."""

    model_config = ConfigDict(frozen=True)

    decision: Decision
    via: Via
    reason: str = ""
    time: AwareDatetime = Field(default_factory=partial(datetime.now, UTC))
    token: str = Field(default_factory=partial(secrets.token_hex, 16))
    is_blind: bool = False

    @field_validator("reason", mode="before")
    @classmethod
    def _bounded(cls, reason: object) -> str:
        return strict(str(reason or "").strip()[:LONGEST_REASON])

    def given(self, *, blindly: bool) -> "Answer":
        return self.model_copy(update={"is_blind": blindly})


def first(stored: Answer, on_form: Answer) -> Answer:
    """The store's answer stands, unless the form had one before it that could not see the store."""
    was_earlier = on_form.is_blind and on_form.time < stored.time
    return (on_form if was_earlier else stored).given(blindly=False)


def as_text(approval: Approval) -> str:
    """What a person reads. No value can pose as another line, or hold a character unseen."""
    facts = {
        "Tool": approval.tool,
        "Reason": approval.reason,
        "Scope": approval.scope,
        "Batch": approval.batch_id,
        "Call": approval.call_id,
        "Cut": approval.cut,
    }
    lines = [f"{name + ':':8}{value}" for name, value in facts.items() if value]
    arguments = json.dumps(approval.arguments, indent=2, ensure_ascii=False)
    return "\n".join(map(_spelled_out, [*lines, *f"Arguments: {arguments}".split("\n")]))


def _spelled_out(line: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)

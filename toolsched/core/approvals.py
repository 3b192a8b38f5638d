"""`Ask` and `Approval`: a question to a person about one call, as users see it."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_serializer

from toolsched.values.text import without_token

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
    url: str | None = Field(default=None, repr=False, description="Its form in the Prefect UI.")

    @field_serializer("url")
    def _url_without_token(self, url: str | None) -> str | None:
        """An approval's JSON ends up in stores, logs and other people's browsers."""
        return url and without_token(url)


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

"""What a turn's record keeps of one call, and what that means for a later delivery."""

import base64
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from toolsched.core.calls import Media, Outcome, Status
from toolsched.values.text import digest, to_json

Spill = Callable[[str | bytes], str | None]
"""Spills content if it is large, and gives its name in the store."""
ReadSpill = Callable[[str], bytes]

UNSETTLED = Outcome.interrupted("an earlier run of this batch started the call and did not finish")


class StoredMedia(BaseModel):
    mime_type: str
    data: str = ""  # in URL-safe base64
    spill: str | None = None


class StoredOutcome(BaseModel):
    """How a call ended. What is large lies in a spill, the same that the model is pointed to."""

    status: Status
    kind: str = ""
    doubt: str = ""
    stops: bool = False
    text: str = ""
    spill: str | None = None
    media: list[StoredMedia] = []
    value_is: Literal["text", "text as JSON", "media", "value"] = "text"
    value: str = ""  # as JSON

    @classmethod
    def of(cls, outcome: Outcome, spill: Spill) -> Self:
        stored = cls(
            status=outcome.status, kind=outcome.kind, doubt=outcome.doubt, stops=outcome.stops
        )
        stored.spill = spill(outcome.text)
        stored.text = "" if stored.spill else outcome.text
        for each in outcome.media:
            name = spill(each.data)
            data = "" if name else base64.urlsafe_b64encode(each.data).decode()
            stored.media.append(StoredMedia(mime_type=each.mime_type, data=data, spill=name))
        if outcome.media and isinstance(outcome.value, bytes | bytearray):
            stored.value_is = "media"
        elif outcome.value is not outcome.text:
            with suppress(Exception):  # a value that has no JSON form comes back as its text
                if (value := to_json(outcome.value)) == outcome.text:
                    stored.value_is = "text as JSON"
                else:
                    stored.value_is, stored.value = "value", value
        return stored

    def load(self, read: ReadSpill) -> Outcome:
        text = read(self.spill).decode() if self.spill else self.text
        media = tuple(
            Media(
                data=read(each.spill) if each.spill else base64.urlsafe_b64decode(each.data),
                mime_type=each.mime_type,
            )
            for each in self.media
        )
        value = text if self.value_is == "text" else media[0].data if media else None
        if self.value_is in ("value", "text as JSON"):
            value = json.loads(self.value or text)
        return Outcome(self.status, text, value, media, self.kind, self.stops, doubt=self.doubt)


class AskedApproval(BaseModel):
    """Binds an approval to one call with one set of arguments, until it is spent."""

    model_config = ConfigDict(frozen=True)

    id: str
    digest: str  # of the arguments, salted with the id
    is_spent: bool = False

    @classmethod
    def of(cls, id_: str, arguments: str) -> Self:
        return cls(id=id_, digest=digest(id_ + arguments))

    def is_good_for(self, arguments: str) -> bool:
        return self == self.of(self.id, arguments)


class CallState(BaseModel):
    """`started` is said only of a call that must not run twice."""

    model_config = ConfigDict(frozen=True)

    started: bool = False
    outcome: StoredOutcome | None = None
    skip: StoredOutcome | None = None  # if the last delivery to reach it did not run it
    approval: AskedApproval | None = None
    inputs: str | None = None  # a digest of the values that it took from outside its batch

    @property
    def has_run(self) -> bool:
        return self.started or self.outcome is not None

    def recall(self, repeatable: bool | None, read: ReadSpill) -> Outcome | None:
        """The outcome to give instead of running the call. `None` stands for unknown hints."""
        repeatable = not self.started if repeatable is None else repeatable
        # To try a failed call again that needs approval would be to ask the same thing twice.
        if self.outcome and (self.outcome.status == "ok" or self.approval or not repeatable):
            return self.outcome.load(read)
        return UNSETTLED if self.started and not repeatable else None

    def starting(self, *, repeatable: bool) -> "CallState":
        """The state from the moment that the call may take effect. Any approval is spent."""
        approval = self.approval and self.approval.model_copy(update={"is_spent": True})
        started = self.started or not repeatable
        return CallState(started=started, approval=approval, inputs=self.inputs)

    def in_doubt(self) -> "CallState":
        return self if self.outcome else self.starting(repeatable=False)

    def asked(self, approval: AskedApproval) -> "CallState":
        return self.model_copy(update={"approval": approval})

    def skipped(self, skip: StoredOutcome | None) -> "CallState":
        return self.model_copy(update={"skip": skip})

    def ended(self, outcome: StoredOutcome) -> "CallState":
        return self.model_copy(update={"outcome": outcome})

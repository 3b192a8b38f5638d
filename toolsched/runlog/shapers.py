"""Shapers: functions that decide what the durable copy of a call keeps."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

WITHHELD = "[withheld: a required shaper failed]"


class Record(BaseModel):
    """What is about to be logged. A shaper may change `arguments` and `content`.

    A call that runs is shaped twice: at its start, with no content yet, and when it settles.
    """

    model_config = ConfigDict(validate_assignment=True)

    event: Literal["start", "settle"]
    run_id: str
    call_id: str
    parent_id: str | None
    tool: str
    arguments: dict[str, Any]
    content: str


Shaper = Callable[[Record], Record]


@dataclass(frozen=True)
class _Required:
    shaper: Shaper

    def __call__(self, record: Record) -> Record:
        return self.shaper(record)


def required(shaper: Shaper) -> Shaper:
    """Mark a shaper as one that must work: if it raises, the record's text is withheld."""
    return _Required(shaper)


def shape(record: Record, shapers: Sequence[Shaper], warn: Callable[[str], None]) -> Record:
    for number, shaper in enumerate(shapers, 1):
        try:
            # Each works on a copy, so one that fails halfway leaves no trace.
            arguments = copy.deepcopy(record.arguments)
            shaped = shaper(record.model_copy(update={"arguments": arguments}))
            record = Record(**vars(shaped))
        except BaseException as error:
            # Only the type: the message may quote what the shaper was there to hide.
            failed = f"Shaper {number} failed with {type(error).__name__}"
            if isinstance(shaper, _Required):
                warn(f"{failed}. It is required, so the record is withheld.")
                return record.model_copy(update={"arguments": {}, "content": WITHHELD})
            warn(f"{failed}, and was passed over.")
    return record

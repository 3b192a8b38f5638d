"""Questions to a person and their answers, as the store keeps them.

The first answer in the store stands. Open questions have a folder to themselves, so that one
listing tells which of any number have been closed. docs/formats.md describes the files.
"""

import json
import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from toolsched.core.approvals import LONGEST_REASON, Approval
from toolsched.spill.store import NotStored, Store
from toolsched.values.text import label, strict, to_json, utf8

VERSION = 1
FOLDER = f"approvals/v{VERSION}"
ID = re.compile("[0-9a-f]{16}")

_NAME = re.compile(rf"{FOLDER}/(open|answered|confirmed)/({ID.pattern})\.json")

Verdict = Literal["approved", "denied", "withdrawn"]
Via = Literal["ui", "cli", "terminal", "python", "client", "run"]
_Model = TypeVar("_Model", bound=BaseModel)


class Question(BaseModel):
    """An approval as it is stored."""

    model_config = ConfigDict(frozen=True)

    approval: Approval
    expires: AwareDatetime | None  # when its call has surely given up, unless it can be resumed
    run_id: str
    record: str | None  # the folder of its turn's record

    @property
    def has_expired(self) -> bool:
        return bool(self.expires and self.expires < datetime.now(UTC))


class Answer(BaseModel):
    """What a person has decided, or that the question was withdrawn."""

    model_config = ConfigDict(frozen=True)

    decision: Verdict
    via: Via
    by: str | None = None
    reason: str = ""
    time: AwareDatetime = Field(default_factory=partial(datetime.now, UTC))
    token: str = Field(default_factory=partial(secrets.token_hex, 16))  # tells it from any other

    @field_validator("reason", mode="before")
    @classmethod
    def _bounded(cls, reason: object) -> str:
        return strict(str(reason or "").strip()[:LONGEST_REASON])

    @field_validator("by", mode="before")
    @classmethod
    def _one_line(cls, by: object) -> str | None:
        return label(str(by or "").strip(), 200) or None


class ClosedQuestion(BaseModel):
    answer: Answer
    record: str | None = None  # as in its question
    question: Question | None = None


def withdrawal(reason: str) -> Answer:
    return Answer(decision="withdrawn", via="run", reason=reason)


def new_id() -> str:
    return secrets.token_hex(8)


# It may have been a denial, so nothing runs on it.
_DAMAGED = withdrawal("its answer was damaged in the store")


class QuestionStore:
    """Its methods wait for the store, and raise `StoreError`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, question: Question) -> Question:
        """Store a question, and return it as it was first stored."""
        return _parse(self._create("open", question.approval.id, question), Question) or question

    def open_ids(self) -> set[str]:
        found = map(_NAME.fullmatch, self._store.names(f"{FOLDER}/open"))
        return {match[2] for match in found if match}

    def question(self, id_: str) -> Question | None:
        """Whether it is open or closed."""
        if found := _parse(self._get("open", id_), Question):
            return found
        closed = _parse(self._get("answered", id_), ClosedQuestion)
        return closed.question if closed else None

    def answer(self, id_: str) -> Answer | None:
        if (first := self._get("answered", id_)) is None:
            return None
        overruled = self._get("confirmed", id_)
        return _answer(first if overruled is None else overruled)

    def record(self, question: Question, answer: Answer) -> Answer:
        """Store an answer unless there is one, and return the one that is stored."""
        closed = ClosedQuestion(answer=answer, record=question.record, question=question)
        return _answer(self._create("answered", question.approval.id, closed))

    def overrule(self, id_: str, denial: Answer) -> Answer:
        """Store a denial that the form has taken, in place of an approval."""
        return _answer(self._create("confirmed", id_, ClosedQuestion(answer=denial)))

    def close(self, id_: str) -> None:
        with suppress(NotStored):
            self._store.remove(_name("open", id_))

    def owners(self) -> tuple[set[str], dict[str, str]]:
        """For pruning: the runs and records of open questions, and what each other file goes with.

        Open ones are read first, so that one which is answered meanwhile is not missed twice.
        """
        questions = {id_: self.question(id_) for id_ in self.open_ids()}
        live = {id_: each for id_, each in questions.items() if each and not each.has_expired}
        files = [match for match in map(_NAME.fullmatch, self._store.names(FOLDER)) if match]
        answered = (match[2] for match in files if match[1] == "answered")
        closed = {id_: _parse(self._get("answered", id_), ClosedQuestion) for id_ in answered}
        records = {id_: each.record for id_, each in closed.items() if each}
        needed = {
            owner
            for id_, question in live.items()
            for owner in (id_, question.run_id, question.record or id_)
            if id_ not in records
        }
        return needed, {match[0]: records.get(match[2]) or match[2] for match in files}

    def _get(self, kind: str, id_: str) -> bytes | None:
        return self._store.get(_name(kind, id_))

    def _create(self, kind: str, id_: str, content: BaseModel) -> bytes:
        data = utf8(to_json({"v": VERSION} | content.model_dump(mode="json")))
        return self._store.create(_name(kind, id_), data)


def _name(kind: str, id_: str) -> str:
    return f"{FOLDER}/{kind}/{id_}.json"


def _answer(data: bytes) -> Answer:
    return closed.answer if (closed := _parse(data, ClosedQuestion)) else _DAMAGED


def _parse(data: bytes | None, model: type[_Model]) -> _Model | None:
    with suppress(ValueError):
        return model.model_validate(json.loads(data or b""))
    return None

"""The ledger: open questions and their answers, in the store. docs/approvals.md has the format.

Every file is created exclusively and never changed. Open questions have a folder to themselves, so
that one listing tells which of any number have been closed.
"""

import json
import re
import secrets
import time
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel

from toolsched.core.approvals import Answer, Question
from toolsched.core.errors import StoreError
from toolsched.spill.store import NotStored, Store
from toolsched.values.text import to_json, utf8

VERSION = 1
FOLDER = f"approvals/v{VERSION}"
ID = re.compile("[0-9a-f]{16}")
NAME = re.compile(rf"{FOLDER}/(open|answered|confirmed)/({ID.pattern})\.json")

_WRITING_PAUSES = (0.01, 0.1, 1)

Model = TypeVar("Model", bound=BaseModel)


class Torn(StoreError):
    """The file is there, and a crash has left it unreadable."""


class Closed(BaseModel):
    answer: Answer
    record: str | None = None  # as in its question


class Ledger:
    """Its methods wait for the store, and raise `StoreError`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def open(self, question: Question) -> Question:
        """Store a question, and return it as it was first stored."""
        name = _name("open", question.approval.id)
        try:
            return write_once(self._store, name, question, VERSION)
        except Torn:
            self._store.remove(name)
            return write_once(self._store, name, question, VERSION)

    def open_ids(self) -> set[str]:
        found = map(NAME.fullmatch, self._store.names(f"{FOLDER}/open"))
        return {match[2] for match in found if match}

    def question(self, id_: str) -> Question | None:
        with suppress(Torn):
            return read(self._store, _name("open", id_), Question)
        return None

    def answer(self, id_: str) -> Answer | None:
        try:
            closed = read(self._store, _name("answered", id_), Closed)
            if closed and closed.answer.is_blind:
                closed = read(self._store, _name("confirmed", id_), Closed) or closed
        except Torn:
            return _LOST
        return closed.answer if closed else None

    def record(self, id_: str, answer: Answer, record: str | None) -> Answer:
        """Store an answer unless there is one, and return the one that is stored."""
        return self._write("answered", id_, Closed(answer=answer, record=record))

    def confirm(self, id_: str, answer: Answer) -> Answer:
        """Store which answer stands, now that a blind one has been compared with the form."""
        return self._write("confirmed", id_, Closed(answer=answer))

    def close(self, id_: str) -> None:
        with suppress(NotStored):
            self._store.remove(_name("open", id_))

    def owners(self) -> tuple[set[str], dict[str, str]]:
        """For pruning: the runs and records of open questions, and what each other file goes with.

        Open ones are read first, so that one which is answered meanwhile is not missed twice.
        """
        questions = {id_: self.question(id_) for id_ in self.open_ids()}
        live = {id_: each for id_, each in questions.items() if each and not each.has_expired}
        files = [match for match in map(NAME.fullmatch, self._store.names(FOLDER)) if match]
        records: dict[str, str | None] = {}
        for match in files:
            with suppress(Torn):
                if match[1] == "answered" and (closed := read(self._store, match[0], Closed)):
                    records[match[2]] = closed.record
        needed = {
            owner
            for id_, question in live.items()
            for owner in (id_, question.run_id, question.record or id_)
            if id_ not in records
        }
        return needed, {match[0]: records.get(match[2]) or match[2] for match in files}

    def _write(self, kind: str, id_: str, closed: Closed) -> Answer:
        try:
            return write_once(self._store, _name(kind, id_), closed, VERSION).answer
        except Torn:
            return _LOST


# It may have been a denial, so nothing runs on it.
_LOST = Answer(decision="withdrawn", via="run", reason="its answer was damaged in the store")


def new_id() -> str:
    return secrets.token_hex(8)


def signed(version: int, **fields: Any) -> bytes:
    """Content for a claim. By its token the store tells this claim from any other."""
    return utf8(to_json({"v": version, "token": secrets.token_hex(16), **fields}))


def write_once(store: Store, name: str, content: Model, version: int) -> Model:
    """Create a file unless it exists, and return what it holds."""
    data = signed(version, **content.model_dump(mode="json"))
    for _ in _WRITING_PAUSES:
        with suppress(NotStored):  # a local folder goes with its last file, perhaps just now
            if store.claim(name, data):
                return content
        if found := read(store, name, type(content)):
            return found
    raise StoreError(f"the store did not keep {store.locator(name)}")


def read(store: Store, name: str, form: type[Model]) -> Model | None:
    """A local file shows before its content does, so an unreadable one is given a moment."""
    for pause in (0, *_WRITING_PAUSES):
        time.sleep(pause)
        try:
            with suppress(ValueError):
                return form.model_validate(json.loads(store.read_whole(name)))
        except NotStored:
            return None
    raise Torn(f"{store.locator(name)} is damaged")


def _name(kind: str, id_: str) -> str:
    return f"{FOLDER}/{kind}/{id_}.json"

"""Resume records: what a batch with a `batch_id` has done, kept in the store.

Unlike the log, this is not best effort. A call that is not repeatable runs only after its start
is stored, and that file is created exclusively, so not even two workers at once can run it twice.

A version 1 record names no scope, so it is one batch for them all. It is continued where it lies:
a copy for each scope would let each run the writes that are left.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from pydantic import BaseModel

from toolsched.core.calls import Call, Media, Outcome, Status
from toolsched.core.errors import PlanError, StoreError
from toolsched.runlog.ledger import signed
from toolsched.spill.store import NotStored, Store
from toolsched.values.text import digest, jsonable, label, to_json, utf8

NAME = re.compile(
    r"resume/v[12]/[0-9a-f]{32}/(batch|\d+\.(started|ok|error|\d+\.(asked|used)))\.json"
)

_KEPT = ("ok", "error")
_READERS = 8
_UNSETTLED = Outcome.interrupted("an earlier run of this batch started the call and did not finish")


class _Header(BaseModel):
    fingerprint: str


class _Settled(BaseModel):
    """`value` is left out where it is the text, or the bytes that `media` holds."""

    status: Status
    kind: str
    text: str
    media: list[dict[str, str]]
    value: Any = None
    stops: bool = False


_Record = TypeVar("_Record", _Header, _Settled)


class Journal:
    """Calls are known by position. Once the store has failed, only repeatable calls can run."""

    def __init__(
        self, store: Store, batch_id: str, scope: str | None, warn: Callable[[str], None]
    ) -> None:
        self._store = store
        self.batch_id = str(batch_id)
        if not self.batch_id.strip():  # an unset variable, which would join unrelated batches
            raise PlanError("batch_id is empty; name the batch, or leave batch_id out")
        self._scope = scope
        self._warn = warn
        # Hashed, so that neither is a path, and a file system that ignores case joins no two.
        self._folders = {
            1: f"resume/v1/{digest(self.batch_id)[:32]}",
            2: f"resume/v2/{digest(json.dumps([scope, self.batch_id]))[:32]}",
        }
        self._version = 2
        self._names: set[str] = set()
        self._begun: set[int] = set()
        self._failed = False

    def exists(self) -> bool:
        """Whether `open` may find a record. It writes nothing, and in doubt says yes."""
        try:
            return self._has(2) or self._has(1)
        except StoreError:
            return True

    def open(self, calls: Sequence[Call], repeatable: Sequence[bool | None]) -> dict[int, Outcome]:
        """The outcomes to give instead of running calls again.

        Where `repeatable` is `None`, a call counts as repeatable unless its start is stored.
        """
        with self._noting_failure():
            if self._has(1) and not self._has(2):
                self._version = 1
            if self._is_new(_fingerprint(calls)):
                return {}
            self._names = set(self._store.names(self._folders[self._version]))
            with ThreadPoolExecutor(_READERS) as pool:
                recalled = pool.map(self._recall, range(len(calls)), repeatable)
                return {position: outcome for position, outcome in enumerate(recalled) if outcome}
        return {}

    def begin(self, position: int) -> Outcome | None:
        """Store the start of a call that is not repeatable, or say how it ends without running."""
        if not self._failed:
            with self._noting_failure():
                if self._store.claim(self._name(f"{position}.started"), signed(self._version)):
                    self._begun.add(position)
                    return None
                # Another worker has come to it since this one opened the record.
                ends = (self._load(f"{position}.{status}", _Settled) for status in _KEPT)
                return next((_decode(end) for end in ends if end), _UNSETTLED)
        return Outcome.skipped("the call is not repeatable, and its start could not be stored")

    def withdraw(self, position: int) -> None:
        """Undo `begin` for a call that will not run after all. Another worker's start stays."""
        if position in self._begun:
            self._begun.remove(position)
            with self._noting_failure():
                self._store.remove(self._name(f"{position}.started"))

    def finish(self, position: int, outcome: Outcome) -> None:
        # The end of a write is worth trying even a store that has failed.
        if outcome.status in _KEPT and (position in self._begun or not self._failed):
            with self._noting_failure():
                name = self._name(f"{position}.{outcome.status}")
                self._put(name, _encode(outcome, self._version))

    @property
    def key(self) -> str:
        """The name of the record's folder."""
        return self._folders[self._version].rpartition("/")[2]

    def was_asked(self, position: int) -> bool:
        """Whether an earlier run has asked a person about the call."""
        return bool(self._names) and self._name(f"{position}.0.asked") in self._names

    def name(self, stem: str) -> str:
        """For a file that `Rounds` adds to the record."""
        if self._failed:
            raise StoreError("the batch's resume record cannot be kept")
        return self._name(stem)

    def _has(self, version: int) -> bool:
        return self._store.exists(f"{self._folders[version]}/batch.json")

    def _is_new(self, fingerprint: str) -> bool:
        about = {"scope": self._scope, "batch_id": self.batch_id, "fingerprint": fingerprint}
        header = signed(self._version, **about)
        if self._store.claim(self._name("batch"), header):
            return True
        if not (stored := self._load("batch", _Header)):
            self._put(self._name("batch"), header)
        elif stored.fingerprint != fingerprint:
            raise PlanError(
                f"batch_id '{label(self.batch_id)}' was used for other calls; use a new one"
            )
        return False

    def _recall(self, position: int, repeatable: bool | None) -> Outcome | None:
        started = self._name(f"{position}.started") in self._names
        repeatable = not started if repeatable is None else repeatable
        # To try a failed call again that needs approval would be to ask the same thing twice.
        for status in ["ok"] if repeatable and not self.was_asked(position) else _KEPT:
            stem = f"{position}.{status}"
            if self._name(stem) in self._names and (record := self._load(stem, _Settled)):
                return _decode(record)
        return _UNSETTLED if started and not repeatable else None

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            if not self._failed:
                self._failed = True
                self._warn(f"The batch's resume record cannot be kept: {error}")

    def _name(self, stem: str) -> str:
        return f"{self._folders[self._version]}/{stem}.json"

    def _put(self, name: str, data: bytes) -> None:
        """A local store overwrites nothing, so a torn or outdated file has to go first."""
        try:
            self._store.write(name, data)
        except StoreError as error:
            if not isinstance(error.__cause__, FileExistsError):
                raise
            self._store.remove(name)
            self._store.write(name, data)

    def _load(self, stem: str, form: type[_Record]) -> _Record | None:
        """A file that a crash has torn is as good as never written."""
        try:
            return form.model_validate(json.loads(self._store.read_whole(self._name(stem))))
        except (NotStored, ValueError):
            return None


def _encode(outcome: Outcome, version: int) -> bytes:
    record = {"v": version, "status": outcome.status, "kind": outcome.kind, "text": outcome.text}
    record |= {"media": jsonable(outcome.media), "stops": outcome.stops}
    if outcome.value is not outcome.text and not isinstance(outcome.value, bytes | bytearray):
        with suppress(Exception):  # a value that has no JSON form comes back as its text
            return utf8(to_json(record | {"value": outcome.value}))
    return utf8(to_json(record))


def _decode(record: _Settled) -> Outcome:
    media = tuple(Media.model_validate_json(to_json(each)) for each in record.media)
    implied = media[0].data if media else record.text
    value = record.value if "value" in record.model_fields_set else implied
    return Outcome(record.status, record.text, value, media, record.kind, record.stops)


def _fingerprint(calls: Sequence[Call]) -> str:
    """Hints are left out, so that an operator may mark a call repeatable and resume."""
    plain = [[c.id, c.name, c.arguments, sorted(c.depends_on), c.stop_after] for c in calls]
    return digest(json.dumps(json.loads(to_json(plain)), sort_keys=True))

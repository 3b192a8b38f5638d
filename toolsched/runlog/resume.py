"""Resume records: what a batch with a `batch_id` has done, kept in the store.

Unlike the log, this is not best effort. A call that is not repeatable runs only after its start
is stored, and that file is created exclusively, so not even two workers at once can run it twice.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from toolsched.core.calls import Call, Media, Outcome
from toolsched.core.errors import PlanError, StoreError
from toolsched.core.text import jsonable, label, to_json, utf8
from toolsched.spill.store import Store

NAME = re.compile(r"resume/v1/[0-9a-f]{32}/(batch|\d+\.(started|ok|error))\.json")

_UNSETTLED = Outcome.interrupted("an earlier run of this batch started the call and did not finish")


class Journal:
    """Calls are known by position. Once the store has failed, only repeatable calls can run."""

    def __init__(self, store: Store, batch_id: str, warn: Callable[[str], None]) -> None:
        self._store = store
        self._batch_id = batch_id
        self._warn = warn
        self._folder = f"resume/v1/{_digest(batch_id)[:32]}"
        self._names: set[str] = set()
        self._failed = False

    def open(self, calls: Sequence[Call], repeatable: Sequence[bool]) -> dict[int, Outcome]:
        """The outcomes to give instead of running calls again."""
        fingerprint = _fingerprint(calls)
        header = {"v": 1, "batch_id": self._batch_id, "fingerprint": fingerprint}
        with self._noting_failure():
            if self._store.claim(self._name("batch"), utf8(to_json(header))):
                return {}
            # A header that a crash left torn was followed by no call.
            if (stored := self._load("batch")) and stored["fingerprint"] != fingerprint:
                raise PlanError(
                    f"batch_id '{label(self._batch_id)}' was used for other calls; use a new one"
                )
            self._names = set(self._store.names(self._folder))
            recalled = (self._recall(*each) for each in enumerate(repeatable))
            return {position: outcome for position, outcome in enumerate(recalled) if outcome}
        return {}

    def begin(self, position: int) -> Outcome | None:
        """Store the start of a call that is not repeatable, or say why it must not run."""
        if not self._failed:
            with self._noting_failure():
                is_first = self._store.claim(self._name(f"{position}.started"), b'{"v": 1}')
                return None if is_first else _UNSETTLED
        return Outcome.skipped("the call is not repeatable, and its start could not be stored")

    def finish(self, position: int, outcome: Outcome) -> None:
        if self._failed or outcome.status not in ("ok", "error"):
            return
        name = self._name(f"{position}.{outcome.status}")
        with self._noting_failure():
            if name in self._names:
                self._store.remove(name)
            self._store.write(name, utf8(_encode(outcome)))

    def _recall(self, position: int, repeatable: bool) -> Outcome | None:
        for status in ["ok"] if repeatable else ["ok", "error"]:
            stem = f"{position}.{status}"
            if self._name(stem) in self._names and (record := self._load(stem)):
                return _decode(record)
        started = self._name(f"{position}.started") in self._names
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
        return f"{self._folder}/{stem}.json"

    def _load(self, stem: str) -> Any:
        data = b"".join(self._store.read_chunks(self._name(stem)))
        try:
            return json.loads(data)
        except ValueError:  # torn by a crash, so as good as never written
            return None


def _encode(outcome: Outcome) -> str:
    record = {"v": 1, "status": outcome.status, "kind": outcome.kind, "text": outcome.text}
    record["media"] = jsonable(outcome.media)
    if outcome.value is not outcome.text:
        with suppress(Exception):  # a value that has no JSON form comes back as its text
            return to_json(record | {"value": outcome.value})
    return to_json(record)


def _decode(record: dict[str, Any]) -> Outcome:
    media = tuple(Media.model_validate_json(to_json(each)) for each in record["media"])
    value = record.get("value", record["text"])
    return Outcome(record["status"], record["text"], value, media, record["kind"])


def _fingerprint(calls: Sequence[Call]) -> str:
    """Hints are left out, so that an operator may mark a call repeatable and resume."""
    plain = [[c.id, c.name, c.arguments, sorted(c.depends_on), c.stop_after] for c in calls]
    return _digest(json.dumps(json.loads(to_json(plain)), sort_keys=True))


def _digest(text: str) -> str:
    return hashlib.sha256(utf8(text)).hexdigest()

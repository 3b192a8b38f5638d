"""A turn's record: a numbered list of entries in the store, each a file that is created once.

    batch.json   1.json        2.json        3.json        4.json        5.json
    A owns it    A: 0 started  A: 0 is ok    A: 1 started  B owns it     B: 2 is ok, released

Whoever has written the last entry owns the turn, until it writes one that names no owner. Another
delivery waits for that, or for the owner's death, and takes the turn by writing the next entry.

Only one can create an entry, and that is all the locking there is. It picks the new owner. It also
stops an old one that was only stalled: its next entry exists, so it can start nothing more.
A write starts only once an entry says so, and therefore starts at most once.

Nothing here reads a clock or sleeps. docs/formats.md describes the files.
"""

import json
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from toolsched.core.calls import Call
from toolsched.core.errors import PlanError, StoreError, TurnError
from toolsched.spill.store import Store
from toolsched.turns import earlier_versions
from toolsched.turns.call_state import CallState
from toolsched.turns.owner import Owner
from toolsched.values.text import digest, label, plain_json, to_json, utf8

VERSION = 3
# As in version 2, so that its processes and today's cannot each make a record of one turn.
FOLDER = "resume/v2"
READERS = 8  # how many files of a turn are read at once

_ENTRY = re.compile(r"resume/v\d/\w+/(\d+)\.json")


class Entry(BaseModel):
    """One file of a record. The state of a call replaces that in earlier entries."""

    v: int
    fingerprint: str
    token: str = ""  # of the delivery that wrote it
    owner: Owner | None = None
    calls: dict[int, CallState] = {}
    # A release lists the entries that hold calls, so that a turn which is asked for again and
    # again is no slower to read.
    with_calls: list[int] | None = None
    within: list[str] = []  # in the first entry: the keys of the turns whose tools run this one


def turn_key(scope: str | None, batch_id: str) -> str:
    """A hash, so that an id is no path, and a file system that ignores case joins no two."""
    return digest(json.dumps([scope, batch_id]))[:32]


class TurnRecord:
    """One delivery's view of a record. Calls are known by their position in the batch.

    `update` may be called from any thread. The other methods wait for the store, raise
    `StoreError`, and are called one at a time.
    """

    def __init__(
        self, store: Store, scope: str | None, batch_id: str, me: Owner, within: Iterable[str] = ()
    ) -> None:
        self.calls: dict[int, CallState] = {}
        self.may_be_ours = False  # also if a write that failed may yet land
        self._store = store
        self._about = {"scope": scope, "batch_id": batch_id, "within": sorted(within)}
        self._batch_id = batch_id
        self._me = me
        self._token = secrets.token_hex(16)
        self.folder = f"{FOLDER}/{turn_key(scope, batch_id)}"
        self._fingerprint = ""
        self._next = 0
        self._with_calls: list[int] = []
        self._is_old = False
        self._lock = threading.Lock()
        self._unsaved: dict[int, CallState] = {}

    def exists(self) -> bool:
        """Whether any delivery has come before. It writes nothing."""
        header = f"{self.folder}/batch.json"
        return self._store.exists(header) or bool(
            earlier_versions.folder_of_version_1(self._store, self._batch_id)
        )

    def acquire(self, calls: Sequence[Call], is_gone: Callable[[Owner, str], bool]) -> Owner | None:
        """Take the turn, or else return the owner to wait for.

        `is_gone` is asked about an owner and the name of the last entry that it wrote.

        Raises:
            PlanError: The record is of other calls.
        """
        if not self._fingerprint:
            self._fingerprint = _fingerprint(calls)
            old = earlier_versions.folder_of_version_1(self._store, self._batch_id)
            if old and not self._store.exists(self._name(0)):
                self.folder = old
            elif self._append({}, self._me):
                return None
        while True:
            names = self._store.names(self.folder)
            number = last_number(names)
            last = self._read(number)
            if last and last.owner and not is_gone(last.owner, self._name(number)):
                return last.owner
            known = last.with_calls if last else None
            self._load(names, range(1, number + 1) if known is None else known, len(calls))
            self._next = number + 1 if names else 0
            if self._append({}, self._me):
                return None

    def state(self, position: int) -> CallState:
        return self.calls.get(position) or CallState()

    def update(self, position: int, state: CallState) -> None:
        """Change a call's state. The next `commit` stores it."""
        with self._lock:
            self.calls[position] = self._unsaved[position] = state

    def commit(self, *, release: bool = False) -> None:
        """Store the changes in one entry. If that fails, the next commit has them too.

        Raises:
            TurnError: Another delivery has taken the turn.
        """
        with self._lock:
            changes = dict(self._unsaved)
        started = [at for at, state in changes.items() if state.started and not state.outcome]
        is_contested = self._is_old and not all(
            earlier_versions.mark_started(self._store, self.folder, at) for at in started
        )
        if not self._append(changes, None if release else self._me) or (
            is_contested and not release
        ):
            raise TurnError(
                f"another process has taken over the turn '{label(self._batch_id)}', as this one "
                "had stalled. Send it again to get its results"
            )
        self.may_be_ours = not release
        with self._lock:
            self._unsaved = {at: s for at, s in self._unsaved.items() if changes.get(at) is not s}

    def _append(self, calls: dict[int, CallState], owner: Owner | None) -> bool:
        """Write the next entry, and say whether no other delivery had."""
        while True:
            with_calls = self._with_calls + [self._next] * bool(calls) if not owner else None
            entry = Entry(
                v=VERSION,
                fingerprint=f"{VERSION}:{self._fingerprint}",  # which version 2 refuses
                token=self._token,
                owner=owner,
                calls=calls,
                with_calls=with_calls,
            )
            fields = entry.model_dump(exclude_defaults=True)
            data = utf8(plain_json(fields if self._next else fields | self._about))
            self.may_be_ours = True
            stored = self._store.create(self._name(self._next), data)
            found = entry if stored == data else parse_entry(stored)
            if not found or found.token != self._token:
                self.may_be_ours = False
                return False
            self._with_calls += [self._next] * bool(found.calls)
            self._next += 1
            if found is entry:  # or else it was an earlier try of ours, which did land after all
                return True

    def _load(self, names: list[str], numbers: Iterable[int], size: int) -> None:
        header, numbers = self._read(0), list(numbers)
        self._is_old = not header or header.v < VERSION
        self.calls, self._with_calls = earlier_versions.calls_in(self._store, names), []
        with ThreadPoolExecutor(READERS) as pool:
            entries = list(pool.map(self._read, numbers))
        for number, entry in zip(numbers, entries, strict=True):
            # An entry that is lost or damaged may have started any call.
            lost = () if entry else range(size)
            changes = entry.calls if entry else {at: self.state(at).in_doubt() for at in lost}
            self.calls |= changes
            self._with_calls += [number] * bool(changes)

    def _read(self, number: int) -> Entry | None:
        entry = parse_entry(self._store.get(self._name(number)))
        if entry and entry.fingerprint.rpartition(":")[2] != self._fingerprint:
            raise PlanError(
                f"batch_id '{label(self._batch_id)}' was used for other calls; use a new one"
            )
        return entry

    def _name(self, number: int) -> str:
        return entry_name(self.folder, number)


def entry_name(folder: str, number: int) -> str:
    return f"{folder}/{number or 'batch'}.json"


def last_number(names: Iterable[str]) -> int:
    return max((int(found[1]) for found in map(_ENTRY.fullmatch, names) if found), default=0)


def parse_entry(data: bytes | None) -> Entry | None:
    """`None` for a file that is missing or damaged."""
    with suppress(ValueError, TypeError, KeyError):
        fields: Any = json.loads(data or b"")
        if fields["v"] > VERSION:
            raise StoreError(f"a turn's record has version {fields['v']}; upgrade toolsched")
        return Entry.model_validate(fields)
    return None


def _fingerprint(calls: Sequence[Call]) -> str:
    """Hints are left out, so that an operator may mark a call repeatable and resume."""
    plain = [[c.id, c.name, c.arguments, sorted(c.depends_on), c.stop_after] for c in calls]
    return digest(json.dumps(json.loads(to_json(plain)), sort_keys=True))

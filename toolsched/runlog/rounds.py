"""What a resume record keeps of the questions about one call.

A call is asked about in rounds. A round binds one approval to a digest of the arguments, and ends
for good when it is used, so no answer serves twice or for other arguments.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from pydantic import BaseModel

from toolsched.runlog.ledger import Torn, new_id, read, signed, write_once
from toolsched.runlog.resume import Journal
from toolsched.spill.store import Store
from toolsched.values.text import digest

_VERSION = 2  # that of the resume record


class _Asked(BaseModel):
    id: str
    digest: str  # of the arguments, salted with the id


class Rounds:
    """Its methods wait for the store, and raise `StoreError`."""

    def __init__(self, store: Store, journal: Journal, position: int) -> None:
        self._store = store
        self._journal = journal
        self._position = position
        self._round = 0

    def join(self, arguments: str) -> tuple[str | None, bool]:
        """The id of this round's approval, and whether that is still good for these arguments."""
        id_ = new_id()
        mine = _Asked(id=id_, digest=digest(id_ + arguments))
        with suppress(Torn):
            asked = write_once(self._store, self._name(self._round, "asked"), mine, _VERSION)
            is_used = asked is not mine and self._store.exists(self._name(self._round, "used"))
            return asked.id, asked.digest == digest(asked.id + arguments) and not is_used
        return None, False

    def use(self) -> bool:
        """End this round, and say whether no one else had."""
        return self._store.claim(self._name(self._round, "used"), signed(_VERSION))

    def advance(self) -> None:
        self.use()
        self._round += 1

    def has_begun(self) -> bool:
        """Whether another worker has started the call since this one opened the record."""
        return self._store.exists(self._journal.name(f"{self._position}.started"))

    def ids(self) -> Iterator[str]:
        for number in count():
            with suppress(Torn):
                if not (asked := read(self._store, self._name(number, "asked"), _Asked)):
                    return
                yield asked.id

    def _name(self, number: int, kind: str) -> str:
        return self._journal.name(f"{self._position}.{number}.{kind}")

"""Explains the waits to people: which earlier calls each call conflicts with, and over what.

Admission never reads this. It feeds `Plan.waits_for` and the graph in the Prefect UI, so it leaves
out an edge that others plainly imply.
"""

from collections import defaultdict
from typing import Generic, TypeVar

from toolsched.core.claims import NAMED, ROOT, Access, Key, Lock, Mode

T = TypeVar("T")

# Many readers of a folder and many writers within it would otherwise give an edge for each pair.
_MOST_SHARED = 100


class Edges(Generic[T]):
    def __init__(self) -> None:
        self._since_last_write: defaultdict[Lock, list[T]] = defaultdict(list)
        self._since_barrier: set[T] = set()
        self._confined: set[T] = set()  # to a named resource, so that a barrier may pass them by

    def add(self, call: T, access: Access) -> dict[T, Key]:
        """Take the next call in serial order; return the calls it waits for, each with a key."""
        history, writes = self._since_last_write, set(access.writes)
        is_confined = access.root == NAMED
        found: dict[T, Key] = {}
        explained: set[Key] = set()
        for key, mode in sorted(access.clashes, key=_writers_last):
            calls = history.get((key, mode))
            if not calls or (mode is Mode.WRITE and key in explained):
                continue
            explained |= {key, NAMED}
            for earlier in calls if key in writes else calls[-_MOST_SHARED:]:
                if earlier in self._since_barrier:
                    explained.add(ROOT)
                elif not (is_confined or earlier in self._confined):
                    continue  # the last barrier has waited for it
                found.setdefault(earlier, ROOT if key == NAMED else key)

        if NAMED in writes and access.is_barrier:
            history.clear()
            self._confined.clear()
        if access.is_barrier:
            self._since_barrier.clear()
        (self._confined if is_confined else self._since_barrier).add(call)
        for key in writes:
            for mode in Mode:
                history.pop((key, mode), None)
        for lock in access.locks:
            history[lock].append(call)
        return found


def _writers_last(lock: Lock) -> tuple[bool, bool, int]:
    """Whoever touched a key since its last writer has waited for that writer already, and for the
    last writer of its root. So writers come last, and those of the roots last of all.
    """
    key, mode = lock
    return mode is Mode.WRITE, key == NAMED, -len(key)

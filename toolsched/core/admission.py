"""The admission state machine. Nothing else decides when a call may start.

    submit       approve      a slot       settle
    -> BLOCKED -> CLEARED -> QUEUED -> RUNNING -> gone
                                          `-> LINGERING -> gone (release)

- Calls are submitted in serial order, each after its dependencies.
- A call is *cleared* once its dependencies have settled and every earlier call that conflicts
  with it is gone. The host then readies it, which takes no slot and may take as long as a person
  does, and either approves it or settles it.
- Approved calls start earliest first, at most `cap` at a time.
- A call whose thread outlives its result *lingers*: dependents go on, conflicting calls do not.
  Once it is declared overdue they are skipped.
- After `stop`, every call that has not started is skipped.

Conflicting calls therefore run in serial order and never overlap, which is all it takes for a
batch to end as a serial one would.

Each lock has a line of the calls that hold it and of the calls that wait for it, both in serial
order. A call joins and leaves each of its lines once, so the cost is linear in calls, claims and
dependencies, plus a heap of the queued calls.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import Generic, TypeVar

from toolsched.core.claims import Access, Lock

T = TypeVar("T", bound=Hashable)


@dataclass(slots=True)
class Moves(Generic[T]):
    """What the host must do after an event. A skipped call is gone, and needs no `settle`."""

    cleared: list[T] = field(default_factory=list)
    start: list[T] = field(default_factory=list)
    skip: list[tuple[T, str]] = field(default_factory=list)


class _Stage(Enum):
    BLOCKED = auto()
    CLEARED = auto()
    QUEUED = auto()
    RUNNING = auto()
    LINGERING = auto()
    GONE = auto()


_UNSTARTED = (_Stage.BLOCKED, _Stage.CLEARED, _Stage.QUEUED)


@dataclass(slots=True, eq=False)
class _Entry(Generic[T]):
    call: T
    order: int
    access: Access
    stage: _Stage = _Stage.BLOCKED
    blockers: int = 0
    dependents: list["_Entry[T]"] = field(default_factory=list)


@dataclass(slots=True)
class _Line(Generic[T]):
    holders: deque[_Entry[T]] = field(default_factory=deque)
    waiters: deque[_Entry[T]] = field(default_factory=deque)

    def advance(self) -> list[_Entry[T]]:
        """Drop the holders that are gone, and return the waiters that none now precedes."""
        holders, waiters = self.holders, self.waiters
        while holders and holders[0].stage is _Stage.GONE:
            holders.popleft()
        freed = []
        while waiters and (not holders or waiters[0].order <= holders[0].order):
            freed.append(waiters.popleft())
        return freed


class Admission(Generic[T]):
    def __init__(self, cap: int) -> None:
        self.stopped: str | None = None
        self._free_slots = cap
        self._order = count()
        self._entries: dict[T, _Entry[T]] = {}
        self._lines: defaultdict[Lock, _Line[T]] = defaultdict(_Line)
        self._queue: list[tuple[int, _Entry[T]]] = []
        self._overdue: dict[T, tuple[Access, str]] = {}
        self._moves: Moves[T] = Moves()

    def submit(self, call: T, access: Access, after: Iterable[T] = ()) -> Moves[T]:
        """Add the next call in serial order. `after` lists calls that were submitted before."""
        if reason := self.stopped or self._overdue_conflict(access):
            return Moves(skip=[(call, reason)])
        entry = self._entries[call] = _Entry(call, next(self._order), access, blockers=1)
        for dependency in map(self._entries.get, after):
            if dependency and dependency.stage is not _Stage.LINGERING:
                dependency.dependents.append(entry)
                entry.blockers += 1
        for line in map(self._lines.get, access.clashes):
            if line:
                line.waiters.append(entry)
                entry.blockers += 1
        for lock in access.locks:
            self._lines[lock].holders.append(entry)
        self._unblock([entry])
        return self._answer()

    def approve(self, *calls: T) -> Moves[T]:
        """Queue cleared calls for a slot, unless they were skipped meanwhile."""
        for entry in map(self._entries.get, calls):
            if entry:
                entry.stage = _Stage.QUEUED
                heapq.heappush(self._queue, (entry.order, entry))
        return self._answer()

    def settle(self, call: T, *, stop: str | None = None, lingers: bool = False) -> Moves[T]:
        """Record that a call has its result. With `stop`, nothing starts after it."""
        if stop:
            self._stop(stop)
        if entry := self._entries.get(call):
            self._free_slots += entry.stage is _Stage.RUNNING
            if lingers:
                entry.stage = _Stage.LINGERING
                self._unblock(entry.dependents)
                entry.dependents.clear()
            else:
                self._remove([entry])
        return self._answer()

    def release(self, call: T) -> Moves[T]:
        """Record that a lingering call has ended."""
        self._overdue.pop(call, None)
        self._remove([self._entries[call]])
        return self._answer()

    def overdue(self, call: T, reason: str) -> Moves[T]:
        """Stop waiting for a lingering call: until its release, skip what conflicts with it."""
        access = self._entries[call].access
        self._overdue[call] = access, reason
        self._skip([e for e in self._unstarted() if e.access.conflicts_with(access)], reason)
        return self._answer()

    def stop(self, reason: str) -> Moves[T]:
        """Skip every call that has not started, now and from now on."""
        self._stop(reason)
        return self._answer()

    def _stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason
        self._skip(self._unstarted(), self.stopped)

    def _overdue_conflict(self, access: Access) -> str | None:
        reasons = (why for held, why in self._overdue.values() if held.conflicts_with(access))
        return next(reasons, None)

    def _unstarted(self) -> list[_Entry[T]]:
        return [entry for entry in self._entries.values() if entry.stage in _UNSTARTED]

    def _skip(self, entries: list[_Entry[T]], reason: str) -> None:
        self._moves.skip += [(entry.call, reason) for entry in entries]
        self._remove(entries)

    def _remove(self, entries: list[_Entry[T]]) -> None:
        for entry in entries:  # all go first, so that none is cleared by another's going
            entry.stage = _Stage.GONE
            del self._entries[entry.call]
        for entry in entries:
            self._unblock(entry.dependents)
            for lock in entry.access.locks:
                if line := self._lines.get(lock):
                    self._unblock(line.advance())
                    if not line.holders:
                        del self._lines[lock]

    def _unblock(self, entries: list[_Entry[T]]) -> None:
        for entry in entries:
            entry.blockers -= 1
            if not entry.blockers and entry.stage is _Stage.BLOCKED:
                entry.stage = _Stage.CLEARED
                self._moves.cleared.append(entry.call)

    def _answer(self) -> Moves[T]:
        while self._free_slots and self._queue:
            _, entry = heapq.heappop(self._queue)
            if entry.stage is _Stage.QUEUED:
                entry.stage = _Stage.RUNNING
                self._free_slots -= 1
                self._moves.start.append(entry.call)
        moves, self._moves = self._moves, Moves()
        return moves

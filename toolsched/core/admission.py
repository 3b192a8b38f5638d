"""Admission: which calls of one batch may go on. It owns order, dependencies, the cap and stops.

    submit             place                 enqueue             begin      settle
    -> UNPLACED -> DUE -----> BLOCKED -> CLEARED -> QUEUED -> SEATED -> RUNNING -> gone

- Calls are submitted in serial order, each after its dependencies, and are placed in that order.
  Most know what they touch, and are placed at once. One that learns it from its arguments becomes
  *due* when the barriers before it have settled, as those may yet move a file or make a link.
- A call is *cleared* once its dependencies, and every earlier call that conflicts with it, have
  settled. The batch then readies it, which takes no seat and may take as long as a person does.
- Queued calls are *seated* earliest first, at most `cap` at a time, to wait for their scope.
- A call that its rate holds back is *unseated*: it is cleared again, and keeps its place in order.
- `stop` skips every call that has not begun. Any call may be settled in any phase.

Conflicting calls therefore run in serial order and never overlap, which is all it takes for a
batch to end as a serial one would.
"""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import count
from typing import Generic, TypeVar

from toolsched.core.claims import Access
from toolsched.core.lock_queue import LockQueue

T = TypeVar("T", bound=Hashable)


class Phase(IntEnum):
    UNPLACED = auto()
    DUE = auto()
    BLOCKED = auto()
    CLEARED = auto()
    QUEUED = auto()
    SEATED = auto()
    RUNNING = auto()
    GONE = auto()


@dataclass(slots=True)
class Moves(Generic[T]):
    """What an event has changed. A skipped call is gone, and needs no `settle`."""

    placed: list[T] = field(default_factory=list)
    advanced: list[T] = field(default_factory=list)  # to DUE, CLEARED or SEATED
    skipped: list[T] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _CallEntry(Generic[T]):
    call: T
    order: int
    access: Access | None
    phase: Phase = Phase.UNPLACED
    has_begun: bool = False
    blockers: int = 1  # its lines count as one
    dependents: list["_CallEntry[T]"] = field(default_factory=list)


class Admission(Generic[T]):
    def __init__(self, cap: int) -> None:
        self.unblocked: set[T] = set()  # the calls that wait for no other to be let on
        self._is_stopped = False
        self._free_seats = cap
        self._order = count()
        self._entries: dict[T, _CallEntry[T]] = {}
        self._unplaced: OrderedDict[T, _CallEntry[T]] = OrderedDict()
        self._barriers: set[T] = set()
        self._lines: LockQueue[T] = LockQueue()
        self._queue: list[tuple[int, _CallEntry[T]]] = []
        self._moves: Moves[T] = Moves()

    def phase(self, call: T) -> Phase:
        entry = self._entries.get(call)
        return entry.phase if entry else Phase.GONE

    def submit(self, call: T, access: Access | None, after: Iterable[T] = ()) -> Moves[T]:
        """Add the next call in serial order. `after` lists calls that were submitted before."""
        if self._is_stopped:
            return Moves(skipped=[call])
        entry = self._entries[call] = self._unplaced[call] = _CallEntry(
            call, next(self._order), access
        )
        for dependency in map(self._entries.get, after):
            if dependency:
                dependency.dependents.append(entry)
                entry.blockers += 1
        return self._answer()

    def place(self, call: T, access: Access) -> Moves[T]:
        """Say what a call that is due touches."""
        if entry := self._entries.get(call):
            entry.access = access
        return self._answer()

    def enqueue(self, call: T) -> Moves[T]:
        """Queue a cleared call for a seat."""
        if entry := self._entries.get(call):
            entry.phase = Phase.QUEUED
            heapq.heappush(self._queue, (entry.order, entry))
        return self._answer()

    def begin(self, call: T) -> bool:
        """Put a seated call past the reach of `stop`, unless that came first."""
        if entry := self._entries.get(call):
            entry.phase, entry.has_begun = Phase.RUNNING, True
        return entry is not None

    def unseat(self, call: T) -> Moves[T]:
        """Take a call's seat back, until it is queued again. One that has begun stays begun."""
        if (entry := self._entries.get(call)) and entry.phase >= Phase.SEATED:
            entry.phase = Phase.CLEARED
            self._free_seats += 1
        return self._answer()

    def settle(self, call: T) -> Moves[T]:
        """Record that a call has its result."""
        if entry := self._entries.get(call):
            self._remove([entry])
        return self._answer()

    def stop(self, *, lasting: bool = True) -> Moves[T]:
        """Skip every call that has not begun and, if `lasting`, those yet to be submitted."""
        self._is_stopped |= lasting
        unbegun = [entry for entry in self._entries.values() if not entry.has_begun]
        self._moves.skipped += [entry.call for entry in unbegun]
        self._remove(unbegun)
        return self._answer()

    def _remove(self, entries: list[_CallEntry[T]]) -> None:
        for entry in entries:  # all go first, so that none is cleared by another's going
            self._free_seats += entry.phase >= Phase.SEATED
            entry.phase = Phase.GONE
            del self._entries[entry.call]
            self._unplaced.pop(entry.call, None)
            self._barriers.discard(entry.call)
            self.unblocked.discard(entry.call)
        for call in self._lines.leave([each.call for each in entries if each.call in self._lines]):
            self._unblock(self._entries[call])
        for entry in entries:
            for dependent in entry.dependents:
                self._unblock(dependent)

    def _unblock(self, entry: _CallEntry[T]) -> None:
        entry.blockers -= 1
        if not entry.blockers and entry.phase is Phase.BLOCKED:
            self._advance(entry, Phase.CLEARED)

    def _advance(self, entry: _CallEntry[T], phase: Phase) -> None:
        entry.phase = phase
        self.unblocked.add(entry.call)
        self._moves.advanced.append(entry.call)

    def _place_in_order(self) -> None:
        while self._unplaced:
            entry = next(iter(self._unplaced.values()))
            if entry.access is None:
                if entry.phase is Phase.UNPLACED and not self._barriers:
                    self._advance(entry, Phase.DUE)
                return
            del self._unplaced[entry.call]
            entry.phase = Phase.BLOCKED
            self.unblocked.discard(entry.call)
            self._moves.placed.append(entry.call)
            if entry.access.is_barrier:
                self._barriers.add(entry.call)
            if self._lines.join(entry.call, entry.access):
                self._unblock(entry)

    def _answer(self) -> Moves[T]:
        self._place_in_order()
        while self._free_seats and self._queue:
            _, entry = heapq.heappop(self._queue)
            if entry.phase is Phase.QUEUED:
                self._free_seats -= 1
                self._advance(entry, Phase.SEATED)
        moves, self._moves = self._moves, Moves()
        return moves

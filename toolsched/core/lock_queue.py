"""One fair wait for conflicting calls, under both admission and the arbiter.

Each lock has a line of the calls that hold it and one of the calls that wait for it, both in the
order of joining. A call is free once no call that joined earlier holds a lock that it clashes
with. It joins and leaves each of its lines once, so the cost is linear in calls and claims, and
a line that is empty is gone.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from toolsched.core.claims import Access, Key, Lock

T = TypeVar("T", bound=Hashable)


@dataclass(slots=True, eq=False)
class _Place(Generic[T]):
    call: T
    order: int
    access: Access
    awaited: int = 0  # the lines in which it still waits


@dataclass(slots=True)
class _Line(Generic[T]):
    holders: OrderedDict[_Place[T], None] = field(default_factory=OrderedDict)
    waiters: OrderedDict[_Place[T], None] = field(default_factory=OrderedDict)

    def advance(self) -> Iterable[_Place[T]]:
        """The waiters that no holder now precedes."""
        first = next(iter(self.holders), None)
        while self.waiters and (not first or next(iter(self.waiters)).order <= first.order):
            yield self.waiters.popitem(last=False)[0]


class LockQueue(Generic[T]):
    def __init__(self) -> None:
        self._order = count()
        self._places: dict[T, _Place[T]] = {}
        self._lines: dict[Lock, _Line[T]] = {}

    def __contains__(self, call: T) -> bool:
        return call in self._places

    def __len__(self) -> int:
        return len(self._places)

    def is_free(self, access: Access) -> bool:
        """Whether a call that joined now would not have to wait."""
        return self._lines.keys().isdisjoint(access.clashes)

    def join(self, call: T, access: Access) -> bool:
        """Say whether the call is free at once."""
        place = self._places[call] = _Place(call, next(self._order), access)
        for line in map(self._lines.get, access.clashes):
            if line:
                line.waiters[place] = None
                place.awaited += 1
        for lock in access.locks:
            (self._lines.get(lock) or self._lines.setdefault(lock, _Line())).holders[place] = None
        return not place.awaited

    def leave(self, calls: Iterable[T]) -> list[T]:
        """The calls that are free now, earliest first. None is among those that leave."""
        places = [self._places.pop(call) for call in calls]
        for place in places:
            for lock in place.access.clashes if place.awaited else ():
                if line := self._lines.get(lock):
                    line.waiters.pop(place, None)
        freed = []
        for place in places:
            for lock in place.access.locks:
                line = self._lines[lock]
                del line.holders[place]
                for waiter in line.advance() if line.waiters else ():
                    waiter.awaited -= 1
                    if not waiter.awaited:
                        freed.append(waiter)
                if not line.holders:
                    del self._lines[lock]
        return [place.call for place in sorted(freed, key=lambda place: place.order)]

    def waiting(self) -> list[T]:
        return [call for call, place in self._places.items() if place.awaited]

    def blocker(self, call: T) -> tuple[T, Key] | None:
        """A call that this one waits for, and the resource that they share."""
        place = self._places.get(call)
        for lock in reversed(place.access.clashes) if place else ():
            if (line := self._lines.get(lock)) and place in line.waiters:
                return next(iter(line.holders)).call, lock[0]
        return None

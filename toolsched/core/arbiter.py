"""The arbiter: which ready calls of one scope, from any batch of the process, may overlap.

A call enters when its batch has seated it, and goes through two queues. In the first it waits until
every conflicting call that entered before it has left. In the second it waits for those that have
overtaken it. So conflicting calls start in the order in which they became ready, but for reads.

A read need not wait for a write that is itself still waiting in the first queue. It joins the
second at once, if it conflicts with no call there. Once the write has come to the second queue, no
more reads overtake it, so nobody starves.

A call leaves when none of its code runs any more. For a write that timed out, that is later than
its result. Once such a call is declared overdue, what conflicts with it is turned away.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, TypeVar

from toolsched.core.claims import Access, Key
from toolsched.core.lock_queue import LockQueue

T = TypeVar("T", bound=Hashable)


@dataclass(slots=True)
class Ruling(Generic[T]):
    """A refused call has left, and is paired with the overdue call that it conflicts with."""

    start: list[T] = field(default_factory=list)
    refused: list[tuple[T, T]] = field(default_factory=list)


class Arbiter(Generic[T]):
    def __init__(self) -> None:
        self.barriers_passed = 0  # claims that were read before one of these may be stale
        self._access: dict[T, Access] = {}  # in the order of entering
        self._in_order: LockQueue[T] = LockQueue()
        self._next: LockQueue[T] = LockQueue()
        self._overdue: dict[T, Access] = {}

    def __len__(self) -> int:
        return len(self._access)

    def enter(self, call: T, access: Access) -> Ruling[T]:
        for late, held in self._overdue.items():
            if held.conflicts_with(access):
                return Ruling(refused=[(call, late)])
        self._access[call] = access
        may_overtake = not access.writes and self._next.is_free(access)
        if may_overtake and not self._in_order.is_free(access):
            return Ruling(start=self._advance([call]))
        return Ruling(start=self._advance([call] if self._in_order.join(call, access) else []))

    def leave(self, call: T) -> Ruling[T]:
        """For a call that has ended, or that gives up its wait."""
        if call not in self._access:
            return Ruling()
        self._overdue.pop(call, None)
        self.barriers_passed += self._access[call].is_barrier
        return Ruling(start=self._remove([call]))

    def overdue(self, call: T) -> Ruling[T]:
        if call not in self._access:
            return Ruling()
        held = self._overdue[call] = self._access[call]
        waiting = [*self._in_order.waiting(), *self._next.waiting()]
        refused = [each for each in waiting if held.conflicts_with(self._access[each])]
        return Ruling(self._remove(refused), [(each, call) for each in refused])

    def blocker(self, call: T) -> tuple[T, Key] | None:
        """One call that this one waits for, and the resource that they share."""
        return self._in_order.blocker(call) or self._next.blocker(call)

    def blockers(self, call: T) -> list[T]:
        """All the calls that must leave before this one starts. It looks at every call."""
        if not self.blocker(call):
            return []
        earlier = takewhile(lambda each: each != call, self._access)
        overtakers = (each for each in self._access if each not in self._in_order)
        access = self._access[call]
        return [e for e in {*earlier, *overtakers} if self._access[e].conflicts_with(access)]

    def _advance(self, calls: Iterable[T]) -> list[T]:
        """Put calls in the second queue, and return those that may start."""
        return [call for call in calls if self._next.join(call, self._access[call])]

    def _remove(self, calls: list[T]) -> list[T]:
        for call in calls:
            del self._access[call]
        free = self._next.leave([call for call in calls if call in self._next])
        in_order = self._in_order.leave([call for call in calls if call in self._in_order])
        return free + self._advance(in_order)

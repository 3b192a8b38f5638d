"""The arbiter: which ready calls of one scope, from any batch of the process, may overlap.

A call enters when its batch has seated it, and may start once every conflicting call that entered
before it has left. So conflicting calls start in the order in which they became ready, and a call
waits only for calls that are ahead of it, which rules out both deadlock and starvation.

A call leaves when none of its code runs any more. For a thread that timed out, that is later than
its result. Once such a call is declared overdue, what conflicts with it is turned away.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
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
        self._lines: LockQueue[T] = LockQueue()
        self._overdue: dict[T, Access] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def enter(self, call: T, access: Access) -> Ruling[T]:
        for late, held in self._overdue.items():
            if held.conflicts_with(access):
                return Ruling(refused=[(call, late)])
        return Ruling(start=[call] if self._lines.join(call, access) else [])

    def leave(self, call: T) -> Ruling[T]:
        """For a call that has ended, or that gives up its wait."""
        if call not in self._lines:
            return Ruling()
        self._overdue.pop(call, None)
        self.barriers_passed += self._lines.access(call).is_barrier
        return Ruling(start=self._lines.leave([call]))

    def overdue(self, call: T) -> Ruling[T]:
        if call not in self._lines:
            return Ruling()
        held = self._overdue[call] = self._lines.access(call)
        lines = self._lines
        refused = [each for each in lines.waiting() if held.conflicts_with(lines.access(each))]
        return Ruling(lines.leave(refused), [(each, call) for each in refused])

    def blocker(self, call: T) -> tuple[T, Key] | None:
        return self._lines.blocker(call)

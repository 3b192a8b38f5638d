"""What a forked child keeps of its parent, and what it starts afresh."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_inherited: list[object] = []


def after_fork(hook: Callable[[], object]) -> None:
    """Call back in every forked child, which has none of its parent's other threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)


def never_finalize(*inherited: object) -> None:
    """In a forked child, keep these from being finalised, which could end what the parent uses."""
    _inherited.extend(inherited)


def clear_after_fork(*owned: list[Any] | dict[Any, Any]) -> None:
    """Empty these after a fork. What they held is the parent's."""

    def empty() -> None:
        for each in owned:
            never_finalize(each.copy())
            each.clear()

    after_fork(empty)


class PerProcess(Generic[T]):
    """The process's one object of a kind, made on first use. A forked child makes its own."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[None, T] = {}  # `setdefault` settles a race, with no lock to inherit
        clear_after_fork(self._made)

    def get(self) -> T:
        return self._made[None] if self._made else self._made.setdefault(None, self._make())

    def if_made(self) -> list[T]:
        return list(self._made.values())

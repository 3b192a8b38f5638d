"""The call that the current code runs in, for whatever a tool does through toolsched."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    """A running call. The batches that its tool starts are in its scope."""

    scope: str | None
    scheduler: object
    run_id: str
    turns: frozenset[str]  # the keys of its turn and of those around it
    inherit_doubt: Callable[[str], None]  # about a write that one of those batches made


current_caller: ContextVar[Caller | None] = ContextVar("toolsched caller", default=None)

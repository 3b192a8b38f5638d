"""The decision chain: may a call run beside others, and may it run twice?"""

from typing import NamedTuple

from toolsched.core.calls import Hints


class Decision(NamedTuple):
    parallel: bool
    reason: str


def override(hints: Hints, other: Hints | None) -> Hints:
    """`hints`, with each field that `other` declares taken from `other`."""
    declared = other.model_dump(exclude_none=True) if other else None
    return hints.model_copy(update=declared) if declared else hints


def decide(hints: Hints, *, stop_after: bool = False, listed: bool = False) -> Decision:
    """Apply the first rule that fits. `listed` says that the name is in `read_only_tools`."""
    if stop_after:
        return Decision(False, "stop_after")
    if hints.destructive:
        return Decision(False, "destructive")
    if hints.idempotent is not None:
        return Decision(hints.idempotent, "idempotent" if hints.idempotent else "not idempotent")
    if hints.read_only is not None:
        return Decision(hints.read_only, "read-only" if hints.read_only else "not read-only")
    if listed:
        return Decision(True, "in read_only_tools")
    return Decision(False, "undeclared")


def is_repeatable(hints: Hints) -> bool:
    return bool(hints.read_only if hints.repeatable is None else hints.repeatable)

"""The tags by which an operator finds runs, forms and calls. None takes a slot of any limit."""

from toolsched.runlog.entry import TurnEntry
from toolsched.settings import Settings
from toolsched.values.text import label

HAS_FAILURES = "has-failures"

_DEFAULT_SCOPE = Settings.model_fields["scope"].default


def of_scope(scope: str | None) -> list[str]:
    return [] if scope in (None, _DEFAULT_SCOPE) else [f"scope:{scope}"]


def of_batch(batch_id: str | None) -> list[str]:
    """Every delivery of a turn has this tag, as do its approval forms."""
    return [f"batch:{label(batch_id, 100)}"] if batch_id else []


def of_turn(turn: TurnEntry) -> list[str]:
    own = [] if turn.is_whole_run else [f"turn:{turn.number}", *turn.labels.tags]
    return own + of_batch(turn.batch_id)

"""Why a message ended, and what that means for its calls.

The providers' reasons do not clash, and compatible servers borrow each other's, so there is one
table. A reason that is not in it lets no call run.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from toolsched.values.text import label


class Kind(IntEnum):
    """From the mildest to the gravest. Past `CUT`, no call of the message runs."""

    NORMAL = 0
    CALLS = 1  # normal, and it promises calls
    CUT = 2  # at a limit, so only the last call may be short of its end
    UNFINISHED = 3
    MALFORMED = 4
    REFUSED = 5


_REASONS = {
    Kind.NORMAL: """
        stop end_turn stop_sequence pause_turn compaction complete completed eos eos_token""",
    Kind.CALLS: "tool_calls tool-calls tool_call tool_use function_call",
    Kind.CUT: """
        length model_length max_tokens max_output_tokens max_messages model_context_window_exceeded
        server_timeout reasoning_deadline_exceeded steered continuation incomplete""",
    Kind.UNFINISHED: """
        error failed cancelled abort queued in_progress insufficient_system_resource other
        image_other no_image too_many_tool_calls""",
    Kind.MALFORMED: """
        schema_enforcement_failed malformed_function_call malformed_response unexpected_tool_call
        missing_thought_signature""",
    Kind.REFUSED: """
        refusal content_filter safety recitation language blocklist prohibited_content spii
        image_safety image_prohibited_content image_recitation escalation pup_limited_disabled
        model_armor""",
}
KINDS = {reason: kind for kind, reasons in _REASONS.items() for reason in reasons.split()}
_NOT_YET = ("null", "finish_reason_unspecified")
_WORDS = {
    Kind.CUT: "cut",
    Kind.UNFINISHED: "cut",
    Kind.MALFORMED: "malformed",
    Kind.REFUSED: "refused",
}


@dataclass(frozen=True, order=True)
class Ending:
    """Of several that one message claims, `max` gives the one that counts."""

    kind: Kind = Kind.NORMAL
    detail: str = ""

    @property
    def fault(self) -> str | None:
        return f"{_WORDS[self.kind]}: {self.detail}" if self.kind in _WORDS else None


def spelled(reason: Any) -> str:
    """A reason as it is on the wire, though an SDK may have made it an enum. Empty for none."""
    word = str(getattr(reason, "value", reason) or "")
    return "" if word.lower() in _NOT_YET else word


def ending(reason: Any) -> Ending:
    if not (word := spelled(reason)):
        return Ending()
    detail = f"the message ended with '{label(word)}'"
    if word.lower() not in KINDS:
        return Ending(Kind.MALFORMED, f"{detail}, which toolsched does not know")
    return Ending(KINDS[word.lower()], detail)

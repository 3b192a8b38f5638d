"""Why a message ended, and what that means for its calls.

The providers' reasons do not clash, and compatible servers borrow each other's, so there is one
table. A reason that is not in it lets no call run.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from toolsched.values.text import label


class EndKind(IntEnum):
    """The ways for a message to end, mildest first. Past `CUT`, no call of the message runs."""

    NORMAL = 0
    CALLS = 1  # normal, and it promises calls
    CUT = 2  # at a limit, so only the last call may be short of its end
    UNFINISHED = 3
    MALFORMED = 4
    REFUSED = 5


_REASONS = {
    EndKind.NORMAL: """
        stop end_turn stop_sequence pause_turn compaction complete completed eos eos_token
        idle load unload""",
    EndKind.CALLS: "tool_calls tool-calls tool_call tool_use function_call requires_action",
    EndKind.CUT: """
        length model_length max_tokens max_output_tokens max_messages model_context_window_exceeded
        server_timeout reasoning_deadline_exceeded steered continuation incomplete
        budget_exceeded""",
    EndKind.UNFINISHED: """
        error failed cancelled abort queued in_progress insufficient_system_resource other
        image_other no_image too_many_tool_calls requires_continuation""",
    EndKind.MALFORMED: """
        schema_enforcement_failed malformed_function_call malformed_response unexpected_tool_call
        missing_thought_signature malformed_model_output malformed_tool_use""",
    EndKind.REFUSED: """
        refusal content_filter safety recitation language blocklist prohibited_content spii
        image_safety image_prohibited_content image_recitation escalation pup_limited_disabled
        model_armor guardrail_intervened content_filtered""",
}
KINDS = {reason: kind for kind, reasons in _REASONS.items() for reason in reasons.split()}
_NOT_YET = ("null", "finish_reason_unspecified")
_WORDS = {
    EndKind.CUT: "cut",
    EndKind.UNFINISHED: "cut",
    EndKind.MALFORMED: "malformed",
    EndKind.REFUSED: "refused",
}


@dataclass(frozen=True, order=True)
class MessageEnd:
    """How a message ended. Of several ends that it claims, `max` gives the one that counts."""

    kind: EndKind = EndKind.NORMAL
    detail: str = ""

    @property
    def fault(self) -> str | None:
        return f"{_WORDS[self.kind]}: {self.detail}" if self.kind in _WORDS else None


UNFINISHED = MessageEnd(EndKind.UNFINISHED, "the message has no stop reason yet")


def spelled(reason: Any) -> str:
    """A reason as it is on the wire, though an SDK may have made it an enum. Empty for none."""
    word = str(getattr(reason, "value", reason) or "")
    return "" if word.lower() in _NOT_YET else word


def ending(reason: Any) -> MessageEnd:
    if not (word := spelled(reason)):
        return MessageEnd()
    detail = f"the message ended with '{label(word)}'"
    if word.lower() not in KINDS:
        return MessageEnd(EndKind.MALFORMED, f"{detail}, which toolsched does not know")
    return MessageEnd(KINDS[word.lower()], detail)

"""Turns what a tool returned or raised into an `Outcome`. Rendering never fails a call."""

import reprlib
import traceback
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from toolsched.core.approvals import Approval
from toolsched.core.calls import Media, Outcome
from toolsched.core.errors import Pending, ToolError, ToolInterrupted
from toolsched.threads import run_in_thread
from toolsched.tools.pictures import Attachment, attachment, is_image, media
from toolsched.values.plain import Plain
from toolsched.values.text import describe, to_json


@dataclass(frozen=True)
class Rendered:
    """Returned by a built-in tool whose text for the model is not simply its value."""

    value: Any
    text: str
    media: tuple[Media, ...] = ()


def returned(value: Any) -> Outcome:
    """Render a value now, before a later call can change it."""
    return _Rendering(value).outcome()


async def areturned(value: Any) -> Outcome:
    """`returned`, with pictures drawn off the loop."""
    draft = _Rendering(value)
    has_drawing = any(map(callable, draft.attachments))
    return await run_in_thread(draft.outcome) if has_drawing else draft.outcome()


def raised(error: BaseException) -> Outcome:
    if waiting := _approvals_in(error):
        return Outcome.pending(*waiting)
    kind, text = type(error).__name__, describe(error)
    if isinstance(error, ToolError):
        text = text.removeprefix(f"{kind}: ")
    is_lost = isinstance(error, ToolInterrupted)
    outcome = Outcome.interrupted(text) if is_lost else Outcome.error(text, kind)
    return replace(outcome, exception=error, traceback=_traceback(error))


def _approvals_in(error: BaseException) -> list[Approval]:
    """Those of a `Pending`, or of a task group's error in which every task has raised one."""
    if isinstance(error, BaseExceptionGroup):
        found = [_approvals_in(each) for each in error.exceptions]
        return [approval for each in found for approval in each] if all(found) else []
    return list(error.approvals) if isinstance(error, Pending) else []


def _traceback(error: BaseException) -> str:
    """From the tool's own frame on. A failure that toolsched has worded has none."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("toolsched."):
        frames = frames.tb_next
    if not frames and isinstance(error, ToolError):
        return ""
    try:
        return "".join(traceback.format_exception(type(error), error, frames))
    except Exception:  # its class may override anything
        return ""


def _nested_attachment(value: Any) -> Attachment | None:
    """Nested bytes that are no image, such as a digest, stay in their place."""
    found = attachment(value)
    return None if found and isinstance(value, bytes | bytearray) and not is_image(found) else found


class _Rendering(Plain):
    """A value's text, with its binary parts set aside. The text names all that it cannot show."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.attachments: list[Attachment] = []
        if isinstance(value, Rendered):
            self._value, self._lines = value.value, [value.text]
            self.attachments += value.media
            return
        self._value = value
        try:
            self._lines = self._parts(value)
        except Exception as error:
            self._lines = [self.failed(value, error)]

    def outcome(self) -> Outcome:
        lines, drawn = list(self._lines), []
        for number, each in enumerate(self.attachments, 1):
            try:
                drawn.append(each if isinstance(each, Media) else media(each()))
            except Exception as error:
                lines.append(f"[attachment {number} could not be drawn: {describe(error)}]")
        return Outcome("ok", "\n".join(lines), self._value, tuple(drawn))

    def convert(self, value: Any) -> Any:
        if (found := _nested_attachment(value)) is None:
            return super().convert(value)
        self.attachments.append(found)
        return f"[attachment {len(self.attachments)}]"

    def is_special(self, value: Any) -> bool:
        return super().is_special(value) or _nested_attachment(value) is not None

    def formless(self, value: Any) -> str:
        return f"[no JSON form for this {type(value).__name__}; its repr is {value!r}]"

    def failed(self, value: Any, error: Exception) -> str:
        what = f"no JSON form for this {type(value).__name__} ({describe(error)})"
        return f"[{what}; its shortened repr is {reprlib.repr(value)}]"

    def _parts(self, value: Any) -> list[str]:
        """A list that holds binary data is a sequence of parts, each with a line of its own."""
        is_list = isinstance(value, list | tuple) and not hasattr(value, "_fields")
        parts = value if is_list else [value]
        if all(attachment(part) is None for part in parts):
            return [self._text(value)]
        lines = []
        for part in parts:
            if (found := attachment(part)) is None:
                lines.append(self._text(part))
            else:
                self.attachments.append(found)
        return lines

    def _text(self, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, str):
            return value
        return str(value) if isinstance(value, PurePath) else to_json(value, self)

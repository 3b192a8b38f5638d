"""A call's lines in the UI's log, which shows them as plain text and makes links of addresses.

A log line is the one place on a task run's page that costs no request of its own.
"""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from toolsched.core.calls import Status
from toolsched.runlog.entry import Cause, LogEntry, TurnEntry
from toolsched.runlog.replay import short_id
from toolsched.spill.preview import clip, fits
from toolsched.spill.spiller import Saved
from toolsched.values.text import duration, label, size_text, to_json, utf8

_NOTABLE_SECONDS = 0.05
_HEAD_LINES, _TAIL_LINES = 12, 6


class Value(NamedTuple):
    """A call's arguments, result, binary data or traceback, as the run log has it."""

    name: str
    text: str
    saved: Saved | None = None  # the whole of it

    @property
    def size(self) -> int:
        if self.saved:
            return self.saved.spill.size
        return len(self.text if self.text.isascii() else utf8(self.text))


def call_name(entry: LogEntry) -> str:
    """The name of the call's task run."""
    return f"{label(entry.tool)} {label(entry.id)}".strip() or "call"


def run_time(entry: LogEntry) -> str:
    began, ended = entry.started, entry.ended
    return duration((ended - began).total_seconds()) if began and ended else ""


def cause_of_wait(entry: LogEntry, cap: int) -> str:
    """Empty for a wait that nobody would notice."""
    is_notable = entry.wait >= _NOTABLE_SECONDS
    return told(entry.cause, entry.holder, cap) if entry.cause and is_notable else ""


def told(cause: Cause, holder: str, cap: int) -> str:
    """The resource comes from the arguments, of which a cap of 0 sends none."""
    return (str(cause) if cap else cause.text) + (f". See {holder}" if holder else "")


def level(entry: LogEntry, status: Status) -> int:
    is_new_error = status in ("error", "interrupted") and not entry.is_resumed
    return logging.ERROR if is_new_error else logging.WARNING if entry.is_failure else logging.INFO


def about(entry: LogEntry, news: str) -> str:
    """A line that names the call and its turn."""
    return f"{call_name(entry)}: {news}" + (f" ({turn})" if (turn := str(entry.turn)) else "")


def of_turn(turn: TurnEntry) -> str:
    """The labels that its calls' own lines leave out."""
    tags, metadata = turn.labels.tags, turn.labels.metadata
    parts = [f"{str(turn) or 'A batch'} begins"]
    parts += [f"tags: {', '.join(tags)}"] if tags else []
    return "\n".join([*parts, f"metadata: {to_json(metadata)}"] if metadata else parts)


def of_start(entry: LogEntry, values: Iterable[Value], cap: int) -> str:
    return _line(entry, "started", values, cap)


def of_end(entry: LogEntry, status: Status, values: Iterable[Value], cap: int) -> str:
    if entry.is_resumed:
        how = f"{status}, as stored by an earlier attempt. It did not run again"
    else:
        how = f"{status} in {took}" if (took := run_time(entry)) else status
    return _line(entry, how, values, cap)


def both_ends(text: str) -> str:
    """The first and last lines, few enough to share a screen with what follows them."""
    shown = text.rstrip("\n").split("\n")
    if len(shown) > _HEAD_LINES + _TAIL_LINES + 1:
        shown[_HEAD_LINES:-_TAIL_LINES] = ["[…]"]
    return "\n".join(shown)


def _line(entry: LogEntry, how: str, values: Iterable[Value], cap: int) -> str:
    parts = [about(entry, how)]
    if cause := cause_of_wait(entry, cap):
        parts.append(f"waited {duration(entry.wait)}: {cause}")
    parts += [_shown(entry, value, cap) for value in values if cap and (value.text or value.saved)]
    return "\n".join(parts)


def _shown(entry: LogEntry, value: Value, cap: int) -> str:
    text = clip(value.text, cap).rstrip("\n")
    if not value.saved and fits(value.text, cap):
        return f"{value.name}:\n{text}" if "\n" in text else f"{value.name}: {text}"
    size, whole = size_text(value.size), _whole(entry, value)
    if not text:
        return f"{value.name}, {size}. {whole}"
    return f"{value.name}, cut from {size}. {whole}\n{both_ends(text)}"


def _whole(entry: LogEntry, value: Value) -> str:
    if not value.saved:
        return f"Read it whole with `toolsched show {short_id(entry.spiller.run_id)}`"
    if not value.saved.link:
        return f"Read it whole with `toolsched spill cat {value.saved.spill.locator}`"
    return f"Open it whole: {value.saved.link.url}"

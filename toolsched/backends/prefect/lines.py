"""A call's lines in the UI's log, which shows them as plain text.

A log line is the one place on a task run's page that costs no request of its own.
"""

import logging

from toolsched.core.calls import Status
from toolsched.runlog.entry import Cause, LogEntry
from toolsched.spill.preview import clip
from toolsched.values.text import duration, label

_NOTABLE_SECONDS = 0.05


def call_name(entry: LogEntry) -> str:
    """That of its task run."""
    return f"{label(entry.tool)} {label(entry.id)}".strip() or "call"


def run_time(entry: LogEntry) -> str:
    began, ended = entry.started, entry.ended
    return duration((ended - began).total_seconds()) if began and ended else ""


def cause_of_wait(entry: LogEntry, cap: int) -> str:
    """Nothing for a wait that nobody would notice."""
    return told(entry.cause, cap) if entry.cause and entry.wait >= _NOTABLE_SECONDS else ""


def told(cause: Cause, cap: int) -> str:
    """The resource comes from the arguments, of which a cap of 0 sends none."""
    return str(cause) if cap else cause.text


def level(entry: LogEntry, status: Status) -> int:
    is_new_error = status in ("error", "interrupted") and not entry.is_resumed
    return logging.ERROR if is_new_error else logging.WARNING if entry.is_failure else logging.INFO


def of_start(entry: LogEntry, arguments: str, cap: int) -> str:
    return _line(entry, "started", cap, arguments=arguments)


def of_end(entry: LogEntry, status: Status, arguments: str, text: str, cap: int) -> str:
    if entry.is_resumed:
        how = f"{status}, as stored by an earlier attempt. It did not run again"
    else:
        how = f"{status} in {took}" if (took := run_time(entry)) else status
    line = _line(entry, how, cap, arguments=arguments, result=text)
    return f"{line}\n{clip(entry.traceback, cap).rstrip()}" if cap and entry.traceback else line


def _line(entry: LogEntry, how: str, cap: int, **values: str) -> str:
    parts = [f"{call_name(entry)}: {how}"]
    if cause := cause_of_wait(entry, cap):
        parts.append(f"waited {duration(entry.wait)}: {cause}")
    for name, value in values.items():
        if cap and value:
            shown = clip(value, cap).rstrip("\n")
            parts.append(f"{name}:\n{shown}" if "\n" in shown else f"{name}: {shown}")
    return "\n".join(parts)

"""A run's summary: failures first, then the other calls, and a diagram while that is readable."""

import heapq
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from toolsched.backends.prefect.lines import call_name, cause_of_wait, run_time
from toolsched.backends.prefect.markdown import code, unbroken
from toolsched.core.calls import Status
from toolsched.runlog.entry import LogEntry
from toolsched.spill.spiller import Saved
from toolsched.values.diagram import mermaid
from toolsched.values.text import duration, label, size_text

_MOST_ROWS = 200
_MOST_NODES = 24
_MOST_ACROSS = 4  # a longer chain is drawn downward, or the UI would shrink it to fit
_LONG_WAIT_SECONDS = 1
_MARKS = {"ok": "✓", "error": "✗", "skipped": "○", "interrupted": "◐", "pending": "…"}


@dataclass(order=True, slots=True)
class _Row:
    interest: tuple[int, ...]
    entry: LogEntry = field(compare=False)
    status: Status = field(compare=False)
    saved: Saved | None = field(compare=False)
    error: str = field(compare=False)


class Summary:
    """However long the run, it keeps only the rows of most interest. Any thread may add one."""

    def __init__(self, cap: int, task_url: Callable[[object], str]) -> None:
        self.has_failures = False
        self._cap = cap
        self._task_url = task_url
        self._lock = threading.Lock()
        self._rows: list[_Row] = []  # a heap

    def add(self, entry: LogEntry, status: Status, text: str, saved: Saved | None) -> None:
        is_error = status in ("error", "interrupted")
        has_waited = entry.longest_wait >= _LONG_WAIT_SECONDS and entry.is_shown
        interest = (is_error, entry.is_failure, bool(saved), has_waited, -entry.number)
        error = text[: min(self._cap, 200)].removeprefix("Error: ") if entry.is_failure else ""
        with self._lock:
            self.has_failures |= entry.is_failure
            push = heapq.heappush if len(self._rows) < _MOST_ROWS else heapq.heappushpop
            push(self._rows, _Row(interest, entry, status, saved, error))

    def markdown(self, counts: Counter[Status]) -> str | None:
        with self._lock:
            rows = sorted(self._rows, key=lambda row: (not row.interest[0], row.entry.number))
        if not rows:
            return None
        parts = []
        if failures := [row for row in rows if row.entry.is_failure]:
            parts += ["### Failed", self._table(failures, "Error")]
        if others := [row for row in rows if not row.entry.is_failure]:
            parts += ["### The other calls"] * bool(failures) + [self._table(others, "Runs")]
        if (more := counts.total() - len(rows)) > 0:
            parts.append(f"The run log has {more:,} more. Each call is also in the Logs tab.")
        elif len(rows) <= _MOST_NODES and any(_edges(row.entry) for row in rows):
            parts.append(_diagram(sorted(rows, key=lambda row: row.entry.number)))
        return "\n\n".join(parts)

    def _table(self, rows: list[_Row], third: str) -> str:
        head = [
            f"| Call | Result | {third} | Took | Waited |",
            "|---|---|---|--:|---|",
        ]
        return "\n".join([*head, *(f"| {' | '.join(self._cells(row))} |" for row in rows)])

    def _cells(self, row: _Row) -> list[str]:
        entry, saved = row.entry, row.saved
        name = code(call_name(entry), 121)
        call = f"{'↳ ' if entry.parent else ''}[{name}](<{self._task_url(entry.task_run_id)}>)"
        result = unbroken(f"{_MARKS[row.status]} {row.status}") + " (stored)" * entry.is_resumed
        if saved:
            size = unbroken(size_text(saved.spill.size))
            result += f" [{size}](<{saved.link.url}>)" if saved.link else f" {size}"
        third = code(row.error, 160) if entry.is_failure else entry.why
        cause = cause_of_wait(entry, self._cap)
        waited = f"{unbroken(duration(entry.wait))}: {code(cause, 400)}" if cause else ""
        return [call, result, third, unbroken(run_time(entry)), waited]


def _edges(entry: LogEntry) -> list[int]:
    waited = [number for number, _ in entry.waited_for]
    return waited or ([entry.parent.number] if entry.parent else [])


def _diagram(rows: list[_Row]) -> str:
    nodes, depths = {}, Counter[int]()
    for row in rows:
        entry, edges = row.entry, _edges(row.entry)
        caption = f"{_MARKS[row.status]} {label(entry.tool, 30)} {label(entry.id, 40)}"
        nodes[entry.number] = caption, edges
        depths[entry.number] = 1 + max((depths[each] for each in edges), default=0)
    direction = "TD" if max(depths.values()) > _MOST_ACROSS else "LR"
    return f"```mermaid\n{mermaid(nodes, direction)}\n```"

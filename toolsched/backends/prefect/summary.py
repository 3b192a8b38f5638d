"""A run's summary: its calls by turn, failures first, and a diagram while that is readable."""

import heapq
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from toolsched.backends.prefect.lines import Value, call_name, cause_of_wait, run_time
from toolsched.backends.prefect.markdown import code, unbroken
from toolsched.core.calls import Status
from toolsched.runlog.entry import LogEntry, TurnEntry
from toolsched.spill.spiller import Saved
from toolsched.values.diagram import mermaid
from toolsched.values.text import duration, label, size_text

_MOST_ROWS = 200
_MOST_NODES = 24
_MOST_ACROSS = 4  # a longer chain is drawn downward, or the UI would shrink it to fit
_LONG_WAIT_SECONDS = 1
_LARGE_BYTES = 1000
_FAILED, _BESIDE, _OTHERS = "Failed", "The other calls of those turns", "The other calls"
_MARKS = {"ok": "✓", "error": "✗", "skipped": "○", "interrupted": "◐", "pending": "…"}


@dataclass(order=True, slots=True)
class _Row:
    interest: list[int]
    entry: LogEntry = field(compare=False)
    status: Status = field(compare=False)
    size: int = field(compare=False)
    saved: Saved | None = field(compare=False)
    error: str = field(compare=False)


class Summary:
    """However long the run, it keeps only the rows of most interest. Any thread may add one."""

    def __init__(self, cap: int, task_url: Callable[[object], str]) -> None:
        self.has_failures = False
        self.counts = Counter[Status]()
        self._cap = cap
        self._task_url = task_url
        self._lock = threading.Lock()
        self._rows: list[_Row] = []  # a heap
        self._largest: _Row | None = None

    def add(self, entry: LogEntry, status: Status, result: Value) -> None:
        turn, is_error = entry.turn, status in ("error", "interrupted")
        has_waited = entry.longest_wait >= _LONG_WAIT_SECONDS and entry.is_shown
        error = result.text[: min(self._cap, 200)] if entry.is_failure else ""
        with self._lock:
            if entry.is_failure and not turn.has_failures:
                self.has_failures = turn.has_failures = True
                self._promote(turn)
            interest: list[int] = [
                is_error,
                entry.is_failure,
                turn.has_failures,
                bool(result.saved),
            ]
            ranks = [*interest, has_waited, turn.number, -entry.number]
            row = _Row(ranks, entry, status, result.size, result.saved, error)
            push = heapq.heappush if len(self._rows) < _MOST_ROWS else heapq.heappushpop
            push(self._rows, row)
            self.counts[status] += 1
            if row.size > (self._largest.size if self._largest else _LARGE_BYTES):
                self._largest = row

    def markdown(self) -> str | None:
        with self._lock:
            rows = sorted(self._rows, key=lambda row: (row.entry.turn.number, row.entry.number))
            more = self.counts.total() - len(rows)
        if not rows:
            return None
        parts = []
        if largest := self._largest:
            turn = _turn(largest.entry.turn)
            of = self._call(largest.entry) + (f" in {turn}" if turn else "")
            parts.append(f"The largest result is {_size(largest)}, of {of}.")
        has_turns = rows[0].entry.turn is not rows[-1].entry.turn
        sections = {title: list[_Row]() for title in (_FAILED, _BESIDE, _OTHERS)}
        for row in rows:
            is_beside = has_turns and row.entry.turn.has_failures
            title = _FAILED if row.entry.is_failure else _BESIDE if is_beside else _OTHERS
            sections[title].append(row)
        for title, section in sections.items():
            if section:
                parts += [f"### {title}"] * self.has_failures
                parts.append(self._table(section, "Error" if title == _FAILED else "Runs"))
        if more:
            parts.append(f"The run log has {more:,} more. Each call is also in the Logs tab.")
        elif len(rows) <= _MOST_NODES and any(_edges(row.entry) for row in rows):
            parts.append(_diagram(sorted(rows, key=lambda row: row.entry.number)))
        return "\n\n".join(parts)

    def _promote(self, turn: TurnEntry) -> None:
        """The turn has had its first failure, so its earlier calls are now of interest too."""
        for row in self._rows:
            row.interest[2] |= row.entry.turn is turn
        heapq.heapify(self._rows)

    def _table(self, rows: list[_Row], third: str) -> str:
        table = [f"| Call | Result | {third} | Took | Waited |", "|---|---|---|--:|---|"]
        for turn, calls in groupby(rows, lambda row: row.entry.turn):
            if heading := _turn(turn):
                table.append(f"| {heading} | | | | |")
            table += [f"| {' | '.join(self._cells(row))} |" for row in calls]
        return "\n".join(table)

    def _call(self, entry: LogEntry) -> str:
        return f"[{code(call_name(entry), 121)}](<{self._task_url(entry.task_run_id)}>)"

    def _cells(self, row: _Row) -> list[str]:
        entry = row.entry
        call = "↳ " * bool(entry.parent) + self._call(entry)
        result = unbroken(f"{_MARKS[row.status]} {row.status}") + " (stored)" * entry.is_resumed
        result += f" {_size(row)}" if row.saved or row.size > _LARGE_BYTES else ""
        third = code(row.error.removeprefix("Error: "), 160) if entry.is_failure else entry.why
        cause = cause_of_wait(entry, self._cap)
        waited = f"{unbroken(duration(entry.wait))}: {code(cause, 600)}" if cause else ""
        return [call, result, third, unbroken(run_time(entry)), waited]


def _turn(turn: TurnEntry) -> str:
    names = code(turn.labels.name or ""), code(turn.batch_id or "", 100)
    return "" if turn.is_whole_run else " ".join(filter(None, [f"**Turn {turn.number}**", *names]))


def _size(row: _Row) -> str:
    size = unbroken(size_text(row.size))
    return f"[{size}](<{row.saved.link.url}>)" if row.saved and row.saved.link else size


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

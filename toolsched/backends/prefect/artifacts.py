"""What the Prefect UI shows of a run's calls: their lines, each spill, and a summary.

Only the durable copy comes here, and always bounded. Text from a model or a tool goes into a log
line, a fence or a code span, where nothing formats it or fetches anything for it.
"""

import logging
import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

from toolsched.backends.prefect import lines
from toolsched.backends.prefect.lines import Value
from toolsched.backends.prefect.live_summary import LiveSummary
from toolsched.backends.prefect.markdown import code, fence
from toolsched.backends.prefect.outbox import RunRecords
from toolsched.backends.prefect.server import Server
from toolsched.backends.prefect.summary import Summary
from toolsched.backends.prefect.work_queue import WorkQueue
from toolsched.core.calls import Status
from toolsched.runlog.durable import Part
from toolsched.runlog.entry import LogEntry
from toolsched.runlog.log import now
from toolsched.spill.preview import clip, fits
from toolsched.spill.spiller import Bounded, Saved
from toolsched.values.text import printable, size_text

logger = logging.getLogger("toolsched")

_WARNING_BYTES = 3000
_MOST_LINKED = 10
_MOST_QUEUED = 500  # beyond that, a line names the run log in place of a link


class Report:
    """A run's `Publisher`. It shows at most `cap` bytes of any value, and links to the rest."""

    def __init__(self, server: Server, records: RunRecords, run_id: str, cap: int) -> None:
        self.summary = Summary(cap, server.task_url)
        self.live_summary = LiveSummary(server, records, self.summary, run_id)
        self.queue = WorkQueue(server.storing)
        self.still_running: dict[Future[Any], LogEntry] = {}  # writes whose calls have ended
        self._records = records
        self._cap = cap

    def log(
        self,
        level: int,
        message: str,
        task_run_id: UUID | None = None,
        key: object = None,
        time: datetime | None = None,
    ) -> None:
        line = {"name": "toolsched", "level": level, "message": printable(message)}
        line["timestamp"] = (time or now()).isoformat()
        self._records.log(line | _of_task(task_run_id), key)

    def warn(self, message: str) -> None:
        logger.warning("%s", printable(message))
        self.log(logging.WARNING, clip(message, _WARNING_BYTES))

    def started(self, entry: LogEntry) -> None:
        if self._cap:
            self._once_stored(entry, [_arguments(entry)], partial(self._log_start, entry))

    def spilled(self, entry: LogEntry, part: Part, saved: Saved, preview: str) -> None:
        about = f"**{size_text(saved.spill.size)}.** The {part} of {code(lines.call_name(entry))}"
        artifact = {
            "key": spill_key(part, entry.tool, entry.id),
            "type": "markdown",
            "description": about
            + ("" if entry.turn.is_whole_run else f", turn {entry.turn.number}"),
            "data": spill_markdown(part, saved, preview, self._cap),
        }
        self._records.attach(artifact | _of_task(entry.task_run_id))

    def settled(self, entry: LogEntry, status: Status, result: Bounded, data: list[Saved]) -> None:
        values = [_arguments(entry), Value("result", result.text, result.saved)]
        values += [Value("data", "", each) for each in data[:_MOST_LINKED]]
        values.append(Value("traceback", entry.traceback))
        self._once_stored(entry, values, partial(self._log_end, entry, status))
        if (code_ended := entry.code_ended) and not code_ended.done():
            self.still_running[code_ended] = entry
            news = "its code is still running, as it cannot be stopped from outside"
            self.log(logging.WARNING, lines.about(entry, news), entry.task_run_id)
            code_ended.add_done_callback(self._log_stop)
        entry.code_ended = None  # it will hold the tool's value

    def _once_stored(
        self, entry: LogEntry, values: list[Value], publish: Callable[[list[Value]], None]
    ) -> None:
        """Publish values, after the store has been given each that is too long to be shown."""
        is_cut = any(self._needs_storing(entry, value) for value in values)
        if is_cut and len(self.queue) < _MOST_QUEUED:
            self.queue.add(lambda: publish([self._stored(entry, value) for value in values]))
        else:
            publish(values)

    def _needs_storing(self, entry: LogEntry, value: Value) -> bool:
        if not self._cap or value.saved or fits(value.text, self._cap):
            return False
        # Not if spill is off, nor if the value is over its cap and the store has just refused it.
        spill_cap = entry.cap(entry.spiller.store.policy.max_inline_bytes)
        return spill_cap is not None and fits(value.text, spill_cap)

    def _stored(self, entry: LogEntry, value: Value) -> Value:
        spiller = entry.spiller
        if not (self._needs_storing(entry, value) and (spiller.store.is_s3 or spiller.viewer())):
            return value
        if entry.turn.is_whole_run:  # its caller would wait for the pin's removal
            spiller = replace(spiller, pin=None)
        kind = "args" if value.name == "arguments" else entry.label
        return value._replace(saved=spiller.save(value.text, entry.id, kind))

    def _log_start(self, entry: LogEntry, values: list[Value]) -> None:
        """The line of a short call's end takes this one's place before it is sent."""
        if not entry.ended:
            line, id_ = lines.of_start(entry, values, self._cap), entry.task_run_id
            self.log(logging.INFO, line, id_, key=id_, time=entry.started)

    def _log_end(self, entry: LogEntry, status: Status, values: list[Value]) -> None:
        _, result, *data, _ = values
        if data and not result.saved:
            result = result._replace(saved=data[0].saved)
        self.summary.add(entry, status, result)
        if (is_notable := entry.is_failure or bool(result.saved)) or not entry.turn.is_whole_run:
            self.live_summary.changed(is_notable=is_notable)
        # A skip is as a rule one of many with one cause, which its task run's state gives.
        is_one_of_many = status == "skipped" and not entry.is_shown and self._records.is_flooded
        if (self._cap or entry.is_failure or entry.is_shown) and not is_one_of_many:
            line, id_ = lines.of_end(entry, status, values, self._cap), entry.task_run_id
            self.log(lines.level(entry, status), line, id_, key=id_, time=entry.ended)

    def _log_stop(self, code_ended: Future[Any]) -> None:
        entry = self.still_running.pop(code_ended)
        self.log(logging.INFO, lines.about(entry, "its code has now ended"), entry.task_run_id)


def _arguments(entry: LogEntry) -> Value:
    return Value("arguments", entry.preview, entry.saved_arguments)


def _of_task(task_run_id: UUID | None) -> dict[str, str]:
    return {"task_run_id": str(task_run_id)} if task_run_id else {}


def spill_key(part: Part, name: str, id_: str) -> str:
    kind = "spill" if part == "result" else part
    return re.sub(r"[^a-z0-9]+", "-", f"{kind}-{name[:40]}-{id_[:40]}".lower()).strip("-")


def spill_markdown(part: Part, saved: Saved, preview: str, cap: int) -> str:
    """A spill's artifact: its link, at most `cap` bytes of its preview, and its locator."""
    spill, link, text = saved.spill, saved.link, clip(preview, cap) if cap else ""
    size = size_text(spill.size)
    if not link:
        opening = f"**{size}.** No viewer serves this store; `toolsched spill cat` reads it."
    else:
        opening = f"### [Open the whole {part} ({size})](<{link.url}>)"
        if link.expires:
            opening += f"\n\nThe link expires on {link.expires:%Y-%m-%d at %H:%M} UTC."
    parts = [opening, fence(lines.both_ends(text))] if text else [opening]
    facts = f"locator  {spill.locator}\nsize     {spill.size:,} bytes\nsha256   {spill.sha256}"
    return "\n\n".join([*parts, fence(facts)])

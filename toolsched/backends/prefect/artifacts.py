"""What the Prefect UI shows of a run's calls: their lines, each spill, and a summary.

Only the durable copy comes here, and always bounded. Text from a model or a tool goes into a log
line, a fence or a code span, where nothing formats it or fetches anything for it.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable
from uuid import UUID

from toolsched.backends.prefect import lines
from toolsched.backends.prefect.markdown import code, fence
from toolsched.backends.prefect.outbox import RunRecords
from toolsched.backends.prefect.summary import Summary
from toolsched.core.calls import Status
from toolsched.runlog.durable import Part
from toolsched.runlog.entry import LogEntry
from toolsched.runlog.log import now
from toolsched.spill.preview import clip
from toolsched.spill.spiller import Saved
from toolsched.values.text import printable, size_text, tally

logger = logging.getLogger("toolsched")

_WARNING_BYTES = 3000
_HEAD_LINES, _TAIL_LINES = 12, 6


class Report:
    """A run's `Publisher`. It shows at most `cap` bytes of any value."""

    def __init__(self, records: RunRecords, task_url: Callable[[object], str], cap: int) -> None:
        self.summary = Summary(cap, task_url)
        self._records = records
        self._cap = cap

    def log(
        self, level: int, message: str, task_run_id: UUID | None = None, key: object = None
    ) -> None:
        line = {"name": "toolsched", "level": level, "message": printable(message)}
        line["timestamp"] = now().isoformat()
        self._records.log(line | _of_task(task_run_id), key)

    def warn(self, message: str) -> None:
        logger.warning("%s", printable(message))
        self.log(logging.WARNING, clip(message, _WARNING_BYTES))

    def started(self, entry: LogEntry) -> None:
        """The line of a short call's end takes this one's place before it is sent."""
        if self._cap:
            line = lines.of_start(entry, entry.preview, self._cap)
            self.log(logging.INFO, line, entry.task_run_id, key=entry.task_run_id)

    def spilled(self, entry: LogEntry, part: Part, saved: Saved, preview: str) -> None:
        key = spill_key(part, entry.tool, entry.id)
        about = f"The {part} of {code(entry.tool)}, call {code(entry.id)}"
        markdown = spill_markdown(part, saved, preview, self._cap)
        self._attach(key, markdown, about, entry.task_run_id)

    def settled(self, entry: LogEntry, status: Status, text: str, saved: Saved | None) -> None:
        self.summary.add(entry, status, text, saved)
        # A skip is as a rule one of many with one cause, which its task run's state gives.
        is_one_of_many = status == "skipped" and not entry.is_shown and self._records.is_flooded
        if (self._cap or entry.is_failure or entry.is_shown) and not is_one_of_many:
            line = lines.of_end(entry, status, entry.preview, text, self._cap)
            self.log(lines.level(entry, status), line, entry.task_run_id, key=entry.task_run_id)

    def summarise(self, counts: Counter[Status]) -> None:
        if markdown := self.summary.markdown(counts):
            self._attach("toolsched-summary", markdown, tally(counts), None)

    def _attach(self, key: str, markdown: str, about: str, task_run_id: UUID | None) -> None:
        artifact = {"key": key, "type": "markdown", "description": about, "data": markdown}
        self._records.attach(artifact | _of_task(task_run_id))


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
    parts = [opening, fence(_glance(text))] if text else [opening]
    facts = f"locator  {spill.locator}\nsize     {spill.size:,} bytes\nsha256   {spill.sha256}"
    return "\n\n".join([*parts, fence(facts)])


def _glance(text: str) -> str:
    """The first and last lines, few enough to share a screen with what follows them."""
    shown = text.rstrip("\n").split("\n")
    if len(shown) > _HEAD_LINES + _TAIL_LINES + 1:
        shown[_HEAD_LINES:-_TAIL_LINES] = ["[…]"]
    return "\n".join(shown)

"""The persistence lane: shapes, spills, logs and publishes calls off their path.

A record that needs neither the store nor a shaper is logged on the spot. Any other gets a thread,
so one slow write delays nothing but its own result. Batches bound the number of those threads by
starting no call while the lane is crowded.
"""

import asyncio
import json
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Any, Literal, Protocol
from uuid import UUID

from toolsched.core.calls import Media, Outcome, Result, Status
from toolsched.core.errors import StoreError
from toolsched.core.text import describe, label, to_json
from toolsched.runlog.log import LogWriter, now
from toolsched.runlog.shapers import Record, Shaper, shape
from toolsched.spill import budget
from toolsched.spill.preview import fits
from toolsched.spill.spiller import Bounded, Saved, Spiller
from toolsched.threads import spawn
from toolsched.tools.render import IMAGE_TYPES

_LONGEST_ID = 500
_LARGEST_IMAGE = 3_750_000  # 5 MB in base64, the least that the providers take


@dataclass(slots=True, eq=False)
class Entry:
    """A call as the lane knows it. `spill` is its tool's setting."""

    number: int
    id: str
    tool: str
    parent: "Entry | None"
    spill: bool | int
    task_run_id: UUID
    arguments: str = "{}"
    waited_for: list[tuple[int, str]] = field(default_factory=list)  # numbers and ids
    slot_wait: float = 0
    why: str = ""
    started: datetime | None = None
    ended: datetime | None = None

    @property
    def label(self) -> str:
        return "dispatch" if self.parent else "result"


class Publisher(Protocol):
    """Where the durable copy goes beside the log. Its methods return at once."""

    def warn(self, message: str) -> None: ...
    def publish(self, entry: Entry, status: Status, text: str, spills: list[Saved]) -> None: ...


class Lane:
    def __init__(
        self,
        run_id: str,
        log: LogWriter,
        spiller: Spiller,
        shapers: Sequence[Shaper],
        publisher: Publisher,
    ) -> None:
        self.numbers = count(1)
        self.counts: Counter[Status] = Counter()
        self._run_id = run_id
        self._log = log
        self._spiller = spiller
        self._cap = spiller.store.policy.max_inline_bytes
        self._shapers = shapers
        self._publisher = publisher
        self._lock = threading.Lock()
        self._pending: dict[Entry, Future[None]] = {}
        self._shrunk: Future[None] = Future()

    def start(self, entry: Entry) -> None:
        entry.started = now()
        if self._is_quick(entry, entry.arguments):
            self._log_start(entry)
        else:
            self._defer(entry, lambda _: self._log_start(entry))

    def settle(self, entry: Entry, outcome: Outcome) -> Future[Result]:
        """Take a settled call. Its result is ready once the model's copy is, before the log's."""
        entry.ended = now()
        with self._lock:
            self.counts[outcome.status] += 1
        result: Future[Result] = Future()
        result.set_running_or_notify_cancel()

        def persist(earlier: Future[None] | None) -> None:
            try:
                text, media = self._with_notes(entry, outcome)
                model_cap = self._model_cap(entry, outcome)
                shown = self._spiller.bound(text, model_cap, entry.id, entry.label)
                result.set_result(_result(entry, outcome, shown, media))
            finally:
                if not result.done():  # the call is answered whatever went wrong
                    result.set_result(_result(entry, outcome, Bounded(outcome.text), []))
            if earlier:
                wait([earlier])
            self._log_settle(
                entry, outcome.status, text, None if model_cap is None else shown, media
            )

        is_quick = not outcome.media and self._is_quick(entry, outcome.text, entry.arguments)
        if is_quick and entry not in self._pending:
            persist(None)
        else:
            self._defer(entry, persist)
        return result

    async def has_room(self, most: int) -> None:
        """Wait while more than `most` calls have records pending."""
        while True:
            with self._lock:
                if len(self._pending) <= most:
                    return
                shrunk = asyncio.wrap_future(self._shrunk)
            await asyncio.shield(shrunk)

    def needs_fitting(self) -> bool:
        return self._cap is not None and self._spiller.store.policy.max_batch_bytes is not None

    def fit(self, results: Sequence[Result], outcomes: Sequence[Outcome]) -> list[Result]:
        """Bound a batch's outputs together. This may wait for the store."""
        pairs = zip(results, outcomes, strict=True)
        texts = [
            outcome.text if r.spill and not outcome.media else r.output for r, outcome in pairs
        ]
        return budget.fit(results, texts, self._spiller)

    def close(self, state: str) -> None:
        """Drain, end the log, and copy it to a remote store."""
        while pending := list(self._pending.values()):
            wait(pending)
        self._log.write("end", now(), state=state, counts=self.counts)
        store = self._spiller.store
        is_copied = self._cap is not None and not store.is_local and not self._spiller.is_resting
        try:
            self._log.close(copy_to=store if is_copied else None)
        except StoreError as error:
            self._spiller.failed(error)

    def _defer(self, entry: Entry, work: Callable[[Future[None] | None], None]) -> None:
        """Run `work` on a thread, and give it the entry's earlier work to wait for."""

        def run(earlier: Future[None] | None) -> None:
            try:
                work(earlier)
            except Exception as error:
                self._publisher.warn(f"Call '{label(entry.id)}' was not logged: {describe(error)}")

        def finished(future: Future[None]) -> None:
            with self._lock:
                if self._pending.get(entry) is future:
                    del self._pending[entry]
                shrunk, self._shrunk = self._shrunk, Future()
            shrunk.set_result(None)

        with self._lock:
            future = self._pending[entry] = spawn(run, self._pending.get(entry))
        future.add_done_callback(finished)

    def _durable_cap(self, entry: Entry) -> int | None:
        return self._cap if self._cap is None or isinstance(entry.spill, bool) else entry.spill

    def _model_cap(self, entry: Entry, outcome: Outcome) -> int | None:
        is_exempt = entry.spill is False and outcome.status == "ok" and not entry.parent
        return None if is_exempt else self._durable_cap(entry)

    def _is_quick(self, entry: Entry, *texts: str) -> bool:
        cap = self._durable_cap(entry)
        return not self._shapers and (cap is None or all(fits(text, cap) for text in texts))

    def _with_notes(self, entry: Entry, outcome: Outcome) -> tuple[str, list[Saved]]:
        """Store a result's binary parts, and add a line about each to its text."""
        if not outcome.media:
            return outcome.text, []
        lines, stored = [outcome.text] if outcome.text else [], []
        for media in outcome.media:
            note = f"{label(media.mime_type)}, {len(media.data)} bytes"
            if self._cap and (
                saved := self._spiller.save(media.data, entry.id, entry.label, binary=True)
            ):
                stored.append(saved)
                note += f", stored at {saved.spill.locator}"
            lines.append(f"[{note}]")
        return "\n".join(lines), stored

    def _shape(self, entry: Entry, event: Literal["start", "settle"], text: str) -> tuple[str, str]:
        """The arguments, as JSON, and the content to keep."""
        if not self._shapers:
            return entry.arguments, text
        record = Record(
            event=event,
            run_id=self._run_id,
            call_id=entry.id,
            parent_id=entry.parent.id if entry.parent else None,
            tool=entry.tool,
            arguments=json.loads(entry.arguments),
            content=text,
        )
        record = shape(record, self._shapers, self._publisher.warn)
        return to_json(record.arguments), record.content

    def _log_start(self, entry: Entry) -> None:
        assert entry.started
        arguments, _ = self._shape(entry, "start", "")
        fields = _identity(entry) | self._bound_arguments(entry, arguments)
        self._log.write("start", entry.started, **fields)

    def _log_settle(
        self, entry: Entry, status: Status, text: str, shown: Bounded | None, media: list[Saved]
    ) -> None:
        """`shown` is the model's copy of `text`, if it has the cap that the log's has."""
        assert entry.ended
        arguments, content = self._shape(entry, "settle", text)
        if not shown or content != text:
            shown = self._spiller.bound(content, self._durable_cap(entry), entry.id, entry.label)
        fields = _identity(entry) | (
            {} if entry.started else self._bound_arguments(entry, arguments)
        )
        spill = shown.spill.model_dump(exclude={"url"}) if shown.spill else None
        self._log.write(
            "settle", entry.ended, **fields, status=status, content=shown.text, spill=spill
        )
        entry.arguments = ""  # the run's summary keeps the entry, which must not keep these
        # Binary data cannot be shaped, so it is linked only while the shaped text still names it.
        spills = [each for each in media if each.spill.locator in content]
        self._publisher.publish(
            entry, status, shown.text, [shown.saved, *spills] if shown.saved else spills
        )

    def _bound_arguments(self, entry: Entry, arguments: str) -> dict[str, Any]:
        bounded = self._spiller.bound(arguments, self._durable_cap(entry), entry.id, "args")
        if not bounded.spill:
            return {"arguments": json.loads(arguments)}
        spill = bounded.spill.model_dump(exclude={"url"})
        return {"arguments": bounded.text, "arguments_spill": spill}


def _identity(entry: Entry) -> dict[str, Any]:
    return {
        "number": entry.number,
        "id": entry.id[:_LONGEST_ID],
        "tool": entry.tool[:_LONGEST_ID],
        "parent": entry.parent.number if entry.parent else None,
        "parent_id": entry.parent.id[:_LONGEST_ID] if entry.parent else None,
    }


def _result(entry: Entry, outcome: Outcome, shown: Bounded, media: list[Saved]) -> Result:
    return Result(
        id=entry.id,
        name=entry.tool,
        status=outcome.status,
        output=shown.text,
        value=outcome.value,
        error=None if outcome.status == "ok" else shown.text,
        skipped=outcome.status == "skipped",
        spill=shown.spill or (media[0].spill if media else None),
        images=[each for each in outcome.media if _is_viewable(each)],
    )


def _is_viewable(media: Media) -> bool:
    return media.mime_type in IMAGE_TYPES and len(media.data) <= _LARGEST_IMAGE

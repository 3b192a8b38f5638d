"""`ResultWriter`: makes the model's copy and the durable copy of calls, off their path.

A record that needs neither the store nor a shaper is logged on the spot. Any other goes to the
backlog. A call's result is ready once the model's copy is, and never waits for the durable one.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from itertools import count

from toolsched.core.calls import Outcome, Result, Status
from toolsched.core.errors import StoreError
from toolsched.formats.images import is_image
from toolsched.runlog.backlog import Backlog
from toolsched.runlog.durable import DurableCopy, Publisher
from toolsched.runlog.entry import LogEntry
from toolsched.runlog.log import LogWriter, now
from toolsched.runlog.shapers import Shaper
from toolsched.spill import budget
from toolsched.spill.preview import fits
from toolsched.spill.spiller import Bounded, Saved, Spiller
from toolsched.threads import new_future, run_in_thread
from toolsched.values.text import label


class ResultWriter:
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
        self._counting = threading.Lock()
        self._log = log
        self.spiller = spiller
        self._policy = spiller.store.policy
        self._is_on = self._policy.max_inline_bytes is not None
        self._durable = DurableCopy(run_id, log, self._policy.max_inline_bytes, shapers, publisher)
        self.for_a_person = self._durable.for_a_person
        self._backlog = Backlog()

    def start(self, entry: LogEntry) -> None:
        entry.started = now()
        if self._durable.is_quick(entry):
            self._durable.start(entry)
        else:
            self._backlog.add(entry, lambda _: self._durable.start(entry))

    def settle(self, entry: LogEntry, outcome: Outcome) -> Future[Result]:
        """Take a settled call. The future always gets a result, whatever the store does."""
        entry.ended, entry.traceback = now(), outcome.traceback
        entry.is_failure = outcome.status not in ("ok", "pending") and not outcome.was_stopped
        with self._counting:
            self.counts[outcome.status] += 1
        result: Future[Result] = new_future()

        def persist(earlier: Sequence[Future[None]] = ()) -> None:
            try:
                text, media = self._with_notes(entry.spiller, entry.id, entry.label, outcome)
                cap = self._model_cap(entry, outcome)
                shown = entry.spiller.bound(text, cap, entry.id, entry.label)
                result.set_result(
                    _result(entry, self._last_word_bound(entry, outcome), shown, media)
                )
            finally:
                if not result.done():
                    result.set_result(_result(entry, outcome, Bounded(outcome.text), []))
            if earlier:
                wait(earlier)
            self._durable.settle(entry, outcome.status, text, shown if cap else None, media)

        if self.is_quick(entry, outcome) and entry not in self._backlog:
            persist()
        else:
            self._backlog.add(entry, persist)
        return result

    def is_quick(self, entry: LogEntry, outcome: Outcome) -> bool:
        """Whether an outcome has nothing to spill or to shape, and so needs no thread."""
        is_plain = not (outcome.media or outcome.last_word)
        return is_plain and self._durable.is_quick(entry, outcome.text)

    async def has_room(self, most: int) -> None:
        """Wait while more than `most` calls have records pending."""
        await self._backlog.has_room(most)

    def needs_fitting(self) -> bool:
        return self._is_on and self._policy.max_batch_bytes is not None

    def fit(
        self, spiller: Spiller, answers: Sequence[tuple[Result, Outcome]], part: float = 1
    ) -> list[Result]:
        """Bound outputs together, to that `part` of a batch's cap. This may wait for the store."""
        texts = [
            self._with_notes(spiller, r.id, "result", outcome)[0] if r.spill else r.output
            for r, outcome in answers
        ]
        return budget.fit([result for result, _ in answers], texts, spiller, part)

    def spill(self, entry: LogEntry, content: str | bytes) -> str | None:
        """For a turn's record: the name of the spill that holds this, if it is to have one."""
        cap = entry.cap(self._policy.max_inline_bytes)
        if cap is None or (isinstance(content, str) and fits(content, cap)):
            return None
        saved = entry.spiller.save(content, entry.id, entry.label)
        return saved.spill.locator.removeprefix(entry.spiller.store.locator("")) if saved else None

    async def close(self, state: str) -> None:
        """Drain, end the log, and copy it to a remote store."""
        await self._backlog.has_room(0)
        self._log.write("end", now(), state=state, counts=self.counts)
        self._log.close()
        store = self.spiller.store
        if self._is_on and not store.is_local and not self.spiller.is_resting:
            try:
                await run_in_thread(self._log.copy_to, store)
            except StoreError as error:
                self.spiller.failed("The run log stays on this machine", error)

    def _model_cap(self, entry: LogEntry, outcome: Outcome) -> int | None:
        """No model reads a sub-call's result, so no unshaped spill is made of one."""
        is_exempt = entry.parent or (entry.spill is False and outcome.status == "ok")
        return None if is_exempt else entry.cap(self._policy.max_inline_bytes)

    def _last_word_bound(self, entry: LogEntry, outcome: Outcome) -> Outcome:
        """A program's last word is its sub-call's text, which a model does read after all."""
        if not outcome.last_word:
            return outcome
        cap = self._model_cap(entry, outcome)
        shown = entry.spiller.bound(outcome.last_word, cap, entry.id, entry.label)
        return replace(outcome, last_word=shown.text)

    def _with_notes(
        self, spiller: Spiller, call_id: str, kind: str, outcome: Outcome
    ) -> tuple[str, list[Saved]]:
        """Store a result's binary parts, and add a line about each to its text."""
        lines, stored = [outcome.text] if outcome.text else [], []
        for media in outcome.media:
            note = f"{label(media.mime_type)}, {len(media.data)} bytes"
            if self._is_on and (saved := spiller.save(media.data, call_id, kind)):
                stored.append(saved)
                note += f", stored at {saved.spill.locator}"
            lines.append(f"[{note}]")
        return "\n".join(lines), stored


def _result(entry: LogEntry, outcome: Outcome, shown: Bounded, media: list[Saved]) -> Result:
    return outcome.as_result(
        entry.id,
        entry.tool,
        shown.text,
        spill=shown.spill or (media[0].spill if media else None),
        images=[each for each in outcome.media if is_image(each)],
    )

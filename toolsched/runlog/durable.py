"""The durable copy of a call: shaped, then bounded, then logged and published.

Nothing reaches the log or the publisher by another way, so what a shaper removes stays out.
"""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, Protocol

from toolsched.core.approvals import LONGEST_REASON
from toolsched.core.calls import Status
from toolsched.runlog.entry import LogEntry, TurnEntry
from toolsched.runlog.glance import glance
from toolsched.runlog.log import LogWriter
from toolsched.runlog.shapers import WITHHELD, Record, Shaper, shape
from toolsched.spill.policy import smallest_cap
from toolsched.spill.preview import clip, fits
from toolsched.spill.spiller import Bounded, Saved
from toolsched.values.masking import masked
from toolsched.values.text import label, strict, to_json, utf8

Part = Literal["result", "arguments", "data"]

_LONGEST_ID = 500
_LONGEST_TRACEBACK = 8000


class Publisher(Protocol):
    """Where the durable copy goes beside the log. Its methods return at once.

    In `started` and `settled`, the entry's `preview` holds its arguments as the log keeps them.
    """

    def warn(self, message: str) -> None: ...
    def started(self, entry: LogEntry) -> None: ...
    def spilled(self, entry: LogEntry, part: Part, saved: Saved, preview: str) -> None: ...
    def settled(
        self, entry: LogEntry, status: Status, result: Bounded, data: list[Saved]
    ) -> None: ...


class DurableCopy:
    """Its methods may wait for a shaper or the store, and never raise."""

    def __init__(
        self,
        run_id: str,
        log: LogWriter,
        cap: int | None,
        shapers: Sequence[Shaper],
        publisher: Publisher,
    ) -> None:
        self._run_id = run_id
        self._log = log
        self._cap = cap
        self._shapers = shapers
        self._publisher = publisher
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    def is_quick(self, entry: LogEntry, text: str = "") -> bool:
        """Whether a record needs neither a shaper nor the store."""
        cap = entry.cap(self._cap)
        is_small = cap is None or (fits(text, cap) and fits(entry.arguments, cap))
        return is_small and not (self._shapers or entry.secrets)

    def start(self, entry: LogEntry) -> None:
        assert entry.started
        with self._warning_of_failure(entry):
            arguments, _ = self._shape(entry, "start", "")
            fields = _identity(entry) | self._arguments(entry, arguments)
            self._log.write("start", entry.started, **fields)
            self._publisher.started(entry)

    def settle(
        self, entry: LogEntry, status: Status, text: str, shown: Bounded | None, media: list[Saved]
    ) -> None:
        """`shown` is the model's copy of `text`, if that was bounded. It is reused if it can be."""
        assert entry.ended
        with self._warning_of_failure(entry):
            arguments, content = self._shape(entry, "settle", text)
            entry.traceback = entry.traceback and self._traceback(entry)
            kept = self._bound(entry, content, entry.label, shown if content == text else None)
            fields = _identity(entry) | ({} if entry.started else self._arguments(entry, arguments))
            fields |= {"status": status, "content": kept.text, "spill": _pointer(kept)}
            fields |= {"resumed": True} if entry.is_resumed else {}
            fields |= {"traceback": entry.traceback} if entry.traceback else {}
            self._log.write("settle", entry.ended, **fields)

            if kept.saved:
                self._publisher.spilled(entry, "result", kept.saved, kept.text)
            # Binary data cannot be shaped, so it is linked only while the kept text names it.
            linked = [each for each in media if each.spill.locator in kept.text]
            for saved in linked:
                self._publisher.spilled(entry, "data", saved, "")
            self._publisher.settled(entry, status, kept, linked)
        # The run's summary keeps the entry, which must not keep these.
        entry.preview = ""
        entry.arguments, entry.traceback, entry.secrets = "", "", frozenset()

    def _traceback(self, entry: LogEntry) -> str:
        """A long one loses its middle. The error's whole message is in the call's text."""
        data = utf8(self._shape(entry, "settle", entry.traceback, is_traceback=True)[1])
        half = min(entry.cap(self._cap) or _LONGEST_TRACEBACK, _LONGEST_TRACEBACK) // 2
        kept = data if len(data) <= 2 * half else data[:half] + b"\n[...]\n" + data[-half:]
        return kept.decode(errors="ignore")

    def for_a_person(
        self, entry: LogEntry, arguments: str, reason: str
    ) -> tuple[dict[str, Any], str, str | None]:
        """An approval's arguments and reason, and where the whole arguments are if they are cut."""
        entry = replace(entry, arguments=arguments)
        arguments, withheld = self._shape(entry, "start", "")
        reason = self._shape(entry, "settle", reason)[1]
        reason = strict(clip(WITHHELD if withheld == WITHHELD else reason, LONGEST_REASON))
        if (shown := glance(whole := json.loads(arguments))) is whole:
            return shown, reason, None
        saved = entry.spiller.save(arguments, entry.id, "args")
        return shown, reason, saved.spill.locator if saved else "the whole could not be stored"

    def _shape(
        self,
        entry: LogEntry,
        event: Literal["start", "settle"],
        text: str,
        *,
        is_traceback: bool = False,
    ) -> tuple[str, str]:
        """The arguments, as JSON, and the content to keep."""
        text = masked(text, entry.secrets) if entry.secrets else text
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
            is_traceback=is_traceback,
        )
        record = shape(record, self._shapers, self._warn_once)
        return to_json(record.arguments), record.content

    def _bound(
        self, entry: LogEntry, text: str, kind: str, known: Bounded | None = None
    ) -> Bounded:
        cap = entry.cap(self._cap)
        kept = known or entry.spiller.bound(text, cap, entry.id, kind)
        if cap and kept.saved and len(utf8(to_json(kept.text))) > 2 * cap:
            # JSON spends six bytes on a control character, so such text gets a shorter preview.
            cap = max(cap // 3, smallest_cap(entry.spiller.store.root))
            return entry.spiller.bound(text, cap, entry.id, kind)
        return kept

    def _arguments(self, entry: LogEntry, arguments: str) -> dict[str, Any]:
        """The fields of a call's first event: what it was asked, and how it waited."""
        if entry.cause and (entry.secrets or arguments != entry.arguments):
            entry.cause = entry.cause._replace(resource="")  # it may be what has been hidden
        waited = {"wait": entry.wait} | ({"cause": str(entry.cause)} if entry.cause else {})
        waited |= {"holder": entry.holder} if entry.holder else {}
        kept = self._bound(entry, arguments, "args")
        entry.preview, entry.saved_arguments = kept.text, kept.saved
        if not kept.saved:
            return {"arguments": json.loads(arguments), **waited}
        self._publisher.spilled(entry, "arguments", kept.saved, kept.text)
        return {"arguments": kept.text, "arguments_spill": _pointer(kept), **waited}

    def _warn_once(self, message: str) -> None:
        with self._lock:
            is_new = message not in self._warned
            self._warned.add(message)
        if is_new:
            self._publisher.warn(message)

    @contextmanager
    def _warning_of_failure(self, entry: LogEntry) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # only its type is told: its message has not been shaped
            self._publisher.warn(f"Call '{label(entry.id)}' was not logged: {type(error).__name__}")


def _identity(entry: LogEntry) -> dict[str, Any]:
    return {
        "number": entry.number,
        "id": entry.id[:_LONGEST_ID],
        "tool": entry.tool[:_LONGEST_ID],
        "scope": entry.scope,
        "parent": entry.parent.number if entry.parent else None,
        "parent_id": entry.parent.id[:_LONGEST_ID] if entry.parent else None,
        **_turn(entry.turn),
    } | ({"approval": entry.approval} if entry.approval else {})


def _turn(turn: TurnEntry) -> dict[str, Any]:
    """Its labels may be long, so only the first of its events has them."""
    fields: dict[str, Any] = {"turn": turn.number}
    if turn.batch_id is not None:
        fields["batch_id"] = turn.batch_id[:_LONGEST_ID]
    if not turn.is_logged:
        turn.is_logged = True
        fields |= {f"turn_{key}": value for key, value in vars(turn.labels).items() if value}
    return fields


def _pointer(kept: Bounded) -> dict[str, Any] | None:
    """Without the link, which may be signed and so is a credential."""
    return kept.spill.model_dump(exclude={"url"}) if kept.spill else None

"""Who hears a call's events, and how they are told. No listener can hold up a call or fail it."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from toolsched.core.calls import Call, Outcome, Result
from toolsched.events.event import Details, Event, Kind, details_of, new_event
from toolsched.runlog.entry import LogEntry
from toolsched.threads import call_on_loop, wait_shielded
from toolsched.tools.progress import report_to
from toolsched.values.masking import masked

Listener = Callable[[Event], object]
"""Is called in order, on the call's loop. What it returns is awaited before the call ends."""

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("toolsched listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Hear the calls that are made in this context, or in a copy of it."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def listeners_here() -> tuple[Listener, ...]:
    return _listeners.get()


class CallEvents:
    """The events of one call. With no listener, none is made."""

    __slots__ = ("_call", "_entry", "_failed", "_listeners", "_secrets", "_unfinished", "_warn")

    def __init__(
        self, entry: LogEntry, listeners: Sequence[Listener], warn: Callable[[str], None]
    ) -> None:
        self._entry = entry
        self._listeners = listeners
        self._warn = warn
        self._call: Call | None = None  # while its tool runs
        self._secrets: frozenset[str] = frozenset()
        self._unfinished: set[asyncio.Future[Any]] = set()
        self._failed: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def emit(self, kind: Kind, details: Details | None = None, **fields: Any) -> None:
        if not self._listeners:
            return
        entry = self._entry
        event = new_event(
            kind,
            details or Details(entry.secrets, entry),
            call_id=entry.id,
            tool=entry.tool,
            parent_id=entry.parent.id if entry.parent else None,
            **fields,
        )
        for listener in self._listeners:
            try:
                if inspect.isawaitable(returned := listener(event)):
                    self._unfinished.add(work := asyncio.ensure_future(returned))
                    work.add_done_callback(partial(self._finished, listener))
            except BaseException as error:
                self._ignore(listener, error)

    def started(self, call: Call) -> None:
        self._call = call
        self.emit("start", call=call)

    def hear_the_tool(self) -> None:
        """In the call's context: its tool's progress and inner questions become its own events."""
        if not self._listeners:
            return report_to(None)
        loop = asyncio.get_running_loop()

        def report(done: float, total: float | None = None, message: str = "") -> None:
            call_on_loop(loop, partial(self._progress, done, total, str(message or "")))

        def pass_on(event: Event) -> None:
            if event.kind == "progress" and event.done is not None:
                report(event.done, event.total, event.message or "")
            elif event.kind == "approval":
                call_on_loop(loop, partial(self._inner_approval, event))

        _listeners.set((pass_on,))
        return report_to(report)

    def ended(self) -> None:
        """From here on, a thread that was given up on is not heard. The log forgets the secrets."""
        self._call, self._secrets = None, self._entry.secrets

    def answered(self, result: Result, outcome: Outcome) -> None:
        self.emit("result", Details(self._secrets, self._entry, outcome), result=result)

    async def finish(self) -> None:
        """Wait for the async listeners."""
        for unfinished in list(self._unfinished):
            await wait_shielded(unfinished)
        self._listeners = ()

    def _progress(self, done: float, total: float | None, message: str) -> None:
        if self._call:
            message = masked(message, self._entry.secrets)
            self.emit("progress", call=self._call, done=done, total=total, message=message)

    def _inner_approval(self, event: Event) -> None:
        if self._call:
            self.emit("approval", details_of(event), approval=event.approval)

    def _finished(self, listener: Listener, work: asyncio.Future[Any]) -> None:
        self._unfinished.discard(work)
        if not work.cancelled() and (error := work.exception()):
            self._ignore(listener, error)

    def _ignore(self, listener: Listener, error: BaseException) -> None:
        if (name := getattr(listener, "__name__", "A listener")) not in self._failed:
            self._failed.add(name)
            self._warn(f"{name} raised {type(error).__name__}, which was ignored.")

"""Explains a call's waits: on its entry once they are over, and to others while they last.

A batch has one timer for all its calls, which runs only while any of them waits.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

from toolsched.core.claims import Key, show
from toolsched.events.listeners import CallEvents
from toolsched.runlog.entry import Cause, LogEntry
from toolsched.threads import call_on_loop
from toolsched.values.text import label

_LOOK_SECONDS = 0.75  # a wait is shown once two looks in a row have found a cause
_REPEAT_SECONDS = 10

PAUSED = Cause("the run is paused")


@dataclass(slots=True)
class Wait:
    entry: LogEntry
    why: Callable[[], Cause | None]
    show: Callable[[Cause], bool]  # says whether it did
    events: CallEvents
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    told: str | None = None
    seen: Cause | None = None
    shown: Cause | None = None
    shown_at: float = -math.inf

    def tell(self, cause: Cause | None) -> None:
        """Listeners hear of each new cause at once. Its resource is an argument, and stays out."""
        if cause and cause.text != self.told:
            self.told = cause.text
            self.events.emit("waiting", cause=cause.text)


class Waits:
    """`foremost` gives the earliest of the batch's unsettled calls, which are the ones shown."""

    def __init__(self, foremost: Callable[[], Sequence[LogEntry]]) -> None:
        self._foremost = foremost
        self._waits: dict[LogEntry, Wait] = {}
        self._timer: tuple[asyncio.AbstractEventLoop, asyncio.TimerHandle] | None = None

    @contextmanager
    def of(self, wait: Wait) -> Iterator[None]:
        began, self._waits[wait.entry] = time.monotonic(), wait
        if not (timer := self._timer) or timer[0].is_closed():
            self._look_later()
        if wait.events:
            wait.tell(wait.why())
        try:
            yield
        finally:
            del self._waits[wait.entry]
            if not self._waits and (timer := self._timer):
                self._timer = None
                call_on_loop(timer[0], timer[1].cancel)
            wait.entry.note_wait(time.monotonic() - began, wait.why() or wait.seen)

    def _tell(self, wait: Wait, cause: Cause | None) -> None:
        if self._waits.get(wait.entry) is wait:
            wait.tell(cause)

    def _look_later(self) -> None:
        loop = asyncio.get_running_loop()  # a timer keeps its context even once it is cancelled
        self._timer = loop, loop.call_later(_LOOK_SECONDS, self._look, context=Context())

    def _look(self) -> None:
        self._timer, now = None, time.monotonic()
        for wait in filter(None, map(self._waits.get, self._foremost())):
            cause = wait.why()
            call_on_loop(wait.loop, partial(self._tell, wait, cause))
            # Behind a call that waits only for the server, showing more would only slow that.
            if not cause or (cause.call and not (cause.call.started or cause.call.is_shown)):
                continue
            is_news = cause != wait.shown and now - wait.shown_at > _REPEAT_SECONDS
            if wait.seen and is_news and wait.show(cause):
                wait.shown, wait.shown_at, wait.entry.is_shown = cause, now, True
            wait.seen = cause
        if self._waits:
            self._look_later()


def behind(other: LogEntry, key: Key | None, where: str = "") -> Cause:
    """Without a `key` the call depends on the other. An empty one stands for everything."""
    if key is None:
        return Cause(f"it depends on {other}", call=other)
    return Cause(f"{other}{where} is ahead of it", label(show(key), 200), other)

"""Puts a message's calls back in order, when a framework hands them over late or never.

A call waits until the calls before it have been submitted. One that the framework pauses, or that
does not come in time, is *held back*. If it is a write, it is in doubt, and the later writes that
conflict with it are skipped, just as after a write that a person has denied.
"""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from toolsched.core.calls import Call
from toolsched.core.claims import WRITES_ALL
from toolsched.core.doubts import Doubts
from toolsched.threads import new_future, wait_done
from toolsched.tools.toolbox import Traits
from toolsched.values.text import label


class MaxWait(NamedTuple):
    """Seconds to wait for an earlier call that has not come.

    A write waits longer for another write, because giving up may mean being skipped.
    """

    usual: float = 1
    between_writes: float = 5


class Write(NamedTuple):
    """A call that is not known to be a read."""

    call: Call
    traits: Traits

    def put_in_doubt(self, doubts: Doubts, position: int, why: str) -> None:
        call, traits = self
        access = WRITES_ALL if traits.is_provisional else traits.access(call.arguments)
        doubts.add(access, f"'{label(call.id)}' ({label(call.name)}), which {why}", position)


@dataclass
class _Unsubmitted:
    write: Write | None
    has_arrived: bool = False
    awaited_since: float | None = None
    gone: Future[None] = field(default_factory=new_future)


class CallOrder:
    """The calls that have yet to be submitted, by position. Any thread may use it."""

    def __init__(self, max_wait: MaxWait) -> None:
        self.doubts = Doubts()
        self._max_wait = max_wait
        self._lock = threading.RLock()
        self._calls: dict[int, _Unsubmitted] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def expect(self, position: int, write: Write | None) -> None:
        with self._lock:
            self._calls.setdefault(position, _Unsubmitted(write))

    def arrive(self, position: int) -> None:
        with self._lock:
            self._calls.setdefault(position, _Unsubmitted(None)).has_arrived = True
            self.doubts.withdraw(position)

    def hold_back(self, position: int, write: Write | None, why: str) -> None:
        with self._lock:
            if write:
                write.put_in_doubt(self.doubts, position, why)
            self.remove(position)

    def remove(self, position: int) -> None:
        """Let later calls go on, as this one has been submitted or answered."""
        with self._lock:
            if call := self._calls.pop(position, None):
                call.gone.set_result(None)

    async def wait_for_earlier(self, position: int, *, is_write: bool) -> None:
        while waits := self._earlier(position, is_write):
            await wait_done(*waits[max(waits)])

    async def wait_for_last(self, seconds: float) -> bool:
        """Wait for the last call to be submitted. False if there is none, or it does not come."""
        with self._lock:
            if not self._calls:
                return False
            last = self._calls[max(self._calls)]
        return await wait_done(last.gone, None if last.has_arrived else seconds) or last.has_arrived

    def _earlier(
        self, position: int, is_write: bool
    ) -> dict[int, tuple[Future[None], float | None]]:
        """What a call has still to wait for, and for how long. Overdue calls are held back."""
        now, waits = time.monotonic(), dict[int, tuple[Future[None], float | None]]()
        with self._lock:
            for at, call in [each for each in self._calls.items() if each[0] < position]:
                call.awaited_since = call.awaited_since or now
                are_writes = is_write and call.write
                seconds = self._max_wait.between_writes if are_writes else self._max_wait.usual
                if call.has_arrived:
                    waits[at] = call.gone, None
                elif (left := call.awaited_since + seconds - now) > 0:
                    waits[at] = call.gone, left
                elif are_writes or not call.write:  # a read leaves a write for later ones to await
                    self.hold_back(at, call.write, "had not started in time")
        return waits

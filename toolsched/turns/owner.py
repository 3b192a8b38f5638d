"""Who owns a turn, and whether that process still lives.

On its own machine the system says so at once. From any other, it lives while its heartbeat in the
store changes. A wrong verdict repeats no write: the record stops an owner that was passed over.
"""

import contextvars
import os
import secrets
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from weakref import WeakValueDictionary

from cachetools import LRUCache

from toolsched.core.errors import StoreError
from toolsched.processes import ProcessIdentity, this_machine
from toolsched.spill.store import Store
from toolsched.threads import (
    PerProcess,
    new_future,
    run_in_background,
    run_in_thread,
    supervised,
    wait_done,
)
from toolsched.values.text import label

HEARTBEATS = "resume/alive"
BEAT_SECONDS = 5
SILENCE_SECONDS = 30
_LONG_AGO_SECONDS = 300  # more than two clocks differ by


class Owner(ProcessIdentity):
    """A process. `token` names its heartbeats."""

    machine: str
    token: str

    def __str__(self) -> str:
        return f"process {self.pid} on {label(self.machine.partition('/')[0])}"


class _ThisProcess:
    def __init__(self) -> None:
        identity = ProcessIdentity.of(os.getpid())
        self.owner = Owner(**dict(identity), machine=this_machine(), token=secrets.token_hex(16))
        self.lock = threading.Lock()
        self.heartbeats: WeakValueDictionary[str, Heartbeat] = WeakValueDictionary()
        # By an owner's last entry: its heartbeats as last seen, and since when.
        self.seen: LRUCache[str, tuple[list[str], float]] = LRUCache(10_000)


_process = PerProcess(_ThisProcess)


def this_process() -> Owner:
    return _process.get().owner


def is_gone(store: Store, owner: Owner, last_entry: str) -> bool:
    """Ask again and again: the silence of another machine's process takes time to tell."""
    if owner.machine == this_machine():
        return not owner.process()
    process, now = _process.get(), time.monotonic()
    beats, key = store.names(f"{HEARTBEATS}/{owner.token}"), store.locator(last_entry)
    with process.lock:
        known = process.seen.get(key)
        if known and known[0] == beats:
            return now - known[1] > SILENCE_SECONDS
    latest = max(map(_time_of, beats), default=0.0)
    if time.time() - max(latest, store.modified(last_entry).timestamp()) > _LONG_AGO_SECONDS:
        return True
    with process.lock:
        process.seen[key] = beats, now
    return False


def is_recent_heartbeat(name: str) -> bool:
    """Whether a file of the store may be what shows other machines that a process lives."""
    return name.startswith(HEARTBEATS) and time.time() - _time_of(name) <= _LONG_AGO_SECONDS


def _time_of(beat: str) -> float:
    stem = PurePosixPath(beat).stem
    return float(stem) if stem.isdigit() else 0


class Heartbeat:
    """One for all the turns and pins that a process has in a store. Short turns see no beat."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._turns: set[object] = set()
        self._is_over: Future[None] = new_future()

    @staticmethod
    def of(store: Store) -> "Heartbeat":
        process = _process.get()
        with process.lock:
            return process.heartbeats.setdefault(store.key, Heartbeat(store))

    def add(self, turn: object) -> None:
        with self._lock:
            if not self._turns:
                self._is_over = new_future()
                beat = partial(self._beat, self._is_over)
                run_in_background(supervised("The heartbeat of turns", beat), contextvars.Context())
            self._turns.add(turn)

    def discard(self, turn: object) -> None:
        with self._lock:
            if turn in self._turns:
                self._turns.remove(turn)
                if not self._turns:
                    self._is_over.set_result(None)

    async def _beat(self, is_over: Future[None]) -> None:
        last = None
        while not await wait_done(is_over, BEAT_SECONDS):
            name = f"{HEARTBEATS}/{this_process().token}/{time.time():.0f}.json"
            with suppress(StoreError):  # the turns themselves warn of a store that fails
                await run_in_thread(self._store.create, name, b'{"v": 1}')
                last, stale = name, last
                if stale and stale != name:
                    await run_in_thread(self._store.remove, stale)
        if last:
            with suppress(StoreError):
                await run_in_thread(self._store.remove, last)

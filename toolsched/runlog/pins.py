"""Pins tell `prune`, on any machine, which files of the store an open run needs.

`pins/<run or turn>/<run>.json` keeps the files of that run or turn. It names the process that has
the run open, so the pin of a process that has died keeps nothing.
"""

import re
import threading
from concurrent.futures import Future
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from toolsched.core.errors import StoreError
from toolsched.spill.store import DRAFT, Store
from toolsched.threads import done_future, start_on_worker, wait_done
from toolsched.turns.owner import Heartbeat, Owner, is_gone, this_process

FOLDER = "pins"
NAME = re.compile(rf"{FOLDER}/[0-9a-f-]+/[0-9a-f-]+\.(json|{DRAFT})")

_CLEAR_SECONDS = 5


class _Pin(BaseModel):
    v: int = 1
    owner: Owner


class Pins:
    """The pins of one open run, from any thread."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._heartbeat = Heartbeat.of(store)
        self._lock = threading.Lock()
        self._writes: dict[str, Future[None]] = {}
        self._is_cleared = False

    def add(self, run_or_turn: str) -> Future[None]:
        """Pin its files, unless that is done. The future may hold a `StoreError`."""
        name = f"{FOLDER}/{run_or_turn}/{self._run_id}.json"
        with self._lock:
            if self._is_cleared:  # a write that outlived its run may still spill
                return done_future()
            write = self._writes.get(name)
            if not write or (write.done() and write.exception()):
                pin = _Pin(owner=this_process()).model_dump_json().encode()
                try:
                    self._heartbeat.add(self)
                    write = self._writes[name] = start_on_worker(self._store.write, name, pin)
                except RuntimeError:  # the process is out of threads; a later spill tries again
                    return done_future()
        return write

    async def clear(self) -> None:
        """The run has ended. Where the store is slow, the removal goes on in the background."""
        with self._lock:
            self._is_cleared = True
        self._heartbeat.discard(self)
        if self._writes:
            await wait_done(start_on_worker(self._remove), _CLEAR_SECONDS)

    def _remove(self) -> None:
        for name, write in self._writes.items():
            with suppress(StoreError):  # a pin that stays loses its force when this process ends
                write.result()
                self._store.remove(name)


def is_pinned(store: Store, run_or_turn: str) -> bool:
    for name in filter(NAME.fullmatch, store.names(f"{FOLDER}/{run_or_turn}")):
        with suppress(ValidationError):
            if not is_gone(store, _Pin.model_validate_json(store.get(name) or b"").owner, name):
                return True
    return False

"""The one pipeline behind both bounded copies: save the whole, keep a preview.

It is best effort. Whatever the store does, a text comes back either previewed or whole.
"""

import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from toolsched.core.calls import Spill
from toolsched.core.errors import StoreError
from toolsched.core.text import strict, utf8
from toolsched.spill import locators
from toolsched.spill.links import Link, link
from toolsched.spill.preview import fits, preview
from toolsched.spill.store import Store, StoreTimeout

# After a timeout the store is left alone this long, so that a batch waits for it only once.
_REST_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Saved:
    spill: Spill
    link: Link | None


@dataclass(frozen=True, slots=True)
class Bounded:
    text: str
    saved: Saved | None = None

    @property
    def spill(self) -> Spill | None:
        return self.saved.spill if self.saved else None


class Spiller:
    """Spills for one run, from any thread. Equal content is stored once."""

    def __init__(
        self,
        store: Store,
        run_id: str,
        viewer_url: Callable[[], str | None],
        warn: Callable[[str], None],
    ) -> None:
        self.store = store
        self._run_id = run_id
        self._viewer_url = viewer_url
        self._warn = warn
        self._lock = threading.Lock()
        self._by_digest: dict[tuple[str, bool], Future[Saved | None]] = {}
        self._resting_until = 0.0
        self._failing = False

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._resting_until

    def bound(self, text: str, cap: int | None, call_id: str, label: str) -> Bounded:
        if cap is not None and not fits(text, cap):
            data = utf8(text)
            if saved := self.save(data, call_id, label):
                return Bounded(preview(data, cap, saved.spill.locator), saved)
        return Bounded(strict(text))

    def save(self, data: bytes, call_id: str, label: str, *, binary: bool = False) -> Saved | None:
        digest = hashlib.sha256(data).hexdigest()
        mine: Future[Saved | None] = Future()
        with self._lock:
            first = self._by_digest.setdefault((digest, binary), mine)
        if first is not mine:
            return first.result()
        saved = None
        try:
            if not self.is_resting:
                name = locators.new_name(self._run_id, call_id, label, binary=binary)
                saved = self._write(name, data, digest)
        except StoreError as error:
            self.failed("Large results stay inline", error)
        finally:
            if not saved:
                del self._by_digest[digest, binary]
            mine.set_result(saved)
        return saved

    def failed(self, consequence: str, error: StoreError) -> None:
        """Warn once for each spell of failures."""
        if isinstance(error, StoreTimeout):
            self._resting_until = time.monotonic() + _REST_SECONDS
        with self._lock:
            was_failing, self._failing = self._failing, True
        if not was_failing:
            self._warn(f"{consequence}, because {error}")

    def _write(self, name: str, data: bytes, digest: str) -> Saved:
        self.store.write(name, data)
        self._failing = False
        found = link(self.store, name, self._viewer_url())
        url = found.url if found else None
        spill = Spill(locator=self.store.locator(name), size=len(data), sha256=digest, url=url)
        return Saved(spill, found)

"""The one pipeline behind both bounded copies: save the whole, keep a preview.

It is best effort. Whatever the store does, a text comes back either previewed or whole.
"""

import codecs
import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from toolsched.core.calls import Spill
from toolsched.core.errors import StoreError
from toolsched.spill import locators
from toolsched.spill.links import Link, link
from toolsched.spill.preview import fits, preview
from toolsched.spill.store import Store, StoreTimeout
from toolsched.values.text import strict, utf8

# After a timeout the store is left alone this long, so that a batch waits for it only once.
_REST_SECONDS = 30
_PIECE = 2**20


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
        self._by_digest: dict[str, Future[Saved | None]] = {}
        self._resting_until = 0.0
        self._failing = False

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._resting_until

    def bound(self, text: str, cap: int | None, call_id: str, label: str) -> Bounded:
        if cap is not None and not fits(text, cap) and (saved := self.save(text, call_id, label)):
            return Bounded(preview(text, saved.spill.size, cap, saved.spill.locator), saved)
        return Bounded(strict(text))

    def save(self, content: str | bytes, call_id: str, label: str) -> Saved | None:
        """Bytes that are UTF-8 are filed as text, so that `read_spill` and a browser open them."""
        size, digest = _measure(content)
        mine: Future[Saved | None] = Future()
        with self._lock:
            first = self._by_digest.setdefault(digest, mine)
        if first is not mine:
            return first.result()
        saved = None
        try:
            if not self.is_resting:
                name = locators.new_name(self._run_id, call_id, label, binary=_is_binary(content))
                self.store.write_chunks(name, _pieces(content))
                saved = self._saved(name, size, digest)
                self._failing = False
        except StoreError as error:
            self.failed("Large results stay inline", error)
        finally:
            if not saved:
                del self._by_digest[digest]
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

    def _saved(self, name: str, size: int, digest: str) -> Saved:
        found = link(self.store, name, self._viewer_url())
        url = found.url if found else None
        spill = Spill(locator=self.store.locator(name), size=size, sha256=digest, url=url)
        return Saved(spill, found)


def _pieces(content: str | bytes) -> Iterator[bytes]:
    """Encoded a piece at a time, so that a huge result is never in memory twice."""
    for at in range(0, len(content), _PIECE):
        piece = content[at : at + _PIECE]
        yield utf8(piece) if isinstance(piece, str) else piece


def _measure(content: str | bytes) -> tuple[int, str]:
    size, digest = 0, hashlib.sha256()
    for piece in _pieces(content):
        size += len(piece)
        digest.update(piece)
    return size, digest.hexdigest()


def _is_binary(content: str | bytes) -> bool:
    try:
        return isinstance(content, bytes) and any(
            "\0" in text for text in codecs.iterdecode(_pieces(content), "utf-8")
        )
    except UnicodeDecodeError:
        return True

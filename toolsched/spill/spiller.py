"""The one pipeline behind both bounded copies: save the whole, keep a preview.

It is best effort. Whatever the store does, a text comes back either previewed or whole.
"""

import codecs
import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from toolsched.core.calls import Spill
from toolsched.core.errors import StoreError
from toolsched.spill import locators
from toolsched.spill.links import HEAD_BYTES, Link, Viewer, link
from toolsched.spill.preview import fits, preview
from toolsched.spill.store import NotStored, Store, StoreTimeout
from toolsched.values.text import digest, strict, utf8

# After a timeout the store is left alone this long, so that a batch waits for it only once.
_REST_SECONDS = 30
_PIECE = 2**20
_MOST_KNOWN = 1000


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


@dataclass(eq=False)
class _Shared:
    """What all the spillers of a run have in common."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    saved: dict[object, Future[Saved | None]] = field(default_factory=dict)
    resting_until: float = 0
    is_failing: bool = False

    def forget_oldest(self) -> None:
        """A run may last for days. Content that has been forgotten is at worst stored again."""
        if len(self.saved) > _MOST_KNOWN and self.saved[oldest := next(iter(self.saved))].done():
            del self.saved[oldest]


@dataclass(frozen=True)
class Spiller:
    """Spills for one run and one scope, from any thread. Equal content is stored once.

    The spills of a turn lie in a folder of its own, named after their content, so that each
    delivery of the turn finds those of the last.
    """

    store: Store
    run_id: str
    viewer: Callable[[], Viewer | None]
    warn: Callable[[str], None]
    scope: str | None = None
    turn_key: str | None = None
    pin: Callable[[str], Future[None]] | None = None  # keeps a folder from being pruned
    _shared: _Shared = field(default_factory=_Shared)

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._shared.resting_until

    def bound(self, text: str, cap: int | None, call_id: str, label: str) -> Bounded:
        if cap is not None and not fits(text, cap) and (saved := self.save(text, call_id, label)):
            return Bounded(preview(text, saved.spill.size, cap, saved.spill.locator), saved)
        return Bounded(strict(text))

    def save(self, content: str | bytes, call_id: str, label: str) -> Saved | None:
        """Bytes that are UTF-8 are filed as text, so that `read_spill` and a browser open them."""
        size, sha256 = _measure(content)
        key = (self.turn_key, call_id, label, sha256) if self.turn_key else (self.scope, sha256)
        mine: Future[Saved | None] = Future()
        with self._shared.lock:
            first = self._shared.saved.setdefault(key, mine)
            self._shared.forget_oldest()
        if first is not mine:
            if not (earlier := first.result()) or not self._is_deleted(earlier):
                return earlier
            with self._shared.lock:
                if self._shared.saved.get(key) is first:
                    del self._shared.saved[key]
            return self.save(content, call_id, label)
        saved = None
        try:
            if not self.is_resting:
                if self.pin:
                    self.pin(self._folder).result()
                name = self._name(call_id, label, sha256, binary=_is_binary(content))
                if not (self.turn_key and self._has(name, size)):
                    self.store.write_chunks(name, _pieces(content))
                saved = self._saved(name, content, size, sha256)
                self._shared.is_failing = False
        except StoreError as error:
            self.failed("Large results stay inline", error)
        finally:
            if not saved:
                with self._shared.lock:
                    del self._shared.saved[key]
            mine.set_result(saved)
        return saved

    def failed(self, consequence: str, error: StoreError) -> None:
        """Warn once for each spell of failures."""
        shared = self._shared
        if isinstance(error, StoreTimeout):
            shared.resting_until = time.monotonic() + _REST_SECONDS
        with shared.lock:
            was_failing, shared.is_failing = shared.is_failing, True
        if not was_failing:
            self.warn(f"{consequence}, because {error}")

    @property
    def _folder(self) -> str:
        return self.turn_key or self.run_id

    def _is_deleted(self, saved: Saved) -> bool:
        """As by a bucket's own rules, which heed no pin. A store that fails cannot tell."""
        name = saved.spill.locator.removeprefix(self.store.locator(""))
        try:
            return not (self.is_resting or self.store.exists(name))
        except StoreError as error:
            self.failed("Large results stay inline", error)
            return False

    def _name(self, call_id: str, label: str, sha256: str, *, binary: bool) -> str:
        seed = digest(self.turn_key + sha256) if self.turn_key else secrets.token_hex()
        token = seed[: locators.TOKEN_WIDTH]
        return locators.name_for(self._folder, call_id, label, token, self.scope, binary=binary)

    def _has(self, name: str, size: int) -> bool:
        try:
            return self.store.size(name) == size
        except NotStored:
            return False

    def _saved(self, name: str, content: str | bytes, size: int, sha256: str) -> Saved:
        head = content[:HEAD_BYTES] if isinstance(content, bytes) else b""
        found = link(self.store, name, head, self.viewer())
        url = found.url_with_key if found else None
        spill = Spill(locator=self.store.locator(name), size=size, sha256=sha256, url=url)
        return Saved(spill, found)


def _pieces(content: str | bytes) -> Iterator[bytes]:
    """Encoded a piece at a time, so that a huge result is never in memory twice."""
    for at in range(0, len(content), _PIECE):
        piece = content[at : at + _PIECE]
        yield utf8(piece) if isinstance(piece, str) else piece


def _measure(content: str | bytes) -> tuple[int, str]:
    size, hashed = 0, hashlib.sha256()
    for piece in _pieces(content):
        size += len(piece)
        hashed.update(piece)
    return size, hashed.hexdigest()


def _is_binary(content: str | bytes) -> bool:
    try:
        return isinstance(content, bytes) and any(
            "\0" in text for text in codecs.iterdecode(_pieces(content), "utf-8")
        )
    except UnicodeDecodeError:
        return True

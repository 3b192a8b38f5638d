"""The spool: parcels on disk, from when they are packed until the server has them.

It is a folder of JSON Lines files that all processes of a home share. Whoever writes or sends a
file holds a lock on it, which dies with the process, so each file has one sender. A file's name
begins with the time at which it is due.
"""

import io
import json
import logging
import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter

from toolsched.backends.prefect.parcel import Parcel, merged

logger = logging.getLogger("toolsched")

VERSION = "v1"

_FILE_BYTES = 500_000  # a file is read whole, so this bounds the sender's memory
_MEMORY_FILES = 40
_PARCEL = TypeAdapter(Parcel)


class Spool:
    """Any thread may add to it. While its folder cannot be written, memory stands in for it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.next_due = math.inf  # of what this process has put here, and `due` has not listed
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self._own: set[Path] = set()  # the files that this process has written
        self._in_memory: deque[io.BytesIO] = deque(maxlen=_MEMORY_FILES)

    def add(self, parcel: Parcel) -> None:
        line = _line(parcel)
        with self._lock:
            self.next_due = 0
            try:
                self._file = self._file or self._create(time.time())
                _write(self._file, line)
            except OSError:
                self._close()
                self._file = self._keep_in_memory(line)
            if self._file.tell() > _FILE_BYTES:
                self._close()

    def put_back(self, parcels: Iterable[Parcel], due: float) -> None:
        if text := b"".join(map(_line, parcels)):
            try:
                with ExitStack() as stack:
                    stack.callback(_release, file := self._create(due))
                    _write(file, text)
            except OSError:
                self._keep_in_memory(text)
            with self._lock:
                self.next_due = min(self.next_due, due)

    def due(self, by: float) -> list[Path | io.BytesIO]:
        """The files that are due by that time, oldest first."""
        with self._lock:
            self._close()
            self.next_due = self.next_due if self.next_due > by else math.inf
            paths = sorted(self.folder.glob("*.jsonl")) if os.access(self.folder, os.X_OK) else []
            self._own.intersection_update(paths)
            return [*(path for path in paths if path.name <= _name(by, "~")), *self._in_memory]

    @contextmanager
    def take(self, source: Path | io.BytesIO) -> Iterator[list[Parcel]]:
        """A file's parcels, or none if another process has it. Put back what is not sent."""
        if isinstance(source, io.BytesIO):
            with suppress(ValueError):
                self._in_memory.remove(source)
            yield _parsed(source.getvalue(), "memory")
            return
        try:
            file = source.open("r+b")
        except OSError:
            yield []
            return
        with ExitStack() as stack:
            stack.callback(_release, file)
            # The writer of an empty file is about to lock it.
            is_ours = os.fstat(file.fileno()).st_size and _lock(file) and source.exists()
            parcels = _parsed(file.read(), source) if is_ours else []
            if is_ours:
                stack.callback(source.unlink, missing_ok=True)
            yield parcels

    def has_own_among(self, sources: Iterable[Path | io.BytesIO]) -> bool:
        """Whether any of them is a file of this process that is still unsent."""
        for path in self._own.intersection(sources):
            with suppress(OSError):
                if path.stat().st_size:
                    return True
        return False

    def _create(self, due: float) -> BinaryIO:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.folder / _name(due, secrets.token_hex(4))
        file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0)
        _lock(file)
        self._own.add(path)
        return file

    def _keep_in_memory(self, text: bytes) -> io.BytesIO:
        if len(self._in_memory) == _MEMORY_FILES:
            logger.warning("Records for Prefect are lost: %s cannot be written.", self.folder)
        self._in_memory.append(file := io.BytesIO())
        file.write(text)
        return file

    def _close(self) -> None:
        file, self._file = self._file, None
        if file and not isinstance(file, io.BytesIO):
            _release(file)


def _name(due: float, token: str) -> str:
    return f"{due:017.6f}-{token}.jsonl"


def _line(parcel: Parcel) -> bytes:
    return (
        json.dumps({name: value for name, value in vars(parcel).items() if value}).encode() + b"\n"
    )


def _write(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _parsed(data: bytes, source: object) -> list[Parcel]:
    parcels = []
    for line in data.split(b"\n")[:-1]:  # an unended line is one that its writer did not finish
        try:
            parcels.append(_PARCEL.validate_python(json.loads(line)))
        except (ValueError, RecursionError):
            logger.warning("A damaged line of %s was not sent to Prefect.", source)
    return merged(parcels)


def _lock(file: BinaryIO) -> bool:
    """False if another holds the file. Where there are no locks, nobody does."""
    with suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _release(file: BinaryIO) -> None:
    """To close the file would not unlock it, if a forked child has it open too."""
    with suppress(ImportError, OSError), file:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_UN)

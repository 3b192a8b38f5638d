"""Stores that misbehave on cue, and ways to see what a store holds."""

import errno
import socket
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import fsspec
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from tests.support.batches import PATIENCE
from tests.support.s3 import S3
from toolsched import SpillPolicy


class Valve:
    """An in-memory store. But for pins, writes wait while it is shut and fail while full."""

    by_name = {}

    def __init__(self, **policy):
        self.name = uuid.uuid4().hex
        self.policy = SpillPolicy(url=f"valve://{self.name}", timeout=PATIENCE, **policy)
        self.is_open = threading.Event()
        self.is_full = False
        self.arrivals = threading.Semaphore(0)
        self.by_name[self.name] = self

    def await_writes(self, count):
        assert all(self.arrivals.acquire(timeout=PATIENCE) for _ in range(count))


class _ValveFile(MemoryFile):
    def write(self, data):
        _, name, folder, *_ = self.path.split("/")
        if folder == "pins":
            return super().write(data)
        valve = Valve.by_name[name]
        valve.arrivals.release()
        assert valve.is_open.wait(PATIENCE)
        if valve.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data)


class _ValveFileSystem(MemoryFileSystem):
    protocol = "valve"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("valve://"))

    pipe_file = fsspec.AbstractFileSystem.pipe_file

    def _open(self, path, mode="rb", **options):
        if mode == "rb":
            return super()._open(path, mode, **options)
        file = _ValveFile(self, self._strip_protocol(path))
        file.commit()
        return file


class _ListingFileSystem(MemoryFileSystem):
    """Like gcsfs, it believes a folder's cached listing over the store. Writes go to memory://."""

    protocol = "listing"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("listing://"))

    def ls(self, path, detail=True, **options):
        if path not in self.dircache:
            self.dircache[path] = super().ls(path, detail=True)
        return self.dircache[path]

    def info(self, path, **options):
        self._ls_from_cache(path)  # raises for a file that its folder's listing lacks
        return super().info(path, **options)


fsspec.register_implementation("valve", _ValveFileSystem)
fsspec.register_implementation("listing", _ListingFileSystem)


@contextmanager
def dead_s3(*, silent):
    """An endpoint that refuses connections, or takes them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if silent:
            held.listen(100)
        yield S3(f"http://127.0.0.1:{held.getsockname()[1]}")


def policy_for(s3, **fields):
    return SpillPolicy(url=s3.url, storage_options=s3.storage_options, **fields)


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def stored(spill):
    """The bytes of a local spill, read without toolsched."""
    return Path(spill.locator.removeprefix("file://")).read_bytes()

"""Files under one fsspec root. Every operation ends in bounded time, or raises `StoreError`."""

import os
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from toolsched.core.errors import ConfigError, StoreError
from toolsched.extras import require_extra
from toolsched.spill import locators, s3
from toolsched.spill.policy import SpillPolicy
from toolsched.spill.pulse import Pulse
from toolsched.threads import start_on_worker
from toolsched.values.text import describe, label

T = TypeVar("T")

CHUNK = 8 * 2**20
DRAFT = "draft"  # the suffix of a local file that is being written


class StoreTimeout(StoreError):
    pass


class NotStored(StoreError):
    pass


class Store:
    """Names are relative to the root. Nothing is touched until the first operation."""

    def __init__(self, policy: SpillPolicy) -> None:
        assert policy.url
        self.policy = policy
        self.root = policy.url
        self.key = f"{self.root} {policy.storage_options!r}"  # never shown: it has secrets
        self.is_local = self.root.startswith("file://")
        self.is_s3 = self.root.startswith(("s3://", "s3a://"))
        if self.is_s3:
            require_extra("s3", "a store on S3")
        self._locations: dict[int, tuple[Any, str]] = {}  # by process: no client survives a fork
        self._connecting = threading.Lock()

    def locator(self, name: str) -> str:
        return f"{self.root}/{name}"

    def write(self, name: str, data: bytes) -> None:
        self.write_chunks(name, (data[at : at + CHUNK] for at in range(0, len(data), CHUNK)))

    def write_chunks(self, name: str, chunks: Iterable[bytes]) -> None:
        """Write a file. Chunks bound the memory it takes, and show that it makes progress."""
        pulse = Pulse(self.policy.timeout)

        def write(fs: Any, path: str) -> None:
            with self._writing(fs, path) as file:
                for chunk in chunks:
                    # A buffered file sends a block at once, and its last one as it closes.
                    pulse.in_flight = min(pulse.in_flight + len(chunk), CHUNK)
                    file.write(chunk)
                    pulse.beat()

        self._do(write, name, pulse)

    def create(self, name: str, data: bytes) -> bytes:
        """Make a whole file unless it exists, and return what it holds then.

        Nobody sees a part of it, and it outlasts a power cut. If this raises, it may still appear.
        """

        def create(fs: Any, path: str) -> bytes:
            if self.is_local:
                with self._draft_of(path) as (draft, file):
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                    os.link(draft, path)
                _sync_folder(draft.parent)
                return data
            if not self.is_s3:  # many back ends take the exclusive mode, and overwrite all the same
                if fs.exists(path):
                    raise FileExistsError(path)
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            fs.pipe_file(path, data, mode="create")
            return data

        try:
            return self._do(create, name, Pulse(self.policy.timeout, len(data)))
        except StoreError:
            # It exists, which each server says in its own way; or only the reply was lost.
            with suppress(StoreError):
                if (found := self.get(name)) is not None:
                    return found
            raise

    def get(self, name: str) -> bytes | None:
        """A small file's content, in one request."""
        pulse = Pulse(self.policy.timeout, in_flight=CHUNK)
        with suppress(NotStored):
            return bytes(self._do(lambda fs, path: fs.cat_file(path), name, pulse))
        return None

    def exists(self, name: str) -> bool:
        """Unlike fsspec's, it does not take a failure for a no."""
        try:
            self.size(name)
        except NotStored:
            return False
        return True

    def size(self, name: str) -> int:
        return int(self._do(lambda fs, path: fs.size(path), name))

    def read(self, name: str, start: int, end: int) -> bytes:
        """The bytes in a range, which must lie within the file."""
        if start >= end:  # S3 answers an empty range with the whole object
            return b""
        pulse = Pulse(self.policy.timeout, in_flight=end - start)
        data = self._do(lambda fs, path: fs.cat_file(path, start=start, end=end), name, pulse)
        return bytes(data)

    def read_chunks(self, name: str) -> Iterator[bytes]:
        """The file's content. A missing file raises now, not at the first chunk."""
        size = self.size(name)
        return (self.read(name, at, min(at + CHUNK, size)) for at in range(0, size, CHUNK))

    def read_whole(self, name: str) -> bytes:
        return b"".join(self.read_chunks(name))

    def names(self, folder: str) -> list[str]:
        """Every file under a folder."""
        pulse = Pulse(self.policy.timeout)

        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        def walk(fs: Any, path: str) -> list[str]:
            found = []
            for parent, _, files in fs.walk(path, on_error=refuse):
                found += [f"{folder}{parent.removeprefix(path)}/{file}" for file in files]
                pulse.beat()
            return sorted(found)

        return self._do(walk, folder, pulse)

    def modified(self, name: str) -> datetime:
        when: datetime = self._do(lambda fs, path: fs.modified(path), name)
        return when.astimezone()

    def remove(self, name: str) -> None:
        def remove(fs: Any, path: str) -> None:
            fs.rm_file(path)
            if self.is_local:
                with suppress(OSError):  # not the last file of its folder
                    Path(path).parent.rmdir()

        self._do(remove, name)

    def sign(self, name: str, seconds: int, content_type: str) -> str:
        """A URL that opens a file in S3 without credentials."""

        def sign(fs: Any, path: str) -> str:
            from fsspec.asyn import sync

            # `fs.sign` cannot set the content type, without which a browser would download text.
            bucket, key, _ = fs.split_path(path)
            request = {"Bucket": bucket, "Key": key, "ResponseContentType": content_type}
            presign = fs.connect().generate_presigned_url
            return str(sync(fs.loop, presign, "get_object", Params=request, ExpiresIn=seconds))

        return self._do(sign, name)

    @contextmanager
    def _writing(self, fs: Any, path: str) -> Iterator[Any]:
        """A file that is whole, or else removed. On a disk and on S3, no part of it ever shows."""
        if self.is_local:
            with self._draft_of(path) as (draft, file):
                yield file
                file.flush()
                draft.replace(path)
            return
        if not self.is_s3:  # which has no folders, and where this would create the bucket
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        remote = fs.open(path, "wb", **({"block_size": CHUNK} if self.is_s3 else {}))
        try:
            with remote:
                yield remote
        except Exception:
            start_on_worker(_discard, fs, path, remote)
            raise

    @contextmanager
    def _draft_of(self, path: str) -> Iterator[tuple[Path, BinaryIO]]:
        """A new file beside a local path, which only this user can read. It goes with the block."""
        draft = Path(path).with_name(f"{secrets.token_hex(8)}.{DRAFT}")
        descriptor = None
        while descriptor is None:
            try:
                descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            except FileNotFoundError:  # perhaps more than once, as a folder goes with its last file
                for folder in (Path(self._connect()[1]), draft.parent):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield draft, file
        finally:
            draft.unlink(missing_ok=True)

    def _connect(self) -> tuple[Any, str]:
        """The file system and the root's path in it. Some file systems dial out here."""
        import fsspec

        if location := self._locations.get(os.getpid()):
            return location
        if self.is_s3:
            # Threads that set up one client at once would each leave a session unclosed.
            with self._connecting:
                fs, base = s3.connect(self.root, self.policy)
        else:
            fs, base = fsspec.url_to_fs(self.root, **self.policy.storage_options)
        return self._locations.setdefault(os.getpid(), (fs, base.rstrip("/")))

    def _do(self, operation: Callable[[Any, str], T], name: str, pulse: Pulse | None = None) -> T:
        pulse = pulse or Pulse(self.policy.timeout)
        return self._await(self._start(operation, name, pulse), name, pulse)

    def _start(self, operation: Callable[[Any, str], T], name: str, pulse: Pulse) -> Future[T]:
        """Run on a daemon thread, left behind if it hangs: no back end's timeout is sure."""
        import fsspec

        def work() -> T:
            fs, base = self._connect()
            # A cached listing would hide what other processes write. Not every back end can be
            # told to keep none, nor does each one's `invalidate_cache` empty it.
            fs.invalidate_cache()
            fs.dircache.clear()
            pulse.beat()
            return operation(fs, f"{base}/{name}")

        with self._as_store_error():
            # Importing a back end can take seconds, which are not the store's fault.
            fsspec.get_filesystem_class(re.split("::|://", self.root)[0])
            pulse.beat()
            return start_on_worker(work)

    def _await(self, operation: Future[T], name: str, pulse: Pulse) -> T:
        def ping() -> None:
            with suppress(FileNotFoundError, PermissionError):  # those are answers too
                fs, base = self._connect()
                fs.info(f"{base}/{name}")

        with self._as_store_error():
            if pulse.wait_for(operation, ping):
                return operation.result()
        raise StoreTimeout(f"the store {self.root} did not answer in {self.policy.timeout:g} s")

    @contextmanager
    def _as_store_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            kind = NotStored if isinstance(error, FileNotFoundError) else StoreError
            why = label(describe(error), 500)
            raise kind(f"the store {self.root} failed ({why})") from error


def _sync_folder(folder: Path) -> None:
    """A new name is on the disk only once its folder is."""
    with suppress(OSError):  # not every system can open a folder, or sync one
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _discard(fs: Any, path: str, file: Any) -> None:
    """A part of a file is of no use, and S3 bills for the parts of an unfinished upload."""
    with suppress(Exception):
        file.discard()
    fs.rm_file(path)


def store_at(location: str, policy: SpillPolicy) -> Store:
    """Another root. It gets the policy's storage options if it has the same protocol."""
    root = locators.as_root(location)
    is_alike = root.partition("://")[0] == str(policy.url).partition("://")[0]
    options = policy.storage_options if is_alike else {}
    return Store(policy.model_copy(update={"url": root, "storage_options": options}))


def open_spill(locator: str, policy: SpillPolicy) -> Iterator[bytes]:
    """The content of a spill, from the store that its locator names or else from the policy's.

    Names are unique across stores, so a store that was moved still opens, as does a viewer's link.
    """
    if not (parts := locators.split(locator.strip())):
        raise ConfigError(
            f"'{label(locator, 200)}' is not the locator of a spill; "
            "copy it whole from the result's notice, its artifact or the run log"
        )
    root, name = parts
    is_elsewhere = root != policy.url and not root.startswith(("http://", "https://"))
    for store in [store_at(root, policy), Store(policy)] if is_elsewhere else [Store(policy)]:
        with suppress(NotStored):
            return store.read_chunks(name)
    raise NotStored(f"there is no spill at {locator}; it may have been pruned")

"""Writes a run's log: JSON Lines, one event a line. docs/formats.md describes the events."""

import json
import os
import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from toolsched.runlog import presence
from toolsched.spill.store import CHUNK, Store
from toolsched.values.text import describe, jsonable, plain_json

VERSION = 1

_LINK_BYTES = 300  # blanks at the end of the first line, where a flow run's id and page will fit


def now() -> datetime:
    return datetime.now(UTC)


def log_name(run_id: str) -> str:
    """Where a run's log is, under the toolsched home and in a remote store alike."""
    return f"runs/{run_id}.jsonl"


def link_flow_run(path: Path, flow_run_id: str, url: str) -> None:
    """Name the flow run in the first line of a log that began before it existed.

    The line keeps its length, so the run may go on appending, and the file keeps its date, by which
    runs are ordered. A log that is gone or damaged is left.
    """
    with suppress(OSError, ValueError, TypeError, KeyError), path.open("r+b") as log:
        dates, line = os.fstat(log.fileno()), log.readline()
        if (first := json.loads(line))["flow_run_id"]:
            return
        for link in ({"flow_run_id": flow_run_id, "url": url}, {"flow_run_id": flow_run_id}):
            if len(linked := plain_json(first | link).encode()) < len(line):
                log.seek(0)
                log.write(linked.ljust(len(line) - 1))
                log.flush()
                os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
                return


class LogWriter:
    """Appends whole lines from any thread. A log that cannot be written fails no call."""

    def __init__(self, home: Path, run_id: str, warn: Callable[[str], None]) -> None:
        self._name = log_name(run_id)
        self._path = home / self._name
        self._warn = warn
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self._inode: int | None = None
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._file = os.fdopen(os.open(self._path, flags, 0o600), "wb")
            self._inode = presence.hold(self._file)
        except OSError as error:
            self._give_up(error)

    def begin(self, **fields: Any) -> None:
        """Write the first event, which also says who is writing."""
        process = {"host": platform.node(), "pid": os.getpid(), "inode": self._inode}
        self.write("run", now(), **jsonable(fields), **process)

    def write(self, event: str, time: datetime, **fields: Any) -> None:
        """`fields` hold only JSON's own values."""
        line = plain_json({"v": VERSION, "event": event, "time": time.isoformat(), **fields})
        if event == "run" and not fields.get("flow_run_id"):
            line += " " * _LINK_BYTES
        with self._lock:
            try:
                if self._file:
                    self._file.write(f"{line}\n".encode())
                    self._file.flush()
            except OSError as error:
                self._give_up(error)

    def close(self) -> None:
        with self._lock:
            self._let_go()

    def copy_to(self, store: Store) -> None:
        """A log that could not be made, or was pruned meanwhile, has nothing to copy."""
        with suppress(OSError), self._path.open("rb") as log:
            store.write_chunks(self._name, iter(lambda: log.read(CHUNK), b""))

    def _let_go(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # it retries the write that has just failed
                file.close()

    def _give_up(self, error: OSError) -> None:
        self._let_go()
        self._warn(f"The run log cannot be written: {describe(error)}")

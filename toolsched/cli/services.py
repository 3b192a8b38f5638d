"""The processes that `toolsched up` keeps running, noted so that `toolsched down` finds them."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from toolsched.core.errors import ServerError
from toolsched.engine.processes import Mark

_PATIENCE_SECONDS = 60  # a worker gives its flow runs 30


class _Note(BaseModel):
    """`up/<pid>.json`. The command comes first, as it stops the others itself if it is alive."""

    v: int = 1
    processes: list[Mark]


class Services:
    def __init__(self, home: Path) -> None:
        self._file = home / "up" / f"{os.getpid()}.json"
        self._note = _Note(processes=[])
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: list[str], environment: dict[str, str]) -> None:
        # In a session of its own, or a Ctrl-C would reach it twice, and the second one kills.
        self._children[name] = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
        )
        self._add(self._children[name].pid)

    def check(self) -> None:
        for name, child in self._children.items():
            if (code := child.poll()) is not None:
                raise ServerError(f"{name} has ended, with exit code {code}")

    def __enter__(self) -> Self:
        self._add(os.getpid())
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._note.processes[1:]:
            child.stop(_PATIENCE_SECONDS)
        self._file.unlink(missing_ok=True)

    def _add(self, pid: int) -> None:
        self._note.processes.append(Mark.of(pid))
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.write_text(self._note.model_dump_json())
        except OSError as error:
            raise ServerError(f"cannot write {self._file}: {error.strerror}") from None


def stop_all(home: Path) -> bool:
    """Stop every `up` of a home and what it started, and say whether any of that was running."""
    stopped = []
    for file in home.glob("up/*.json"):
        with suppress(OSError, ValueError):
            processes = _Note.model_validate_json(file.read_bytes()).processes
            stopped += [each.stop(2 * _PATIENCE_SECONDS) for each in processes]
        file.unlink(missing_ok=True)
    return any(stopped)

"""The processes that `toolsched up` keeps running, noted so that `toolsched down` finds them."""

import logging
import os
import subprocess
import time
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil
from pydantic import BaseModel

from toolsched.core.errors import ServerError
from toolsched.processes import ProcessIdentity
from toolsched.threads import start_thread

logger = logging.getLogger("toolsched")

_PATIENCE_SECONDS = 30
_TRIES = 3
_STEADY_SECONDS = 60  # a service that ran this long has its tries again


class _Note(BaseModel):
    """`up/<pid>.json`. The command stops its services itself, unless it has been killed."""

    v: int = 1
    up: ProcessIdentity
    services: list[ProcessIdentity] = []


class _Service(NamedTuple):
    process: subprocess.Popen[bytes]
    command: list[str]
    environment: dict[str, str]
    started: float
    tries: int


class Services:
    """Child processes, by name. Leaving the block stops them."""

    def __init__(self, home: Path) -> None:
        self._file = home / "up" / f"{os.getpid()}.json"
        self._note = _Note(up=ProcessIdentity.of(os.getpid()))
        self._services: dict[str, _Service] = {}

    def start(
        self, name: str, command: list[str], environment: dict[str, str], tries: int = 1
    ) -> None:
        # In a session of its own, or a Ctrl-C would reach it twice, and the second one kills.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
        )
        self._services[name] = _Service(process, command, environment, time.monotonic(), tries)
        alive = [each for each in self._note.services if each.process()]
        self._note.services = [*alive, ProcessIdentity.of(process.pid)]
        self._save()

    def restart_ended(self) -> None:
        """Start again each service that has ended. Raises `ServerError` if one keeps ending."""
        for name, service in list(self._services.items()):
            if (code := service.process.poll()) is None:
                continue
            was_steady = time.monotonic() - service.started > _STEADY_SECONDS
            tries = 0 if was_steady else service.tries
            if tries == _TRIES:
                raise ServerError(
                    f"{name} has ended {tries} times in a row, last with exit code {code}. "
                    "Its output above says why"
                )
            logger.warning("Starting %s again, as it ended with exit code %s.", name, code)
            self.start(name, service.command, service.environment, tries + 1)

    def __enter__(self) -> Self:
        self._save()
        return self

    def __exit__(self, *_: object) -> None:
        for service in self._note.services:
            _stop(service)
        self._file.unlink(missing_ok=True)

    def _save(self) -> None:
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.write_text(self._note.model_dump_json())
        except OSError as error:
            raise ServerError(f"cannot write {self._file}: {error.strerror}") from None


def _stop(service: ProcessIdentity) -> bool:
    """Stop a service, and before it its flow runs, which a worker would kill outright."""
    with suppress(psutil.Error):
        process = service.process()
        runs = [ProcessIdentity.of(child.pid) for child in process.children()] if process else []
        wait([start_thread(run.stop, _PATIENCE_SECONDS) for run in runs])
    return service.stop(_PATIENCE_SECONDS)


def stop_all(home: Path) -> bool:
    """Stop every `up` of a home and what it started, and say whether any of that was running."""
    stopped = []
    for file in home.glob("up/*.json"):
        with suppress(OSError, ValueError):
            note = _Note.model_validate_json(file.read_bytes())
            stopped += [note.up.stop(3 * _PATIENCE_SECONDS), *map(_stop, note.services)]
        file.unlink(missing_ok=True)
    return any(stopped)

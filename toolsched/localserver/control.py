"""Starts, finds and stops the local server. `daemon` is the process itself."""

import hashlib
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from toolsched.core.approvals import Approval
from toolsched.core.errors import ServerError
from toolsched.localserver import credentials
from toolsched.processes import ProcessIdentity
from toolsched.settings import Settings
from toolsched.spill.policy import SpillPolicy
from toolsched.spill.store import Store
from toolsched.values.text import printable, without_token

logger = logging.getLogger("toolsched")

_START_SECONDS = 180
_STOP_SECONDS = 15
_started: dict[int, subprocess.Popen[bytes]] = {}


class Launch(BaseModel):
    """What the daemon is told. It goes by pipe, as a store's options may hold secrets."""

    home: Path
    port: int | None
    idle_seconds: float
    owner: int | None
    spill: SpillPolicy


class LocalServer(ProcessIdentity):
    """`server/state.json`. It outlives the server, so the next keeps the port and its links."""

    v: int = 2  # a server of version 1 asks for no credentials
    port: int
    store: str | None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def api_url(self) -> str:
        return f"{self.url}/api"


def folder(home: Path) -> Path:
    return home / "server"


def last_known(home: Path) -> LocalServer | None:
    try:
        return LocalServer.model_validate_json((folder(home) / "state.json").read_bytes())
    except (OSError, ValueError):
        return None


def running(home: Path) -> LocalServer | None:
    """The local server, if it runs, asks for credentials, and they are at hand."""
    server = last_known(home)
    is_usable = server and server.v > 1 and server.process() and credentials.read(home)
    return server if is_usable else None


def is_at(home: Path, api_url: str) -> bool:
    """Whether an address is that of the local server's process, usable or not."""
    server = last_known(home)
    return bool(server and server.api_url == api_url.rstrip("/") and server.process())


def was_at(home: Path, api_url: str) -> bool:
    """Whether an address is the last that the local server had, running or not."""
    server = last_known(home)
    return bool(server and server.api_url == api_url.rstrip("/"))


def token_for(home: Path, url: str) -> str | None:
    """The token that a link needs, if it leads to the local server."""
    server = last_known(home)
    return credentials.read(home) if server and url.startswith(f"{server.url}/") else None


def sign_in_link(home: Path, url: str) -> str:
    """A link to the local server's UI, with the token that opens it. Other links stay as they are.

    It is for the user's eyes: never store it, log it or show it to a model.
    """
    token = token_for(home, url)
    return f"{without_token(url)}?token={token}" if token else url


def with_sign_in_link(home: Path, approval: Approval) -> Approval:
    """An approval as the user is given it."""
    return approval.model_copy(update={"url": approval.url and sign_in_link(home, approval.url)})


def ensure(settings: Settings) -> LocalServer:
    """The local server, started if need be. One that is not usable is replaced."""
    if server := running(settings.home):
        return server
    if not settings.autostart:
        raise ServerError(
            "no Prefect server is configured, no local one that asks for credentials is running, "
            "and autostart is off. Set PREFECT_API_URL, or run `toolsched up`"
        )
    try:
        folder(settings.home).mkdir(mode=0o700, parents=True, exist_ok=True)
        folder(settings.home).chmod(0o700)  # Prefect's database is readable by all who can reach it
        with FileLock(folder(settings.home) / "start.lock"):
            return running(settings.home) or _start(settings)
    except OSError as error:
        raise ServerError(f"cannot start a local server in {settings.home}: {error}") from None


def revive(settings: Settings) -> bool:
    """Start the local server again if it has died. One that was stopped on purpose stays so."""
    server = last_known(settings.home)
    if not server or server.process() or _stop_note(settings.home).exists():
        return False
    return ensure(settings).port == server.port


def stop(home: Path) -> bool:
    """Stop the local server, and say whether one was running."""
    if not (server := last_known(home)):
        return False
    with suppress(OSError):
        _stop_note(home).touch()
    was_running = server.stop(_STOP_SECONDS)
    _reap()
    return was_running


def stop_if_ours(home: Path) -> None:
    """Stop the local server if this process started it."""
    if (server := last_known(home)) and server.pid in _started:
        stop(home)


def _stop_note(home: Path) -> Path:
    return folder(home) / "stopped"


def viewer_url(home: Path, api_url: str, store: Store) -> str | None:
    """The local server's viewer, if the run is on that server and the viewer can read the store."""
    server = last_known(home)
    if not server or server.api_url != api_url.rstrip("/"):
        return None
    if store.is_local:
        note = folder(home) / "stores" / hashlib.sha256(os.fsencode(store.root)).hexdigest()[:16]
        with suppress(OSError):
            note.parent.mkdir(exist_ok=True)
            if not note.exists():
                note.write_bytes(os.fsencode(store.root))
    elif server.store != store.root or store.root.startswith("memory://"):
        return None
    return f"{server.url}/spills"


def local_stores(home: Path) -> list[Store]:
    """The folders that runs on the local server have spilled into."""
    roots = (os.fsdecode(note.read_bytes()) for note in folder(home).glob("stores/*"))
    return [Store(SpillPolicy(url=root)) for root in roots if root.startswith("file://")]


def _reap() -> None:
    for daemon in list(_started.values()):
        daemon.poll()


def _start(settings: Settings) -> LocalServer:
    if (unusable := last_known(settings.home)) and unusable.stop(_STOP_SECONDS):
        logger.warning("Stopped the local Prefect server, as it had no token, to start a new one.")
    _reap()
    launch = Launch(
        home=settings.home,
        port=settings.server_port,
        idle_seconds=settings.server_idle_minutes * 60,
        owner=os.getpid() if settings.server_ends_with_process else None,
        spill=settings.spill,
    )
    _stop_note(settings.home).unlink(missing_ok=True)
    log = folder(settings.home) / "server.log"
    with log.open("ab") as output:
        daemon = subprocess.Popen(
            [sys.executable, "-m", "toolsched.localserver.daemon"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder(settings.home),
            env={k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")},
            start_new_session=True,
        )
    _started[daemon.pid] = daemon
    assert daemon.stdin
    with daemon.stdin:
        daemon.stdin.write(launch.model_dump_json(fallback=repr).encode())

    deadline = time.monotonic() + _START_SECONDS
    while not (server := running(settings.home)):
        if daemon.poll() or time.monotonic() > deadline:
            daemon.kill()
            tail = printable(log.read_text(errors="replace")[-600:].strip())
            raise ServerError(f"the local Prefect server did not start. The end of {log}:\n{tail}")
        time.sleep(0.05)
    logger.warning("Started a local Prefect server at %s; `toolsched down` stops it.", server.url)
    return server

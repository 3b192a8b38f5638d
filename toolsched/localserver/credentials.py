"""The token that opens the local server. It is kept in a file that only its user can read.

It outlives the server, so that links and exported variables still work after a restart.
"""

import os
import secrets
from functools import partial
from pathlib import Path


def read(home: Path) -> str | None:
    try:
        return _file(home).read_text("ascii").strip() or None
    except (OSError, ValueError):
        return None


def read_or_create(home: Path) -> str:
    """Only for the process that holds the server's lock, as two would each make their own."""
    if token := read(home):
        return token
    discard(home)
    token = secrets.token_hex(16)
    _file(home).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(_file(home), "x", encoding="ascii", opener=partial(os.open, mode=0o600)) as file:
        file.write(token)
    return token


def discard(home: Path) -> None:
    _file(home).unlink(missing_ok=True)


def auth_string(token: str) -> str:
    """The token as Prefect's clients take it, in `PREFECT_API_AUTH_STRING`."""
    return f"toolsched:{token}"


def _file(home: Path) -> Path:
    return home / "server" / "token"

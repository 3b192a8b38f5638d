"""Names in the store: `<root>/v1/<run>/<call>.<label>.<token>.<txt|bin>`.

`v1` is the version of the layout. A spill holds its content and nothing else. The random token
makes a locator impossible to guess, and is all that protects it in the viewer.
"""

import re
import secrets
from pathlib import Path

_VERSION = "v1"
_RUN_WIDTH = 43
_CALL_WIDTH = 16

NAME = re.compile(
    rf"{_VERSION}/[0-9a-f-]{{1,{_RUN_WIDTH}}}/"
    rf"[A-Za-z0-9_-]{{1,{_CALL_WIDTH}}}\.(result|dispatch|args)\.[0-9a-f]{{24}}\.(txt|bin)"
)


def new_name(run_id: str, call_id: str, label: str, *, binary: bool = False) -> str:
    call = re.sub(r"[^A-Za-z0-9_-]", "_", call_id[:_CALL_WIDTH]) or "_"
    suffix = "bin" if binary else "txt"
    return f"{_VERSION}/{run_id}/{call}.{label}.{secrets.token_hex(12)}.{suffix}"


def longest(root: str) -> str:
    return f"{root}/{new_name('0' * _RUN_WIDTH, 'x' * _CALL_WIDTH, 'dispatch')}"


def split(locator: str) -> tuple[str, str] | None:
    """The root and the name in a locator, if it has the form of one."""
    root, *parts = locator.rsplit("/", 3)
    name = "/".join(parts)
    return (root, name) if NAME.fullmatch(name) else None


def as_root(location: str) -> str:
    """A store's URL, from a URL or a local path."""
    path = re.sub("^(file|local)://", "", location)
    if "://" in path:
        return location if location.endswith("://") else location.rstrip("/")
    return "file://" + Path(path).expanduser().absolute().as_posix()

"""Names in the store: `<root>/v2/<run or turn>/<call>.<label>.<token><seal>.<txt|bin>`.

`v2` is the version of the layout. A spill holds its content and nothing else. The token makes a
locator impossible to guess. The seal is a hash of the token and of the scope that the spill was
made in, so the name itself says who may read it. Version 1 had no seal.
"""

import json
import re
from pathlib import Path

from toolsched.values.text import digest

FOLDERS = ("v1", "v2")
TOKEN_WIDTH = 24

_SEAL_WIDTH = 16
_RUN_WIDTH = 43
_CALL_WIDTH = 16

NAME = re.compile(
    rf"v[12]/[0-9a-f-]{{1,{_RUN_WIDTH}}}/[A-Za-z0-9_-]{{1,{_CALL_WIDTH}}}\.(result|dispatch|args)\."
    rf"(?P<token>[0-9a-f]{{{TOKEN_WIDTH}}})(?P<seal>[0-9a-f]{{{_SEAL_WIDTH}}})?\.(txt|bin)"
)


def name_for(
    folder: str, call_id: str, label: str, token: str, scope: str | None, *, binary: bool = False
) -> str:
    call = re.sub(r"[^A-Za-z0-9_-]", "_", call_id[:_CALL_WIDTH]) or "_"
    suffix = "bin" if binary else "txt"
    return f"{FOLDERS[-1]}/{folder}/{call}.{label}.{token}{_seal(token, scope)}.{suffix}"


def is_for(name: str, scope: str | None) -> bool:
    """Whether a spill was made in this scope, or before spills had one."""
    found = NAME.fullmatch(name)
    return bool(found and found["seal"] in (None, _seal(found["token"], scope)))


def _seal(token: str, scope: str | None) -> str:
    return digest(json.dumps([token, scope]))[:_SEAL_WIDTH]


def longest(root: str) -> str:
    name = name_for("0" * _RUN_WIDTH, "x" * _CALL_WIDTH, "dispatch", "0" * TOKEN_WIDTH, None)
    return f"{root}/{name}"


def split(locator: str) -> tuple[str, str] | None:
    """The root and the name in a locator or a link, if it has the form of one."""
    root, *parts = locator.rsplit("/", 3)
    name = "/".join(parts).partition("?key=")[0]
    return (root, name) if NAME.fullmatch(name) else None


def as_root(location: str) -> str:
    """A store's URL, from a URL or a local path."""
    path = re.sub("^(file|local)://", "", location)
    if "://" in path:
        return location if location.endswith("://") else location.rstrip("/")
    return "file://" + Path(path).expanduser().absolute().as_posix()

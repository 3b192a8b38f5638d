"""Claim functions: from a call's arguments to the resources it touches."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from toolsched.core.claims import Key, PathPart

Claim = Callable[..., Any]
"""Returns one key or several. A key is a string, or an `os.PathLike` that covers all under it."""


def paths(*names: str, root: str | os.PathLike[str] = ".") -> Claim:
    """A claim on the files or folders that these arguments name, each one path or a list.

    Relative paths start at `root`. All spellings of a path, through `..` or symlinks, are one key.
    """

    def claim(arguments: dict[str, Any], /) -> list[Path]:
        values = (arguments[name] for name in names or ["path"])
        listed = (value if isinstance(value, list | tuple) else [value] for value in values)
        return [Path(root, Path(path).expanduser()) for group in listed for path in group]

    return claim


def claimed_keys(claim: Claim, arguments: dict[str, Any], parameters: Collection[str]) -> list[Key]:
    """Ask a claim function, which takes either the dict of arguments or some of them by name."""
    wanted = list(inspect.signature(claim).parameters.values())
    first = wanted[0] if wanted else None
    if first and (
        first.kind is first.POSITIONAL_ONLY
        or (first.kind is first.POSITIONAL_OR_KEYWORD and first.name not in parameters)
    ):
        found = claim(arguments)
    elif any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted):
        found = claim(**arguments)
    else:
        found = claim(**{p.name: arguments[p.name] for p in wanted if p.name in arguments})
    is_many = isinstance(found, Iterable) and not isinstance(found, str | os.PathLike)
    return [key for resource in (found if is_many else [found]) for key in _keys(resource)]


def _keys(resource: object) -> list[Key]:
    if isinstance(resource, os.PathLike):
        # A path through a symlink needs both the link, where it is written, and its target.
        written = Path(resource).absolute()
        spellings = _resolved(written), Path(os.path.normpath(written))
        return [tuple(map(PathPart, path.parts)) for path in dict.fromkeys(spellings)]
    if resource is None:
        raise TypeError("a claim function returned None")
    return [(str(resource),)]


def _resolved(path: Path) -> Path:
    """`path.resolve()` in linear time, as it seeks no link below what does not exist."""
    real = Path(path.anchor)
    missing: list[str] = []
    for part in path.parts[1:]:
        if part == ".." and missing:
            missing.pop()
        elif part == "..":
            real = real.parent
        elif missing or not os.path.lexists(step := real / part):
            missing.append(part)
        else:
            real = step.resolve() if step.is_symlink() else step
    return real.resolve().joinpath(*missing)

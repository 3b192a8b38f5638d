"""Fills in the variables of a config, as each client writes them, and warns of any that stay."""

import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolsched.values.text import label

logger = logging.getLogger("toolsched")

_VARIABLE = re.compile(
    r"""
      \$\{ (?:env[:.])? (?P<name>[\w/-]+) (?: :- (?P<default>[^}]*) )? \}
    | \{env: (?P<braced>\w+) \}
    | \{file: (?P<file>[^}]+) \}
    | (?<![^\s=:/]) (?: \$(?P<bare>[A-Z_][A-Z0-9_]*)\b | %(?P<windows>[A-Z_][A-Z0-9_]{2,})% )
    | \$\{ [^}]* \}+
    """,
    re.VERBOSE,
)


class Variables:
    """The values for one entry. `folder` holds the config's file, if it has one."""

    def __init__(self, folder: Path | None, where: str) -> None:
        self._folder, self._where = folder or Path.cwd(), where
        # The workspace of .vscode/mcp.json is one folder up.
        workspace = folder.parent if folder and folder.name.startswith(".") else self._folder
        self._values = {
            **os.environ,
            "workspaceFolder": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def get(self, name: str) -> str | None:
        if name not in self._values:
            self._warn(f"{name} is not set")
        return self._values.get(name)

    def fill(self, value: Any, *, for_a_shell: bool = False) -> Any:
        """The value with all its leaves as text. A shell's own `$NAME` is left to it."""
        if isinstance(value, Mapping):
            return {key: self.fill(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return [self.fill(item, for_a_shell=for_a_shell) for item in value]
        if isinstance(value, str | os.PathLike):
            text = _VARIABLE.sub(lambda found: self._value(found, for_a_shell), os.fspath(value))
            return f"{Path.home()}{text[1:]}" if text.startswith("~/") else text
        return json.dumps(value) if isinstance(value, int | float) else value

    def _value(self, found: re.Match[str], for_a_shell: bool) -> str:
        if found["file"]:
            # `Path.expanduser` would raise for an unknown user.
            path = self._folder / os.path.expanduser(found["file"])  # noqa: PTH111
            try:
                return path.read_text("utf-8-sig").strip()
            except OSError as error:
                raise ValueError(f"cannot read {label(found[0], 200)}: {error.strerror}") from None
        loose = found["bare"] or found["windows"]
        if loose and for_a_shell:
            self._warn(f"{found[0]} stays as written; to have it filled in, write ${{{loose}}}")
            return found[0]
        value = self._values.get(found["name"] or found["braced"] or loose)
        if found["default"] is not None:
            return value or found["default"]
        if value is None:  # it stays as it is, for the command may be a shell that knows it
            self._warn(f"{found[0]} is not set")
        return found[0] if value is None else value

    def _warn(self, note: str) -> None:
        logger.warning("In %s, %s.", self._where, label(note, 200))

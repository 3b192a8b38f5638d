"""Stops Prefect from taking settings from the current folder.

It reads `.env`, `prefect.toml` and `pyproject.toml` there whenever it builds its settings, and has
no option against that. tests/gateway/test_launch.py pins the internals that this rests on.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from prefect.settings import sources


def ignore_current_folder() -> None:
    """From now on, in this process, only Prefect's variables and the user's profile count."""
    for reader in ("_read_dotenv_file", "_read_toml_file"):
        setattr(sources, reader, partial(_if_absolute, getattr(sources, reader)))


def _if_absolute(read: Callable[..., dict[str, Any]], path: Path, *more: Any) -> dict[str, Any]:
    return read(path, *more) if path.is_absolute() else {}

"""Kinds of flags that several commands take."""

from collections.abc import Sequence
from typing import Annotated, Any

from cyclopts import Parameter

from toolsched.settings import or_none

PLAIN = Parameter(negative="", show_default=False)

Flag = Annotated[bool, PLAIN]
Several = Annotated[Sequence[str], PLAIN]


def scope_option(flag: str | None) -> dict[str, Any]:
    """`--scope` as keyword arguments: none if it is left out, and `scope=None` for "none"."""
    return {} if flag is None else {"scope": or_none(flag)}

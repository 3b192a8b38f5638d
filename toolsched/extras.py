"""Says what to install when a part of toolsched is used without its extra."""

import re
import shlex
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from typing import Literal

from toolsched.core.errors import ConfigError

# Version 1 of `mcp`, which other packages bring, has no `mcp_types`.
_MODULES = {"s3": ["s3fs"], "mcp": ["mcp", "mcp_types", "httpx2"], "code": ["pydantic_monty"]}


def require_extra(extra: Literal["s3", "mcp", "code"], part: str) -> None:
    """Raise `ConfigError` unless the extra that `part` needs is installed. Imports nothing."""
    if not all(map(find_spec, _MODULES[extra])):
        raise ConfigError(install_advice(extra, part))


def install_advice(extra: str, part: str) -> str:
    """It names the extra's packages, as on a package index "toolsched" may be someone else's."""
    declared: list[str] = []
    with suppress(metadata.PackageNotFoundError):
        declared = metadata.requires("toolsched") or []
    found = (re.fullmatch(rf"(.+?) *; *extra == ['\"]{extra}['\"]", each) for each in declared)
    packages = shlex.join(each[1] for each in found if each) or f"'.[{extra}]', in its source"
    return f"{part} needs the extra toolsched[{extra}]. To add it: pip install {packages}"

"""Plain aliases for the property names that a provider refuses, and the way back from them."""

import re
from typing import Any

from toolsched.tools.schemas import Schema, applicable, declared
from toolsched.values.references import BadArguments
from toolsched.values.text import digest, label

_PLAIN = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def key_aliases(root: Schema) -> dict[str, str]:
    """By name. No alias is a name anywhere in the schema, so each has one meaning."""
    names: set[str] = set()
    seen: set[int] = set()
    waiting: list[Any] = [root]
    for part in waiting:
        if isinstance(part, dict | list) and id(part) not in seen:
            seen.add(id(part))
            names.update(declared(part) if isinstance(part, dict) else ())
            waiting += part.values() if isinstance(part, dict) else part
    aliases = {}
    for name in sorted(name for name in names if not _PLAIN.fullmatch(name)):
        alias = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_")
        if not _PLAIN.fullmatch(alias) or alias in names:
            alias = f"{alias[:55]}_{digest(name)[:8]}"
        names.add(alias)
        aliases[name] = alias
    return aliases


def own_keys(value: Any, schemas: list[Any], root: Schema, aliases: dict[str, str]) -> Any:
    """An object under the names that its schemas declare. Its other keys are data, and stay."""
    if type(value) is not dict or not aliases:
        return value
    names = (name for schema in applicable(schemas, root) for name in declared(schema))
    meant = {aliases[name]: name for name in names if name in aliases}
    for alias, name in meant.items():
        if alias in value and name in value:
            raise BadArguments(f"'{alias}' and '{label(name)}' are one argument; give it once")
    return {meant.get(key, key): item for key, item in value.items()}

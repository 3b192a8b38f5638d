"""Finds the secrets in a call's arguments, whether or not those fit the tool's schema.

A secret is what the schema gives the format `password`, as pydantic does for `SecretStr` and
`SecretBytes`. Where arguments stray from a schema that has secrets, what strays is masked too.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import SecretBytes, SecretStr

from toolsched.tools.schemas import Schema, applicable, declared, of_item, of_property, target
from toolsched.values.masking import MASK
from toolsched.values.plain import fields_of
from toolsched.values.references import MAX_DEPTH


class Secrets:
    """Those of one schema. `aliases` has the other name of each property that has one."""

    def __init__(self, root: Schema, aliases: dict[str, str]) -> None:
        self._root = root
        self._names = {alias: name for name, alias in aliases.items()}

    def mask(self, arguments: dict[str, Any], found: set[str]) -> Any:
        """The arguments without their secrets, whose texts are added to `found`."""
        return self._mask(arguments, [self._root], found, 0)

    def _mask(self, value: Any, schemas: list[Any], found: set[str], depth: int) -> Any:
        if value is None or (schemas and not has_secrets(schemas, self._root)):
            return value
        options = applicable(schemas, self._root)
        if options and depth < MAX_DEPTH and not any(map(_is_secret, options)):
            value = _opened(value)
            if isinstance(value, dict):
                return {
                    key: self._mask(item, self._of_key(options, key), found, depth + 1)
                    for key, item in value.items()
                }
            if isinstance(value, list | tuple):
                return [
                    self._mask(item, of_item(options, at), found, depth + 1)
                    for at, item in enumerate(value)
                ]
        found.update(_texts(value, is_secret=True))
        return MASK

    def _of_key(self, options: list[Schema], key: Any) -> list[Any]:
        name = self._names.get(key)
        return of_property(options, name if any(name in declared(o) for o in options) else key)


def has_secrets(schemas: list[Any], root: Schema) -> bool:
    """Whether any part of a value of these schemas may be a secret."""
    waiting, seen = list(schemas), set()
    for part in waiting:
        if isinstance(part, dict | list) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, list):
                waiting += part
            elif _is_secret(part):
                return True
            else:
                waiting += [target(part.get("$ref"), root), *part.values()]
    return False


def revealed(keywords: dict[str, Any]) -> Iterator[str]:
    """The secrets in checked arguments, which a default or a validator may have supplied."""
    return _texts(keywords, is_secret=False)


def _is_secret(schema: Schema) -> bool:
    return schema.get("format") == "password"


def _opened(value: Any) -> Any:
    """An object may come as JSON text from a model, or as an instance by reference."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            decoded = json.loads(value, strict=False)
            return decoded if isinstance(decoded, dict | list) else value
    return fields_of(value) or value


def _texts(value: Any, *, is_secret: bool) -> Iterator[str]:
    waiting, seen = [value], set()
    for part in waiting:
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, SecretStr | SecretBytes):
            yield from _texts(part.get_secret_value(), is_secret=True)
        elif isinstance(part, bytes | bytearray):
            yield from [part.decode(errors="replace"), repr(bytes(part))[2:-1]] if is_secret else ()
        elif type(part) in (str, int, float):
            yield from [str(part)] if is_secret else ()
        elif isinstance(part, list | tuple | set | frozenset):
            waiting += part
        elif isinstance(part, dict):
            waiting += () if "$from" in part else part.values()
        else:
            waiting += fields_of(part).values()

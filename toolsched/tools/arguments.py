"""Reads the arguments a model wrote: decodes them, and checks them against a JSON Schema."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from uuid import uuid4

from toolsched.core.errors import ConfigError
from toolsched.tools.keys import own_keys
from toolsched.tools.schemas import Schema, applicable, member, of_property, rewrite, target
from toolsched.values.plain import SCALARS
from toolsched.values.references import BadArguments
from toolsched.values.text import label

Validator = Callable[[dict[str, Any]], dict[str, Any]]

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_SPACE = re.compile(r"\s*")


def parse(raw: Any) -> dict[str, Any]:
    """Arguments from a provider message: an object, JSON text, or nothing at all.

    A wrapping that leaves one reading is taken off. Nothing is ever mended or guessed.
    """
    try:
        if isinstance(raw, str):
            raw = _load(raw)
        while isinstance(raw, str) and raw.lstrip().startswith(("{", '"', "`")):  # encoded again
            raw = _load(raw)
    except BadArguments:
        raise
    except RecursionError:
        raise BadArguments("the arguments nest too deep") from None
    except ValueError as error:
        raise BadArguments(
            f"the arguments are not valid JSON, and may have been cut off ({error}). "
            "Send the call again with one complete JSON object"
        ) from None
    if raw is None or raw == "":
        return {}
    if not isinstance(raw, dict):
        raise BadArguments(f"the arguments must be a JSON object, not {type(raw).__name__}")
    return raw


def canonical(value: Any) -> str:
    """Equal for equal JSON, in which the order of keys is nothing and `1` is not `true`."""
    try:
        return json.dumps(value, sort_keys=True, default=repr)
    except (TypeError, ValueError, RecursionError):
        return uuid4().hex  # what has no JSON form equals nothing


def _load(text: str) -> Any:
    """Some servers send `{}` ahead of the arguments, and some send the arguments again."""
    text = text.removeprefix("\N{BYTE ORDER MARK}").strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1].strip()
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_clashes)
    values, at = [], 0
    while at < len(text):
        value, at = decoder.raw_decode(text, at)
        values.append(value)
        at = space.end() if (space := _SPACE.match(text, at)) else at
    said = [value for value in values if value != {}]
    if len(said) > 1 and len(set(map(canonical, said))) > 1:
        raise BadArguments("the arguments are several JSON values. Send one call for each")
    return said[0] if said else {}


def _without_clashes(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    for key, value in members if len(found) < len(members) else ():
        if value is not found[key] and canonical(value) != canonical(found[key]):
            raise BadArguments(f"the arguments give '{label(key)}' twice, with different values")
    return found


def as_declared(arguments: dict[str, Any], root: Schema, aliases: dict[str, str]) -> dict[str, Any]:
    """Give properties their own names, and decode JSON text where the schema wants no string."""

    def restore(value: Any, schemas: list[Any]) -> Any:
        if _may_be_json(value):
            wanted = _wanted(schemas, root)
            if wanted & {"array", "object"} and not wanted & {"string", "any"}:
                with suppress(ValueError, RecursionError):
                    value = json.loads(value, strict=False)
        return own_keys(value, schemas, root, aliases)

    is_flat = not any(type(v) not in SCALARS or _may_be_json(v) for v in arguments.values())
    return dict(arguments if is_flat and not aliases else rewrite(arguments, root, restore))


def _may_be_json(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("[", "{"))


def without_nulls(arguments: dict[str, Any], root: Schema) -> dict[str, Any]:
    """Models write null for an optional argument that they mean to leave out."""

    def is_left_out(name: str) -> bool:
        declaring = [s for s in applicable([root], root) if name in member(s, "properties", dict)]
        wanted = _wanted(of_property(declaring, name), root) or {"any"}
        return not wanted & {"null", "any"} and name not in member(root, "required", list)

    return {k: v for k, v in arguments.items() if v is not None or not is_left_out(k)}


def _wanted(schemas: list[Any], root: Schema) -> set[str]:
    options = alternatives({"anyOf": schemas}, root)
    return {kind for option in options for kind in _types(option)}


def _types(option: Schema) -> list[str]:
    implied = "object" if "properties" in option else "array" if "items" in option else "any"
    kinds = option.get("type", implied)
    return [kinds] if isinstance(kinds, str) else kinds


def alternatives(schema: Any, root: Schema, seen: tuple[str, ...] = ()) -> Iterator[Schema]:
    """The plain schemas that a value may match, through local references and unions."""
    if not isinstance(schema, dict):
        yield {}
    elif (reference := schema.get("$ref")) and reference not in seen:
        yield from alternatives(target(reference, root), root, (*seen, reference))
    elif "type" not in schema and (unions := schema.keys() & {"anyOf", "oneOf", "allOf"}):
        for union in unions:
            for option in schema[union]:
                yield from alternatives(option, root, seen)
    else:
        yield schema


def schema_validator(name: str, schema: Schema) -> Validator:
    """A check that passes arguments through unchanged: no conversions, no defaults."""
    from toolsched.tools.validation import checker, faults

    if error := next(faults(schema), None):
        where = f"{error.json_path}: {label(error.message, 200)}"
        raise ConfigError(f"tool '{label(name)}' has an invalid JSON Schema at {where}")
    errors_in = checker(schema)

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        found = [
            f"{label(error.json_path.removeprefix('$').lstrip('.')) or 'arguments'}: "
            + (error.message if len(error.message) < 300 else f"fails '{error.validator}'")
            for error in islice(errors_in(arguments), 10)
        ]
        if found:
            raise BadArguments("; ".join(found))
        return arguments

    return validate

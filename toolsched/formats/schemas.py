"""Fits a tool's JSON Schema to a provider.

The fitted schema only guides the model, and may be looser: calls are checked by the original.
"""

import json
import math
from functools import cache, lru_cache
from typing import Any

from toolsched.formats.limits import ProviderLimits
from toolsched.tools.keys import key_aliases
from toolsched.tools.schemas import (
    CONDITIONS,
    DEFINITIONS,
    EXTRAS,
    UNIONS,
    Schema,
    declared,
    each_child,
    member,
    target,
)
from toolsched.values.text import label, to_json

# They name a draft or a base for references, and both change here.
_OUTDATED = ("$schema", "$id", "id", "$anchor", "$dynamicRef", "$recursiveRef", "dependencies")
_NOT_AT_THE_ROOT = (*UNIONS, *CONDITIONS, "$ref", "not", "enum", "const", "items")


class Unfit(ValueError):
    """No form of this schema suits the provider."""


def fit(schema: Schema, limits: ProviderLimits) -> tuple[Schema, tuple[str, ...]]:
    """A schema that the provider takes, and the faults of the original that were left out."""
    try:
        text, faults = _fit(json.dumps(schema, default=str), limits)
    except (RecursionError, TypeError) as error:
        raise Unfit(f"its schema nests too deep or is not JSON ({error})") from None
    return json.loads(text), faults


@lru_cache(maxsize=2048)  # an agent asks for its definitions on every turn
def _fit(text: str, limits: ProviderLimits) -> tuple[str, tuple[str, ...]]:
    original = json.loads(text)
    draft = _Draft2020(original, {} if limits.any_key else key_aliases(original))
    root = _as_object(draft.root())
    if not limits.required_loops:
        _cut_required_loops(root)
    return to_json(root), tuple(dict.fromkeys(draft.faults))


class _Draft2020:
    """Rewrites a schema of any draft as a valid one of 2020-12, within what all providers take."""

    def __init__(self, original: Schema, aliases: dict[str, str]) -> None:
        self.faults: list[str] = []
        self._original = original
        self._aliases = aliases
        self._moved: dict[str, str] = {}
        self._added: Schema = {}

    def root(self) -> Schema:
        root: Schema = self._schema(self._original)
        if self._added:
            root["$defs"] = root.get("$defs", {}) | self._added
        return root

    def _schema(self, given: Any, keyword: str = "") -> Any:
        if not isinstance(given, dict):
            return given if isinstance(given, bool) and keyword in EXTRAS else {}
        schema = {key: value for key, value in given.items() if key not in _OUTDATED}
        _update_bounds(schema)
        _give_items(schema)
        self._drop_invalid(schema)
        self._name_properties(schema)
        if "$ref" in schema:
            self._place_reference(schema)
        return each_child(schema, self._schema)

    def _drop_invalid(self, schema: Schema) -> None:
        own = each_child(schema, lambda *_: True)
        invalid = {error.path[0] for error in _metaschema().iter_errors(own)}
        self.faults += [f"{key}: {label(to_json(own[key]))}" for key in own if key in invalid]
        if "pattern" in invalid:
            _describe(schema, f"Must match {schema['pattern']}")
        for key, value in own.items():
            if key in invalid or not _is_finite(value):
                del schema[key]
        if "patternProperties" in invalid:  # what it allowed would now count as additional
            schema.pop("additionalProperties", None)

    def _name_properties(self, schema: Schema) -> None:
        """Give properties their aliases, and list each required one, as Gemini demands."""
        alias, given = self._aliases.get, schema.get("properties", {})
        if names := declared(schema):
            kept = (name for name in names if given.get(name) is not False)
            schema["properties"] = {alias(name, name): given.get(name, {}) for name in kept}
        if "required" in schema:
            required = (alias(name, name) for name in schema["required"])
            schema["required"] = [name for name in required if name in schema["properties"]]
        if self._aliases.keys() & names:  # these would speak of names that are gone
            schema.pop("propertyNames", None)
            schema.pop("dependentRequired", None)
            schema.pop("dependentSchemas", None)

    def _place_reference(self, schema: Schema) -> None:
        """Copy a `$ref`'s target into `$defs`, since fitting may move or rename any other part."""
        reference = schema["$ref"]
        found, steps = target(reference, self._original), reference.split("/")
        if found is None:
            self.faults.append(f"$ref: {label(reference)}")
            del schema["$ref"]
        elif steps != ["#"] and not (len(steps) == 3 and steps[1] in DEFINITIONS):
            if reference not in self._moved:
                name = f"shared{len(self._moved) + 1}"
                while name in member(self._original, "$defs", dict):
                    name += "_"
                self._moved[reference] = name
                self._added[name] = self._schema(found)
            schema["$ref"] = f"#/$defs/{self._moved[reference]}"


@cache
def _metaschema() -> Any:
    from jsonschema import Draft202012Validator, FormatChecker

    checker = FormatChecker(["regex"])
    return Draft202012Validator(Draft202012Validator.META_SCHEMA, format_checker=checker)


def _is_finite(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _describe(schema: Schema, note: str) -> None:
    schema["description"] = f"{member(schema, 'description', str)}\n{note}".strip()


def _update_bounds(schema: Schema) -> None:
    """Make numbers of draft 4's exclusive bounds, which are flags on `minimum` and `maximum`."""
    for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _give_items(schema: Schema) -> None:
    """Give an array one schema as `items`. OpenAI refuses it with none, and others with a list."""
    rest = schema.pop("additionalItems", {})
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], rest
    first = member(schema, "prefixItems", list)
    if not first:
        schema.pop("prefixItems", None)
    if schema.get("items") is False:
        schema.setdefault("maxItems", len(first))
    if first and schema.get("maxItems") == len(first):
        schema["items"] = _any_of(first)
    elif "array" in _kinds(schema):
        schema.setdefault("items", {})


def _kinds(schema: Schema) -> list[Any]:
    return member(schema, "type", list) or ([schema["type"]] if "type" in schema else [])


def _any_of(options: list[Any]) -> Any:
    distinct = list({json.dumps(each, sort_keys=True): each for each in options}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _as_object(root: Schema) -> Schema:
    """Providers want a plain object at the root, so the properties of its unions move there."""
    merged = _merged(root, root, ())
    if merged is None:
        raise Unfit("its schema does not describe an object")
    fitted = {key: value for key, value in root.items() if key not in _NOT_AT_THE_ROOT}
    fitted |= {"type": "object", "properties": merged["properties"]}
    if merged["required"]:
        fitted["required"] = merged["required"]
    for note in merged["notes"]:
        _describe(fitted, note)
    return fitted


def _merged(schema: Any, root: Schema, within: tuple[int, ...]) -> Schema | None:
    """The properties that an object of this schema may have and must have, if it can be one."""
    if not isinstance(schema, dict) or id(schema) in within:
        return {"properties": {}, "required": [], "notes": []}
    if "object" not in (_kinds(schema) or ["object"]):
        return None

    def merge(parts: list[Any]) -> list[Schema | None]:
        return [_merged(part, root, (*within, id(schema))) for part in parts]

    own = {"properties": schema.get("properties", {}), "required": schema.get("required", [])}
    parts = merge([target(schema.get("$ref"), root), *schema.get("allOf", [])])
    parts += [_either(merge(schema[union])) for union in ("anyOf", "oneOf") if union in schema]
    parts.append(_either(merge([schema.get("then"), schema.get("else")]), is_listed=False))
    whole: Schema = {"properties": {}, "required": [], "notes": []}
    for part in [own, *parts]:
        if part is None:
            return None
        for name, each in part["properties"].items():  # all hold, so any of them may be offered
            whole["properties"][name] = whole["properties"].get(name) or each
        whole["required"] += [name for name in part["required"] if name not in whole["required"]]
        whole["notes"] += part.get("notes", [])
    return whole


def _either(options: list[Schema | None], *, is_listed: bool = True) -> Schema | None:
    """One shape with the properties of all options, which requires what each of them does."""
    shapes = [each for each in options if each]
    if not shapes:
        return None
    forms: dict[str, list[Any]] = {}
    for shape in shapes:
        for name, each in shape["properties"].items():
            forms.setdefault(name, []).append(each)
    required = [n for n in shapes[0]["required"] if all(n in each["required"] for each in shapes)]
    ways = list(dict.fromkeys(map(_way, shapes)))
    notes = [f"Give one of these sets: {' or '.join(ways)}."] if is_listed and ways[1:] else []
    properties = {name: _any_of([f for f in each if f] or [{}]) for name, each in forms.items()}
    return {"properties": properties, "required": required, "notes": notes}


def _way(shape: Schema) -> str:
    """One option of a union in words, such as `(kind="file", path, optional mode)`."""
    words = []
    for name, each in shape["properties"].items():
        values = [each["const"]] if "const" in each else each.get("enum", [])
        word = f"{name}={to_json(values[0])}" if len(values) == 1 else name
        words.append(word if name in shape["required"] else f"optional {word}")
    return f"({', '.join(words)})"


def _cut_required_loops(root: Schema) -> None:
    """Replace each `$ref` that makes a schema require itself with a description.

    Gemini takes a loop only through an optional property or an array that may be empty.
    """
    is_open: dict[int, bool] = {}

    def visit(schema: Any, keyword: str = "") -> None:
        if not isinstance(schema, dict) or keyword in DEFINITIONS or id(schema) in is_open:
            return
        is_open[id(schema)] = True
        if is_open.get(id(found := target(schema.get("$ref"), root))):
            _describe(schema, f"Has the shape of {schema.pop('$ref')}")
        visit(found)
        needed = {name: schema["properties"][name] for name in schema.get("required", ())}
        items = schema.get("items") if schema.get("minItems") else None
        each_child(schema | {"properties": needed, "items": items}, visit)
        is_open[id(schema)] = False

    for start in root, *(each for key in DEFINITIONS for each in root.get(key, {}).values()):
        visit(start)

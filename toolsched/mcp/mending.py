"""Makes a server's JSON Schema valid by taking out only what is wrong with it.

The mended schema accepts all that the server could have meant, and the server judges the rest.
A dead `$ref` or a foreign pattern stays: the check doubts it, and `formats` does not offer it.
"""

import copy
from contextlib import suppress
from typing import Any

from jsonschema.exceptions import best_match

from toolsched.tools.schemas import Schema, each_child
from toolsched.tools.validation import faults

_MOST_PASSES = 10
# Under these, as under `oneOf`, a part that accepts more would make the whole accept less.
_INVERTING = ("not", "if", "maxContains", "unevaluatedProperties", "unevaluatedItems")
_Path = tuple[str | int, ...]


def mended(given: Any) -> Schema:
    """A valid object schema."""
    whole: Schema = (given if isinstance(given, dict) else {}) | {"type": "object"}
    with suppress(Exception):  # too deep, or wrong where no metaschema looks
        schema = copy.deepcopy(whole)
        if _drop_faults(schema):
            return schema if schema == whole else _loosened(schema)
    members = whole["properties"] if isinstance(whole.get("properties"), dict) else {}
    return {"type": "object", "properties": {name: {} for name in members}}


def _drop_faults(schema: Schema) -> bool:
    """A wrong value becomes the schema that takes anything; where that is wrong too, it goes."""
    tried: set[_Path] = set()
    for _ in range(_MOST_PASSES):
        paths = {tuple((best_match([each]) or each).absolute_path) for each in faults(schema)}
        if not paths or () in paths:
            return not paths
        for path in sorted(paths, key=len, reverse=True):
            _drop(schema, path, is_tried=path in tried)
        tried |= paths
    return False


def _drop(schema: Schema, path: _Path, *, is_tried: bool) -> None:
    while is_tried and isinstance(path[-1], int):  # a shorter list of types would accept less
        path = path[:-1]
    holder: Any = schema
    with suppress(LookupError):  # it went with another fault
        for step in path[:-1]:
            holder = holder[step]
        if is_tried:
            del holder[path[-1]]
        elif path[-1] == "items" and isinstance(holder["items"], list):  # an older draft's tuple
            holder["prefixItems"], holder["items"] = holder["items"], {}
        else:
            holder[path[-1]] = {}


def _loosened(schema: Any, _keyword: str = "") -> Any:
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _INVERTING}
    if options := kept.pop("oneOf", None):
        kept.setdefault("anyOf", options)
    return each_child(kept, _loosened)

"""Describes tools to a model as typed Python functions."""

import builtins
import keyword
import re
import textwrap
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import PydanticUserError, TypeAdapter

from toolsched.core.calls import Media
from toolsched.tools.arguments import alternatives
from toolsched.tools.render import Rendered
from toolsched.tools.schemas import Schema
from toolsched.tools.tool import AnyTool, return_type

PRELOADED = ("asyncio", "json")
# The sandbox asks the host only for names that it lacks, so a tool named `sum` needs another.
_RESERVED = "|".join([*keyword.kwlist, *dir(builtins), *PRELOADED])
LEGAL_NAME = re.compile(rf"(?!(?:{_RESERVED})$)[A-Za-z_][A-Za-z0-9_]*")

_PLAIN = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST = 4

_definitions: WeakKeyDictionary[AnyTool, str] = WeakKeyDictionary()


def parameter_order(tool: AnyTool) -> list[str]:
    """Required ones first, as Python wants."""
    required = tool.parameters.get("required", ())
    return sorted(tool.parameters.get("properties", ()), key=lambda name: name not in required)


def stub(name: str, tool: AnyTool) -> str:
    if tool not in _definitions:
        _definitions[tool] = _definition(tool)
    return f"async def {name}{_definitions[tool]}"


def _definition(tool: AnyTool) -> str:
    """All that follows the function's name."""
    root = tool.parameters
    parameters: list[str] = []
    by_dict: list[str] = []
    notes = []
    for key in parameter_order(tool):
        schema = root["properties"][key]
        details = schema if isinstance(schema, dict) else {}
        declared = f"{key}: {_type(schema, root)}"
        if key not in root.get("required", ()):
            declared += f" = {details['default']!r}" if "default" in details else " = ..."
        is_legal = key.isidentifier() and not keyword.iskeyword(key)
        (parameters if is_legal else by_dict).append(declared)
        if about := details.get("description"):
            notes.append(f"{key}: {about}")
    if by_dict:
        parameters.append("**others")
        notes.append(f"others, to pass as **{{...}}: {', '.join(by_dict)}")
    doc = "\n".join(filter(None, [tool.description, *notes]))
    doc = re.sub(r'\\|"(?="|$)', r"\\\g<0>", doc)  # so that it stays within its quotes
    body = textwrap.indent(f'"""{doc}"""' if doc else "...", "    ")
    return f"({', '.join(parameters)}) -> {_returns(tool)}:\n{body}"


def _returns(tool: AnyTool) -> str:
    schema = getattr(tool, "value_schema", {})  # of a tool that has no annotations to go by
    if not schema and (annotation := return_type(tool)) is not Rendered:
        with suppress(PydanticUserError):
            schema = TypeAdapter(annotation).json_schema(mode="serialization")
    return _type(schema, schema)


def _type(schema: Any, root: Schema, depth: int = 0) -> str:
    options = alternatives(schema, root) if depth < _DEEPEST else [{}]
    names = (name for option in options for name in _names(option, root, depth + 1))
    return " | ".join(dict.fromkeys(names)) or "Any"


def _names(schema: Schema, root: Schema, depth: int) -> list[str]:
    if values := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return [f"Literal[{', '.join(map(repr, values))}]"]
    if schema.get("format") == "binary" or schema.get("title") == Media.__name__:
        return ["bytes"]
    kinds = schema.get("type", [])
    names = []
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind == "array":
            names.append(f"list[{_type(schema.get('items'), root, depth)}]")
        elif kind == "object" and (properties := schema.get("properties")):
            members = (f"{key!r}: {_type(each, root, depth)}" for key, each in properties.items())
            names.append(f"TypedDict[{{{', '.join(members)}}}]")
        elif kind == "object":
            names.append(f"dict[str, {_type(schema.get('additionalProperties'), root, depth)}]")
        else:
            names.append(_PLAIN.get(kind, "Any"))
    return names or ["Any"]

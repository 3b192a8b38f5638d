"""The reasons for which providers refuse a tool's schema."""

import json
import re
import typing

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from toolsched.formats import Provider

PROVIDERS = typing.get_args(Provider)


def offered_schemas(scheduler, provider):
    """The schemas by tool name, each checked as the provider would."""
    found = {}
    for definition in scheduler.definitions(provider):
        body = definition.get("function") or definition.get("toolSpec") or definition
        (key,) = body.keys() & {"parameters", "input_schema", "inputSchema", "parametersJsonSchema"}
        schema = body[key]["json"] if provider == "bedrock" else body[key]
        json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
        assert_is_taken(schema, provider)
        found[body["name"]] = schema
    return found


def assert_is_taken(root, provider):
    Draft202012Validator.check_schema(root)
    assert root["type"] == "object" and isinstance(root["properties"], dict)
    assert not root.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref", "$schema"}
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
    waiting = [root]
    for schema in waiting:
        if isinstance(schema, bool):
            continue
        waiting += DRAFT202012.subresources_of(schema)
        names = schema.get("properties", {})
        assert "items" in schema or "array" not in schema.get("type", "")
        assert set(schema.get("required", ())) <= set(names)
        if provider in ("anthropic", "bedrock"):
            assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in names)
        if "$ref" in schema:
            resolver.lookup(schema["$ref"])

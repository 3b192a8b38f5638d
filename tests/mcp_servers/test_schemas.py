"""A fault in a schema costs only the faulty part, and the client is no stricter than the server."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from toolsched import Tool
from toolsched.formats.limits import STRICTEST
from toolsched.formats.schemas import fit
from toolsched.mcp.mending import mended
from toolsched.tools.tool import checked_arguments
from toolsched.values.references import BadArguments

COUNT = {"type": "integer", "minimum": 1, "description": "How many"}
LETTERS = {"type": "string", "pattern": r"^\p{L}+$"}
DEAD = {"$ref": "#/$defs/Absent"}
WRONG = {"type": "text"}


def with_property(schema, **more):
    return {"type": "object", "properties": {"x": schema, "n": COUNT}, "required": ["n"]} | more


def check(schema, **arguments):
    return checked_arguments(Tool(name="t", fn=print, parameters=schema), arguments)


@pytest.mark.parametrize(
    ("faulty", "offered", "value"),
    [
        ({"type": "text", "required": True, "maxLength": 3}, {"maxLength": 3}, "abc"),
        ({"type": ["string", "int"]}, {}, 1),
        ({"minimum": 0, "exclusiveMinimum": True}, {"minimum": 0}, 1),
        (
            {"items": [{"type": "string"}]},
            {"prefixItems": [{"type": "string"}], "items": {}},
            ["a"],
        ),
        ("string", {}, "a"),
        ({"oneOf": [WRONG, {"type": "string"}]}, {"anyOf": [{}, {"type": "string"}]}, "a"),
        ({"items": {"not": WRONG}}, {"items": {}}, ["1"]),
    ],
    ids=str,
)
def test_the_rest_of_a_faulty_schema_is_offered_and_checked(faulty, offered, value):
    schema = mended(with_property(faulty))
    assert schema == with_property(offered)
    assert check(schema, x=value, n=1) == {"x": value, "n": 1}
    with pytest.raises(BadArguments, match="n: 0 is less"):
        check(schema, x=value, n=0)


@pytest.mark.parametrize(
    ("doubtful", "offered", "value"),
    [
        (LETTERS, {"type": "string", "description": r"Must match ^\p{L}+$"}, "Zoë"),
        (DEAD | {"description": "A pet"}, {"description": "A pet"}, {"a": 1}),
        ({"$ref": "pet.json"}, {}, 1),
        ({"$ref": "#/required/a"}, {}, 1),
        ({"oneOf": [DEAD, {"type": "string"}]}, {"oneOf": [{}, {"type": "string"}]}, 1),
        ({"not": DEAD}, {"not": {}}, 1),
        ({"patternProperties": {r"\p{L}": {}}, "additionalProperties": False}, {}, {"a": 1}),
    ],
    ids=str,
)
def test_a_dead_reference_or_a_foreign_pattern_is_kept_and_not_offered(doubtful, offered, value):
    schema = mended(with_property(doubtful))
    assert schema == with_property(doubtful)
    assert fit(schema, STRICTEST)[0] == with_property(offered)
    assert check(schema, x=value, n=1) == {"x": value, "n": 1}
    with pytest.raises(BadArguments, match="n: 0 is less"):
        check(schema, x=value, n=0)


def test_a_sound_schema_is_kept_whole_and_its_definitions_are_mended_too():
    def schema(pet):
        options = [{"$ref": "#/$defs/Pet"}, {"type": "null"}]
        return with_property({"anyOf": options}, **{"$defs": {"Pet": pet}})

    sound = schema({"oneOf": [{"$ref": "#"}, {"not": {"pattern": "^a"}}]})
    assert mended(sound) == sound
    assert mended(schema({"items": WRONG})) == schema({"items": {}})


@pytest.mark.parametrize(
    ("schema", "fits", "misfits"),
    [
        (LETTERS, "Zoë", "1"),
        ({"type": "string", "pattern": "^[[:alpha:]]+$"}, "abc", "1"),
        ({"type": "string", "pattern": r"^\u{1F600}("}, "any", 1),
        ({"type": "number", "multipleOf": 0.01}, 19.99, 19.999),
        ({"type": "array", "items": {"type": "string", "nullable": True}}, [None], [1]),
        ({"anyOf": [DEAD | {"type": "string"}, {"type": "null"}]}, "any", 1),
        ({"type": "string", "if": DEAD, "else": False}, "any", 1),
    ],
    ids=str,
)
def test_only_what_surely_misfits_is_refused(schema, fits, misfits):
    assert check(with_property(schema), x=fits, n=1)["x"] == fits
    with pytest.raises(BadArguments, match=r"^x"):
        check(with_property(schema), x=misfits, n=1)


KEYWORDS = (
    "type properties items required anyOf oneOf not $ref $defs $id $schema pattern enum "
    "patternProperties additionalProperties dependencies minimum x"
)
ANYTHING = st.recursive(
    st.sampled_from([None, True, 1, "string", "#", "#/x", "(", "http://["]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(ANYTHING, ANYTHING)
def test_anything_is_mended_to_a_valid_schema(root, member):
    for schema in mended(root), mended(with_property(member)):
        Draft202012Validator.check_schema(schema, format_checker=None)
        with suppress(BadArguments):
            check(schema, x=[{"x": "{}"}], n=None)
    assert schema["properties"]["n"] == COUNT

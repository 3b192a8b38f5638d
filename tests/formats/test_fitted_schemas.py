"""No tool's schema makes a provider refuse the request, and calls find their way back."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tests.support.refusals import PROVIDERS, assert_is_taken, offered_schemas
from toolsched import Scheduler, Tool
from toolsched.formats.limits import STRICTEST
from toolsched.formats.schemas import Unfit, fit
from toolsched.integrations.definitions import Definitions
from toolsched.tools.tool import checked_arguments
from toolsched.values.references import BadArguments

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def shape(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def echo(schema):
    return Tool(name="echo", fn=dict, parameters=schema)


def fitted(schema, provider="anthropic"):
    return offered_schemas(Scheduler([echo(schema)]), provider)["echo"]


FILE = shape("kind", "path", kind={"const": "file"}, path=TEXT)
PAGE = shape("kind", "url", kind={"const": "page"}, url=TEXT, lines={"type": "array"})
UNION = {"anyOf": [FILE | {"additionalProperties": False}, PAGE]}
SUM = {"anyOf": [NUMBER, shape("left", left={"$ref": "#/$defs/Sum"}, more={"$ref": "#/$defs/Sum"})]}

SCHEMAS = {
    "union": (UNION, {"kind": "page", "url": "a"}),
    "references": (
        {"oneOf": [{"$ref": "#/$defs/File"}, {"type": "null"}], "$defs": {"File": FILE}},
        {"kind": "file", "path": "a"},
    ),
    "all of": ({"allOf": [shape("a", a=TEXT), shape(b=NUMBER)], "not": shape("c")}, {"a": ""}),
    "a or b": (
        shape(a=TEXT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": 1},
    ),
    "into a union": (
        {"anyOf": [shape(a=TEXT), shape(b={"$ref": "#/anyOf/0/properties/a"})]},
        {"b": "text"},
    ),
    "draft 4": (
        shape(
            "at",
            at={"type": "array", "items": [NUMBER, TEXT], "additionalItems": False},
            n={"type": "number", "minimum": 0, "exclusiveMinimum": True},
        )
        | {"$schema": "http://json-schema.org/draft-04/schema#"},
        {"at": [1, "a"], "n": 1},
    ),
    "odd values": (
        shape(a={"type": ["array", "null"], "description": "\ud800"}, b=True, c=False),
        {"a": [1], "b": 2},
    ),
    "keywords as names": (shape(items=TEXT, properties=TEXT, id=TEXT), {"items": "", "id": ""}),
    "loop": (shape(sum={"$ref": "#/$defs/Sum"}) | {"$defs": {"Sum": SUM}}, {"sum": {"left": 1}}),
}


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("schema", "arguments"), SCHEMAS.values(), ids=SCHEMAS)
def test_a_good_call_fits_both_the_offered_schema_and_the_original(schema, arguments, provider):
    before, offered = copy.deepcopy(schema), fitted(schema, provider)
    assert arguments.keys() <= offered["properties"].keys() and schema == before
    Draft202012Validator(offered).validate(arguments)
    assert checked_arguments(echo(schema), arguments) == arguments


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_tuple_has_items_and_an_infinite_default_is_not_sent(provider):
    def move(to: tuple[int, int], rest: list, within: float = float("inf")): ...

    properties = offered_schemas(Scheduler([move]), provider)["move"]["properties"]
    assert (properties["to"]["items"], properties["within"]) == (NUMBER, {"type": "number"})


def test_a_union_becomes_one_object_and_the_original_still_judges():
    offered = fitted(UNION)
    assert list(offered["properties"]) == ["kind", "path", "url", "lines"]
    assert offered["required"] == ["kind"]
    assert '(kind="file", path) or (kind="page", url, optional lines)' in offered["description"]
    call = {"kind": "file", "path": "a"}
    assert checked_arguments(echo(UNION), call | {"url": None}) == call
    with pytest.raises(BadArguments):
        checked_arguments(echo(UNION), {"kind": "file", "url": "a"})


def test_refused_names_get_aliases_that_lead_back_at_any_depth():
    names = ["$top", "top", "filter[name]", "名前", "x" * 70]
    inner = shape(*names, **dict.fromkeys(names, NUMBER))
    schema = shape(**{"the rows": {"type": "array", "items": inner}}, free={"type": "object"})
    aliases = fitted(schema)["properties"]["the_rows"]["items"]["required"]
    assert len(set(aliases)) == 5 and aliases[1:3] == ["top", "filter_name"]
    assert "the rows" in fitted(schema, "openai-chat")["properties"]

    free = {"free": {"filter_name": 1}}
    written = {"the_rows": [{alias: at for at, alias in enumerate(aliases)}], **free}
    meant = {"the rows": [{name: at for at, name in enumerate(names)}], **free}
    assert checked_arguments(echo(schema), written) == meant
    assert checked_arguments(echo(schema), meant) == meant
    with pytest.raises(BadArguments, match="give it once"):
        checked_arguments(echo(schema), {"the_rows": [], "the rows": []})


def test_only_a_required_loop_is_cut_and_only_where_gemini_may_see_it():
    def links(schema):
        members = schema["$defs"]["Sum"]["anyOf"][1]["properties"]
        return [name for name, each in members.items() if "$ref" in each]

    schema, _ = SCHEMAS["loop"]
    assert links(fitted(schema)) == ["left", "more"]
    assert links(fitted(schema, "gemini")) == ["more"]
    portable, _ = Definitions(Scheduler([echo(schema)])).all.values()
    assert links(portable["input_schema"]) == ["more"]


def test_an_invalid_keyword_costs_only_itself():
    schema = shape(a=TEXT | {"pattern": r"^\p{L}+$"}, b={"$ref": "#/gone"}, c={"required": True})
    offered, faults = fit(schema, STRICTEST)
    assert offered["properties"] == {
        "a": TEXT | {"description": r"Must match ^\p{L}+$"},
        "b": {},
        "c": {},
    }
    assert [fault.partition(":")[0] for fault in faults] == ["pattern", "$ref", "required"]


def test_a_tool_that_takes_no_object_is_left_out_with_a_warning(caplog):
    offered = offered_schemas(Scheduler([echo(TEXT), Tool(fn=lambda: 1, name="b")]), "gemini")
    assert list(offered) == ["b", "read_spill"] and "'echo' is not offered" in caplog.text


def test_too_many_tools_are_a_warning(caplog):
    many = [Tool(name=f"t{n}", fn=dict, parameters={}) for n in range(128)]
    assert len(Scheduler(many).definitions("openai-chat")) == 129
    assert "takes 128" in caplog.text


KEYWORDS = """type properties required items prefixItems anyOf allOf oneOf $ref $defs enum not then
minimum exclusiveMinimum maxItems pattern patternProperties additionalProperties description"""
WORDS = ["object", "array", "a b", "(", "#", "#/items", "#/$defs/items", "#/anyOf/0"]
ANYTHING = st.recursive(
    st.sampled_from([*WORDS, True, False, None, 1]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*KEYWORDS.split(), "a b"]), inner, max_size=4)
    ),
    max_leaves=15,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), ANYTHING, max_size=5))
def test_any_schema_is_fitted_or_left_out(schema):
    try:
        offered, _ = fit(schema, STRICTEST)
    except Unfit as error:
        assert "does not describe an object" in str(error)
    else:
        assert_is_taken(offered, "anthropic")

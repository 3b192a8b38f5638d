"""JSON that fits the offered schema is accepted, and arrives as the annotated types."""

import dataclasses
import sys
from collections import deque
from datetime import date
from enum import Enum, IntEnum
from typing import (
    TYPE_CHECKING,
    Annotated,
    Generic,
    Literal,
    NamedTuple,
    NotRequired,
    Optional,
    TypedDict,
    TypeVar,
)

import pydantic_ai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema
from pydantic import AliasPath, BaseModel, ConfigDict, Field, Strict, StrictInt, field_validator

from toolsched import ConfigError, ToolContext, tool
from toolsched.tools.code.stubs import stub
from toolsched.tools.tool import checked_arguments
from toolsched.values.references import BadArguments

if TYPE_CHECKING:
    import nowhere


class Colour(Enum):
    RED = "red"
    GREY = (9, 9, 9)


class Level(IntEnum):
    LOW = 1


class Exact(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    day: date
    at: tuple[int, int]
    tags: frozenset[Level]


class Aliased(BaseModel):
    model_config = ConfigDict(extra="forbid")

    start: int = Field(alias="from")
    end: int = Field(validation_alias=AliasPath("range", 1))


class Red(BaseModel):
    kind: Literal[Colour.RED]


class Low(BaseModel):
    kind: Literal["low"]


class Pair(NamedTuple):
    left: int
    right: str


class Address(TypedDict):
    town: Annotated[str, "a town"]
    floor: NotRequired["Level"]


class Tree(TypedDict):
    children: list["Tree"]


T = TypeVar("T")


class Box(TypedDict, Generic[T]):
    __pydantic_config__ = ConfigDict(str_to_upper=True)

    item: T
    more: NotRequired[list["Box[T]"]]


@tool
def early(stops: list["Stop"]): ...


@dataclasses.dataclass
class Stop:
    name: str


def taking(kind):
    def take(it): ...

    take.__annotations__["it"] = kind
    return tool(take)


def received(kind, value):
    return checked_arguments(taking(kind), {"it": value})["it"]


KINDS = [
    Exact,
    Aliased,
    Colour,
    Pair,
    Address,
    list["Stop"],
    Optional["Stop"],
    list[Address] | None,
    tuple[int, list[str]],
    Annotated[set[int], Strict()],
    Annotated[Red | Low, Field(discriminator="kind")],
    Literal[Colour.RED, b"raw", 3],
    deque[Level],
    set,
    frozenset,
    dict[int, bool],
    dict[Level, Colour],
    dict[Colour, int],
]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_whatever_fits_the_offered_schema_is_accepted(kind):
    offered = taking(kind)

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(from_schema(draft_7(offered.parameters), custom_formats={"binary": st.text()}))
    def check(arguments):
        assert checked_arguments(offered, arguments).keys() == {"it"}

    check()


def draft_7(schema):
    """The generator knows tuples only by their older keyword."""
    if isinstance(schema, dict):
        return {"items" if k == "prefixItems" else k: draft_7(v) for k, v in schema.items()}
    return [draft_7(each) for each in schema] if isinstance(schema, list) else schema


def test_strict_types_arrive_converted_and_stay_strict():
    written = {"day": "2020-01-02", "at": [1, 2.0], "tags": [1]}
    meant = Exact(day=date(2020, 1, 2), at=(1, 2), tags=frozenset([Level.LOW]))
    assert received(Exact, written) == meant
    assert received(int, 1e20) == 10**20
    with pytest.raises(BadArguments, match="valid integer"):
        received(StrictInt, "1")


def test_a_strict_type_works_in_a_frameworks_tool():
    def add(at: Annotated[tuple[int, int], Strict()], by: int):
        return sum(at) + by

    assert tool(pydantic_ai.Tool(add))(at=[1, 2], by=3) == 6


def test_an_authors_own_validator_still_refuses():
    class Even(BaseModel):
        n: int

        @field_validator("n")
        @classmethod
        def check(cls, n):
            raise ValueError("it is odd")

    with pytest.raises(BadArguments, match=r"it\.n: it is odd"):
        received(Even, {"n": 1})


def test_a_quoted_name_may_be_local_or_defined_later():
    class Leg(BaseModel):
        km: int

    @tool
    def route(
        legs: list["Leg"], other: "nowhere.Thing", more: list["nowhere"], me: "ToolContext"
    ): ...

    arguments = {"legs": [{"km": 1}], "other": 1, "more": [2]}
    assert checked_arguments(route, arguments) == arguments | {"legs": [Leg(km=1)]}
    assert checked_arguments(early, {"stops": [{"name": "a"}]}) == {"stops": [Stop("a")]}


def test_text_in_annotated_is_the_description():
    assert taking(Annotated[str, "a town"]).parameters["properties"]["it"] == {
        "type": "string",
        "description": "a town",
    }
    assert "a town" in str(taking(Annotated[str, "a town"] | None).parameters)
    assert "other" in str(taking(Annotated[str, "a", Field(description="other")]).parameters)


def test_a_typed_dict_is_checked_at_every_depth():
    assert received(Address, {"town": "Oslo", "floor": 1})["floor"] is Level.LOW
    with pytest.raises(BadArguments, match=r"it\.children\.0\.children: Field required"):
        received(Tree, {"children": [{}]})


def test_a_generic_typed_dict_keeps_its_arguments_and_its_config():
    written = {"item": "1", "more": [{"item": "2"}]}
    assert received(Box[int], written) == {"item": 1, "more": [{"item": 2}]}
    assert received(Box[str], {"item": "a"}) == {"item": "A"}
    assert received(Box[Address], {"item": {"town": "", "floor": 1}})["item"]["floor"] is Level.LOW


def test_a_typed_dict_finds_its_quoted_names_in_its_own_module():
    elsewhere = {"__name__": "elsewhere", "Imported": Tree}
    exec("def take(it: Imported): ...", elsewhere)
    with pytest.raises(BadArguments, match=r"it\.children\.0"):
        checked_arguments(tool(elsewhere["take"]), {"it": {"children": [1]}})


def test_a_returned_typed_dict_is_described_to_a_program():
    def find() -> Address: ...

    assert "-> TypedDict[{'town': str" in stub("find", tool(find))


def test_a_typed_dict_that_pydantic_refuses_is_named_as_the_cause():
    holder = dataclasses.make_dataclass("Holder", [("address", Address)])
    if sys.version_info >= (3, 12):
        assert received(holder, {"address": {"town": "a"}}).address == {"town": "a"}
        return
    with pytest.raises(ConfigError, match=r"typing_extensions\.TypedDict") as refusal:
        taking(holder)
    assert "ToolContext" not in str(refusal.value)

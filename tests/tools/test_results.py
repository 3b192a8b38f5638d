"""What a tool returns reaches the model as data or pictures, or the text says why not."""

import asyncio
import dataclasses
import io
import itertools
import json
import shelve
import sqlite3
import threading
from collections import ChainMap, UserDict, deque, namedtuple
from contextlib import closing
from types import MappingProxyType
from typing import Annotated, Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy
from matplotlib.figure import Figure
from PIL import Image
from pydantic import BaseModel, Field, PlainSerializer
from sqlalchemy import orm

from tests.support.batches import calls
from tests.support.images import PNG
from toolsched import Media, Scheduler
from toolsched.tools.attempt import Attempt
from toolsched.values.references import Source

COLUMNS = {"n": [1, 2], "s": ["a", None]}
ROWS = [{"n": 1, "s": "a"}, {"n": 2, "s": None}]
QUERY = "select 1 as n, 'a' as s union select 2, null"
Row = namedtuple("Row", "n s")


class Report(BaseModel):
    rows: Any
    key: str = Field("secret", exclude=True)


@dataclasses.dataclass(frozen=True)
class Page:
    rows: Any


class Base(orm.DeclarativeBase): ...


class Mapped(Base):
    __tablename__ = "mapped"
    n: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    s: orm.Mapped[str | None]


def sqlite_rows(query=QUERY):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(query).fetchall()


def alchemy_rows():
    with sqlalchemy.create_engine("sqlite://").connect() as database:
        return database.execute(sqlalchemy.text(QUERY)).all()


async def outcome_of(value):
    return await Attempt(lambda: value, {}).outcome


TABLES = {
    "pandas": pd.DataFrame(COLUMNS).convert_dtypes(),
    "polars": pl.DataFrame(COLUMNS),
    "arrow": pa.table(COLUMNS),
    "sqlite": sqlite_rows(),
    "sqlalchemy": alchemy_rows(),
    "mappings": [row._mapping for row in alchemy_rows()],
    "orm": [Mapped(**row) for row in ROWS],
    "namedtuples": [Row(**row) for row in ROWS],
    "numpy": np.array([(1, "a"), (2, None)], dtype=[("n", int), ("s", object)]),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
async def test_a_table_is_its_rows_for_the_model_and_for_a_path(table):
    alone, nested = await outcome_of(table), await outcome_of({"page": Page(table)})
    assert json.loads(alone.text) == ROWS and alone.value is table
    assert json.loads(nested.text) == {"page": {"rows": ROWS}}
    assert Source(table).pick("[*].n") == [1, 2]


def test_a_path_ends_at_a_table_itself_and_reads_a_named_tuple_by_position_too():
    source = Source({"frame": TABLES["pandas"], "row": Row(1, "a")})
    assert source.pick("frame") is TABLES["pandas"]
    assert source.pick("[row[1], length(row), row]") == ["a", 2, [1, "a"]]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (np.arange(1200), list(range(1200))),
        (Report(rows=np.eye(2)), {"rows": [[1, 0], [0, 1]]}),
        ({np.int64(1): np.float32("nan"), "1": np.True_}, {"1": "NaN", "1 (2)": True}),
        (np.array(["2020-01-02"], "datetime64[ns]"), ["2020-01-02T00:00:00.000000000"]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (np.longdouble(1.5), "1.5"),
        (pd.Series([1, 2]), [1, 2]),
        (pd.Series([1, 2], ["a", "a"]), {"a": 1, "a (2)": 2}),
        (pd.Series(pd.to_datetime(["2020-01-02", None])), ["2020-01-02T00:00:00", None]),
        (pd.DataFrame({"k": ["a"], "n": [1]}).groupby("k").sum(), [{"k": "a", "n": 1}]),
        (pd.DataFrame([[1, 2.5]], ["x"], ["n", "n"]), [{"index": "x", "n": 1, "n (2)": 2.5}]),
        ([pl.Series([1]), pa.array([2]), pa.scalar(3)], [[1], [2], 3]),
        (sqlite_rows("select 1 as id, 2 as id"), [{"id": 1, "id (2)": 2}]),
        (MappingProxyType({(1, 2): deque(range(2))}), {"1,2": [0, 1]}),
        ({"a": "keep", "n": 10**5000}, {"a": "keep", "n": "1" + "0" * 5000}),
        ({"digest": b"\0\1"}, {"digest": "AAE="}),
        (io.StringIO("text"), "text"),
    ],
    ids=itertools.count(),
)
async def test_data_is_shown_whole(value, shown):
    assert json.loads((await outcome_of(value)).text) == shown


class Broken:
    def __repr__(self):
        raise RuntimeError("no repr")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    "odd", [object(), Broken(), CYCLE, pl.LazyFrame(COLUMNS), nested(5000)], ids=itertools.count()
)
async def test_a_part_without_a_form_is_named_and_costs_no_other_part(odd):
    outcome = await outcome_of(Report(rows={"a": "keep", "odd": odd}))
    assert outcome.status == "ok" and '"a": "keep"' in outcome.text
    assert "no JSON form" in outcome.text and "secret" not in outcome.text


def figure():
    drawn = Figure(figsize=(1, 1), dpi=30)
    drawn.subplots().plot([1, 2])
    return drawn


@pytest.mark.parametrize(
    "picture",
    [Image.new("RGB", (30, 30)), Image.new("CMYK", (30, 30)), figure(), figure().axes[0]],
    ids=["rgb", "cmyk", "figure", "axes"],
)
async def test_an_image_object_is_a_picture_at_any_depth(picture):
    async def report():
        return {"charts": [Report(rows=picture)]}

    alone, within = await outcome_of(picture), await Attempt(report, {}).outcome
    assert json.loads(within.text) == {"charts": [{"rows": "[attachment 1]"}]}
    for (image,) in (alone.media, within.media):
        assert Image.open(io.BytesIO(image.data)).size == (30, 30)


async def test_nested_media_is_attached_and_a_picture_that_fails_is_a_note():
    closed = Image.new("RGB", (1, 1))
    closed.close()
    outcome = await outcome_of({"sound": Media(data=b"a", mime_type="audio/wav"), "shot": closed})
    assert (outcome.status, [each.data for each in outcome.media]) == ("ok", [b"a"])
    assert "[attachment 2 could not be drawn: ValueError" in outcome.text


async def test_a_model_keeps_its_serializers_beside_rows_pictures_and_a_broken_field():
    class Visit(BaseModel):
        card: Annotated[str, PlainSerializer(lambda _: "****")] = "1234"
        rows: list[Row] = [Row(1, "a")]
        shot: bytes = PNG
        odd: Annotated[int, PlainSerializer(lambda n: 1 / n)] = 0

    outcome = await outcome_of(Visit())
    shown = json.loads(outcome.text)
    assert (shown["card"], shown["rows"], shown["shot"]) == ("****", ROWS[:1], "[attachment 1]")
    assert [each.data for each in outcome.media] == [PNG] and shown["odd"] == 0


async def two():
    yield 1
    yield 2


@pytest.mark.parametrize("rows", [lambda: iter([1, 2]), two])
@pytest.mark.parametrize("holder", [dict, Page, Report])
async def test_a_nested_iterator_stays_in_the_value(holder, rows):
    outcome = await outcome_of([holder(rows=rows())])
    assert outcome.value == [holder(rows=[1, 2])] and outcome.text == '[{"rows": [1, 2]}]'


@pytest.mark.parametrize("holder", [MappingProxyType, ChainMap, UserDict])
async def test_an_iterator_is_read_in_any_mapping_and_among_its_values(holder):
    outcome = await outcome_of([holder({"rows": two()}), holder({"rows": iter([3])}).values()])
    assert outcome.value == [{"rows": [1, 2]}, [[3]]]


async def test_a_mapping_that_cannot_be_read_does_not_fail_its_call():
    (shelf := shelve.Shelf({})).close()
    outcome = await outcome_of({"kept": 1, "shelf": shelf})
    assert outcome.status == "ok" and "closed shelf" in outcome.text


async def test_iterators_within_an_iterator_are_read_in_turn():
    outcome = await outcome_of(itertools.groupby("aab"))
    assert outcome.value == [("a", ["a", "a"]), ("b", ["b"])]


async def test_a_generator_that_raises_fails_its_call_only_if_it_is_the_tools_work():
    def rows():
        yield 1
        raise OSError("gone")

    def write():
        with closing(sqlite3.connect(":memory:")) as database:
            return database.execute("create table t (n)")

    assert (await outcome_of(rows())).text == "Error: OSError: gone"
    part, cursor = await outcome_of({"rows": rows()}), await Attempt(write, {}).outcome
    assert part.value == {"rows": [1, "[reading stopped here: OSError: gone]"]}
    assert (part.status, cursor.status) == ("ok", "ok") and "closed database" in cursor.text


@pytest.mark.parametrize("shape", ["sync", "async", "nested", "from a coroutine"])
async def test_an_endless_generator_is_closed_when_its_call_is_cancelled(shape):
    started, closed = threading.Event(), threading.Event()

    def endless():
        try:
            started.set()
            yield from itertools.count()
        finally:
            closed.set()

    async def never_waiting():
        with closing(endless()) as items:
            for item in items:
                yield item

    async def coroutine():
        return endless()

    tools = {"sync": endless, "async": never_waiting, "nested": lambda: {"rows": endless()}}
    attempt = Attempt(tools.get(shape, coroutine), {})
    await asyncio.to_thread(started.wait)
    attempt.outcome.cancel()
    await asyncio.wrap_future(attempt.ended)
    assert closed.is_set()


def test_a_later_call_gets_the_rows_and_a_large_array_spills():
    def query():
        return {"rows": (n for n in (1, 2)), "n": 10**5000, "all": np.arange(50_000)}

    def total(rows: list[int]):
        return sum(rows)

    batch = calls("query", ("total", {"rows": {"$from": "0", "path": "rows"}}))
    first, second = Scheduler([query, total], scope=None).execute(batch)
    assert first.spill and first.output.count("49999") == 1 and second.value == 3
    assert first.model_dump(mode="json")["value"]["all"][-1] == 49_999

"""Inputs at sizes that quadratic work would not finish before the tests' timeout."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, model_serializer

from tests.support.batches import calls, values
from toolsched import Scheduler, tool
from toolsched.core.claims import Access
from toolsched.core.edges import Edges
from toolsched.tools.claims import claimed_keys, paths
from toolsched.values.references import BadArguments, Source, resolve


def writing(*names):
    return Access(writes=claimed_keys(paths(), {"path": names}, ["path"]))


def test_many_paths_into_one_large_value():
    rows = tuple({"n": n} for n in range(50_000))
    picks = [{"$from": "a", "path": f"rows[{n}].n"} for n in range(len(rows))]
    picked = resolve({"picks": picks}, {"a": Source({"rows": rows})})
    assert picked == {"picks": list(range(len(rows)))}


@pytest.mark.parametrize(
    "step",
    ["[@, @]", "{a: @, b: @}", "[@, @][]", "to_string([@])", "{s: join(s, rows), rows: rows}"],
)
def test_a_path_that_multiplies_its_output_is_refused(step):
    source = Source({"s": "-" * 1000, "rows": ["row"] * 1000})
    with pytest.raises(BadArguments, match="16 times as much"):
        source.pick(" | ".join([step] * 60))


def test_a_path_may_repeat_parts_of_a_large_value():
    page = "x" * 20_000_000
    assert Source({"page": page}).pick("[page, join('', [page, '.'])]") == [page, page + "."]


def test_a_value_is_converted_once_for_all_the_calls_that_refer_to_it():
    conversions = []

    class Page(BaseModel):
        @model_serializer
        def counted(self):
            conversions.append(None)
            return {"n": 7}

    tools = [tool(lambda: Page(), name="page"), tool(lambda n: n, name="use")]

    def work(users):
        conversions.clear()
        batch = calls("page", *[("use", {"n": {"$from": "0", "path": "n"}})] * users)
        assert values(Scheduler(tools).execute(batch)[1:]) == [7] * users
        return len(conversions)

    assert work(5) == work(1)


def test_a_very_deep_path_conflicts_with_what_covers_it_and_not_with_its_neighbour():
    deep = "top/" + "folder/" * 500_000
    access, edges = writing(deep + "file"), Edges()
    others = [writing(name) for name in ("top", deep, deep + "../" * 500_000, "other")]
    assert [access.conflicts_with(other) for other in others] == [True, True, True, False]
    edges.add("deep", access)
    assert list(edges.add("top", others[0])) == ["deep"]


def test_two_calls_that_claim_very_many_keys():
    access, edges = Access(writes=[(str(n),) for n in range(100_000)]), Edges()
    edges.add("first", access)
    assert list(edges.add("second", access)) == ["first"]


def test_a_claimed_path_resolves_as_the_standard_library_s_does(tmp_path):
    (tmp_path / "a/a").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/a")
    (tmp_path / "a/link").symlink_to("../none/a")

    @given(st.lists(st.sampled_from(["a", "link", "none", ".."]), max_size=8))
    def check(parts):
        path = Path(tmp_path, *parts)
        assert writing(path).writes[0] == tuple(map(str.casefold, path.resolve().parts))

    check()

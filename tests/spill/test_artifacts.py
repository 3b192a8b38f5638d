"""What the artifacts say. tests/browser checks how the UI shows them."""

import re
import time

from tests.support.batches import calls
from toolsched import Call, Scheduler, SpillPolicy, tool
from toolsched.backends.prefect import summary


@tool(read_only=True)
def look(lines: int = 1):
    return "".join(f"line {number}\n" for number in range(lines))


@tool
def change():
    time.sleep(0.06)  # long enough for a wait behind it to be worth a mention
    raise ValueError


def published(api, batch, **options):
    scheduler = Scheduler([look, change], **options)
    with scheduler.open() as run:
        results = scheduler.execute(batch)
    return results, {each["key"]: each["data"] for each in api.artifacts(run.id)}


def cells(table):
    """Without the heading of the run's one turn."""
    rows = table.replace("\N{NO-BREAK SPACE}", " ").splitlines()[3:]
    return [row.removeprefix("| ").removesuffix(" |").split(" | ") for row in rows]


def test_the_summary_says_how_each_call_ended_and_why_it_waited(api):
    batch = calls("look", "look", "change", ("look", {"lines": 10_000}))
    results, found = published(api, batch, scope=None)
    largest, _, failed, _, others, graph = found["toolsched-summary"].split("\n\n")
    ((call, result, error, *_),), (*_, last) = cells(failed), cells(others)

    assert re.fullmatch(r"\[`change 2`\]\(<http://.*/v2/runs/task-run/[\w-]+>\)", call)
    assert (result, error) == ("✗ error", "`ValueError`")
    link = results[3].spill.url.partition("?")[0]
    assert largest.startswith("The largest result is [98.9\N{NO-BREAK SPACE}KB]")
    assert last[1:3] == [f"✓ ok [98.9 KB](<{link}>)", "parallel: read-only"]
    assert re.fullmatch(r"[\d.]+ m?s: `'2' \(change\) is ahead of it`", last[4])
    assert re.findall(r"n(\d) --> n(\d)", graph) == [("1", "3"), ("2", "3"), ("3", "4")]


def test_the_summary_of_a_long_run_is_bounded_and_begins_with_its_last_calls_failure(api):
    long_id = "toolu_01A09q90qw90lq917835lq9"
    _, found = published(api, [*calls(*["look"] * 205), Call(id=long_id, name="change")])
    _, failed, _, others, more = found["toolsched-summary"].split("\n\n")

    assert f"`change {long_id}`" in failed
    assert len(cells(others)) == 199
    assert "The run log has 6 more." in more


def test_a_failed_turn_keeps_its_calls_in_the_summary_of_a_long_conversation(api, monkeypatch):
    monkeypatch.setattr(summary, "_MOST_ROWS", 3)
    scheduler = Scheduler([look, change])
    with scheduler.open() as run:
        for batch in (["look"], ["look", "change"], ["look"], ["look"]):
            scheduler.execute(calls(*batch))
    assert re.findall(r"Turn (\d)", api.artifacts(run.id)[0]["data"]) == ["2", "2", "4"]


def test_a_long_chain_is_drawn_downward(api):
    assert "flowchart TD" in published(api, calls(*["change"] * 5))[1]["toolsched-summary"]


def test_a_few_calls_that_went_smoothly_have_a_summary_too(api):
    _, found = published(api, calls("look", "look"))
    assert found["toolsched-summary"].count("`look ") == 2


def test_a_spill_that_no_viewer_serves_still_shows_its_ends_and_its_locator(api):
    batch = calls(("look", {"lines": 10_000}))
    (result,), found = published(api, batch, spill=SpillPolicy(url="memory://artifacts"))

    assert result.spill.url is None
    for part in ("spill cat", "line 0\n", "line 11\n[…]\nline 9994\n", result.spill.locator):
        assert part in found["spill-look-0"]

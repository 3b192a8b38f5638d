"""The value, the model's copy and the durable copy of large results, in a local store."""

import base64
import json
import logging
import re
import stat
import tracemalloc
from pathlib import Path

import pytest

from tests.support.batches import calls, statuses, values
from tests.support.images import PNG
from tests.support.stores import files_in, stored
from toolsched import Call, Media, Scheduler, SpillPolicy, tool

CAP = 1000


@tool(read_only=True)
def repeat(text: str, times: int = 5000):
    return text * times


@tool(read_only=True)
def fail():
    raise ValueError("x" * 5000)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def make(store):
    def make(*tools, **policy):
        policy = SpillPolicy(**{"url": store, "max_inline_bytes": CAP} | policy)
        return Scheduler([repeat, fail, *tools], spill=policy)

    return make


def size(result):
    return len(result.output.encode())


def test_the_value_is_whole_while_the_model_the_log_and_prefect_get_a_preview(make, api, home):
    scheduler = make(tool(lambda text: len(text), name="length"))
    with scheduler.open() as run:
        big, length = scheduler.execute(
            calls(("repeat", {"text": "ab", "times": 10**6}), ("length", {"text": {"$from": "0"}}))
        )

    assert values([big, length]) == ["ab" * 10**6, 2 * 10**6]
    assert size(big) <= CAP
    assert big.spill.locator in big.output
    assert stored(big.spill) == b"ab" * 10**6
    assert (home / "runs" / f"{run.id}.jsonl").stat().st_size < 5 * CAP
    artifacts = {each["key"]: each for each in api.artifacts(run.id)}
    assert set(artifacts) == {"spill-repeat-0", "arguments-length-1", "toolsched-summary"}
    assert artifacts["spill-repeat-0"]["task_run_id"] == api.task_runs(run.id, 2)["repeat 0"]["id"]
    assert big.spill.url.partition("?")[0] in artifacts["spill-repeat-0"]["data"]
    assert len(json.dumps(artifacts)) < 10 * CAP


def test_text_of_exactly_the_cap_stays_and_one_byte_more_spills(make):
    at, over = make().execute(
        calls(*[("repeat", {"text": "x", "times": n}) for n in (CAP, CAP + 1)])
    )
    assert (at.output, at.spill) == ("x" * CAP, None)
    assert over.spill.size == CAP + 1


def test_read_is_whole_for_the_model_and_bounded_in_the_log(make):
    scheduler = make(tool(repeat.fn, name="read"), tool(fail.fn, name="exempt", spill=False))
    with scheduler.open() as run:
        read, failed = scheduler.execute(calls(("read", {"text": "r"}), "exempt"))
    logged = scheduler.replay(run.id).calls[0]

    assert (read.output, read.spill) == ("r" * 5000, None)
    assert len(logged.content) <= CAP
    assert logged.full_content() == read.output
    assert size(failed) <= CAP


def test_error_text_is_bounded_the_same_way(make, api):
    scheduler = make()
    with scheduler.open() as run:
        (result,) = scheduler.execute(calls("fail"))

    assert result.error == result.output
    assert size(result) <= CAP
    assert stored(result.spill) == b"Error: ValueError: " + b"x" * 5000
    assert api.task_runs(run.id, 1)["fail 0"]["state"]["message"] == "ValueError"
    assert result.output.rstrip() in api.logs(run.id)[-1]["message"]


def test_a_tool_may_have_a_smaller_or_a_larger_cap(make):
    scheduler = make(
        tool(repeat.fn, name="terse", spill=500), tool(repeat.fn, name="roomy", spill=6000)
    )
    terse, roomy = scheduler.execute(
        calls(("terse", {"text": "x", "times": 501}), ("roomy", {"text": "x"}))
    )
    assert size(terse) <= 500
    assert terse.spill.size == 501
    assert (size(roomy), roomy.spill) == (5000, None)


def test_equal_content_is_stored_once(make, store):
    results = make().execute(calls(*[("repeat", {"text": "same"})] * 4))
    assert len({result.spill for result in results}) == len(files_in(store)) == 1


def test_without_a_cap_no_store_is_touched(make, store, api):
    scheduler = make(
        tool(lambda: PNG, name="png"), tool(repeat.fn, name="own", spill=500), max_inline_bytes=None
    )
    with scheduler.open() as run:
        own, png, failed = scheduler.execute(calls(("own", {"text": "x"}), "png", "fail"))

    assert (size(own), own.spill, png.images[0].data) == (5000, None, PNG)
    assert not store.exists()
    assert "read_spill" not in [each.name for each in scheduler.tools]
    assert max(len(line["message"]) for line in api.logs(run.id)) < size(failed)


def test_ids_and_names_are_never_paths_and_files_are_private(make, store):
    ids = ["../../up", "/etc/passwd", "a\\b\0", "😀" * 500, ".."]
    results = make(tool(repeat.fn, name="../up")).execute(
        Call(id=id_, name="../up", arguments={"text": str(i)}) for i, id_ in enumerate(ids)
    )

    assert [stored(result.spill) for result in results] == [b"%d" % i * 5000 for i in range(5)]
    (folder,) = {file.parent for file in files_in(store.parent)}
    assert folder.parent == store / "v2"
    assert {stat.S_IMODE(each.stat().st_mode) for each in files_in(store)} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_every_copy_of_odd_text_is_strict_utf8_and_the_task_run_settles(make, api, home):
    @tool(read_only=True)
    def odd(kind: int, times: int, fails: bool):
        text = ["😀", "a\ud800", "\0"][kind] * times
        if fails:
            raise ValueError(text)
        return text

    kinds = [(kind, times, times == 3) for kind in range(3) for times in (2, 3, 5000)]
    scheduler = make(odd)
    with scheduler.open() as run:
        results = scheduler.execute(
            calls(*[("odd", {"kind": k, "times": t, "fails": f}) for k, t, f in kinds])
        )

    assert statuses(results) == ["ok", "error", "ok"] * 3
    assert all(size(result) <= CAP for result in results)
    wholes = ["😀" * 5000, "a\\ud800" * 5000, "\0" * 5000]
    assert [stored(result.spill).decode() for result in results[2::3]] == wholes
    assert [call.full_content() for call in scheduler.replay(run.id).calls[2::3]] == wholes
    lines = (home / "runs" / f"{run.id}.jsonl").read_bytes().splitlines()
    assert max(map(len, lines)) < 3 * CAP
    assert all(json.dumps(json.loads(line), ensure_ascii=False).encode() for line in lines)
    assert len(api.task_runs(run.id, 9)) == 9
    errors = [line for line in api.logs(run.id) if line["level"] == logging.ERROR]
    assert (len(api.artifacts(run.id)), len(errors)) == (4, 3)


async def test_one_line_of_200_kb_is_read_back_by_following_the_notices(make, store):
    line = "".join(f"{i}é" for i in range(30_000))
    scheduler = make(tool(lambda: line, name="line"), max_inline_bytes=50_000)
    async with scheduler.open() as run:
        (result,) = await run.execute(calls("line"))
        text, locator, offset = re.match(
            r'(.*)\n\n\[.*read_spill\(locator="(.*)", offset=(\d+)\)', result.output
        ).groups()
        while offset:
            (page,) = await run.execute(
                calls(("read_spill", {"locator": locator, "offset": int(offset)}))
            )
            assert size(page) <= 50_000
            assert page.spill is None
            more, offset = re.fullmatch(
                r"(.*)\n\[.*; (?:the end|go on with offset=(\d+))\]", page.output
            ).groups()
            text += more

    assert text == line
    assert len(files_in(store)) == 1


def test_read_spill_reaches_only_this_stores_spills(make, store, tmp_path):
    scheduler = make()
    with scheduler.open():
        (result,) = scheduler.execute(calls(("repeat", {"text": "x"})))
        name = result.spill.locator.removeprefix(f"file://{store}/")
        for planted in (tmp_path / "other" / name, store / "notes.txt"):
            planted.parent.mkdir(parents=True, exist_ok=True)
            planted.write_text("private")
        locators = [
            f"{store}/notes.txt",
            f"file://{store}/notes.txt",
            f"file://{tmp_path}/other/{name}",
            f"file://{store}/../other/{name}",
            f"file://{store}/v1/../notes.txt",
            f"file://{store}/v1/*/*.txt",
            "",
        ]
        refused = scheduler.execute(calls(*[("read_spill", {"locator": x}) for x in locators]))
        gone, past = scheduler.execute(
            calls(
                ("read_spill", {"locator": result.spill.locator.replace("/0.", "/1.")}),
                ("read_spill", {"locator": result.spill.locator, "offset": 5001}),
            )
        )

    assert all("not a locator of this store" in each.error for each in refused)
    assert "no such spill" in gone.error
    assert "has 5000 bytes" in past.error


def test_ten_results_under_the_cap_fit_max_batch_bytes_exempt_ones_too(make):
    scheduler = make(tool(repeat.fn, name="read", read_only=True), max_batch_bytes=5000)
    names = ["repeat"] * 9 + ["read"]
    *long, short = scheduler.execute(
        calls(
            *[(name, {"text": str(i), "times": CAP - 1}) for i, name in enumerate(names)],
            ("repeat", {"text": "short", "times": 1}),
        )
    )

    assert 4900 < sum(map(size, [*long, short])) <= 5000
    assert [stored(each.spill).decode() for each in long] == values(long)
    assert (short.output, short.spill) == ("short", None)


def test_a_budget_too_small_for_a_notice_each_makes_one_spill_of_the_batch(make):
    results = make(max_batch_bytes=600).execute(
        calls(*[("repeat", {"text": text, "times": 300}) for text in "abcde"])
    )
    assert sum(map(size, results)) <= 600
    assert results[4].output == "[see the first result]"
    assert all(value in stored(results[0].spill).decode() for value in values(results))


def test_an_image_reaches_the_model_and_the_store_but_not_the_log(make, home):
    scheduler = make(tool(lambda: ["caption " * 500, PNG], name="shot"))
    use = {"type": "tool_use", "id": "a", "name": "shot", "input": {}}
    with scheduler.open() as run:
        reply = scheduler.respond({"role": "assistant", "content": [use]})
    text, image = reply.messages[0]["content"][0]["content"]

    assert base64.b64decode(image["source"]["data"]) == PNG
    assert len(text["text"]) <= CAP
    path = re.search(r"\[image/png, \d+ bytes, stored at file://(.*\.bin)\]", text["text"])[1]
    assert Path(path).read_bytes() == PNG
    assert (home / "runs" / f"{run.id}.jsonl").stat().st_size < 3 * CAP


def test_other_bytes_become_a_note_and_a_locator_that_opens_if_they_are_text(make):
    parts = [b"\xff\xfe\0", Media(data=b"<svg/>", mime_type="image/svg+xml"), PNG[:8] * 500_000]
    scheduler = make(tool(lambda which: parts[which], name="part"))
    with scheduler.open():
        results = scheduler.execute(calls(*[("part", {"which": i}) for i in range(3)]))
        binary, svg = scheduler.execute(
            calls(*[("read_spill", {"locator": each.spill.locator}) for each in results[:2]])
        )

    assert [stored(each.spill) for each in results] == [parts[0], b"<svg/>", parts[2]]
    assert all(each.spill.locator in each.output and not each.images for each in results)
    assert "binary data" in binary.error
    assert svg.value["text"] == "<svg/>"


@pytest.fixture
def traced():
    """The bytes that Python has allocated since the start of the test: now, and at most."""
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


@pytest.fixture
async def run(make):
    async with make(max_inline_bytes=50_000).open(scope=None) as run:
        await run.execute(calls(("repeat", {"text": "warm", "times": 20_000})))
        yield run


async def test_a_huge_result_is_never_in_memory_twice(run, traced):
    (result,) = await run.execute(calls(("repeat", {"text": "x", "times": 50 * 10**6})))
    assert result.spill.size == 50 * 10**6
    assert traced()[1] < 1.5 * result.spill.size


async def test_200_results_of_1_mb_that_the_caller_drops_do_not_pile_up(run, traced):
    for batch in range(20):
        texts = [f"{batch:02}-{i}" for i in range(10)]
        await run.execute(calls(*[("repeat", {"text": t, "times": 250_000}) for t in texts]))
    assert traced()[1] < 60 * 10**6

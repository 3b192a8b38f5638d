"""Whatever the text and the cap: previews fit, pages rejoin, and searches find what is there."""

import hashlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolsched import Result, SpillPolicy, ToolError
from toolsched.spill import budget, search
from toolsched.spill.policy import smallest_cap
from toolsched.spill.reader import read_spill_tool
from toolsched.spill.spiller import Spiller
from toolsched.spill.store import Store

ROOT = "memory://properties"
SMALLEST = smallest_cap(ROOT)
NOTICE = re.compile(r'\n\n\[(\d+) of (\d+) bytes omitted\. .*locator="(.+)", offset=(\d+)\)\]\n\n')

characters = st.one_of(
    st.sampled_from("a\n\0é€😀\U0010ffff\ud83d\ude00"), st.characters(exclude_categories=())
)
texts = st.builds(
    lambda parts: "".join(piece * times for piece, times in parts),
    st.lists(st.tuples(st.text(characters, max_size=5), st.integers(1, 150)), max_size=4),
)
caps = st.integers(SMALLEST, SMALLEST + 400)


def encoded(text):
    return text.encode("utf-8", "backslashreplace")


def spiller_for(**fields):
    store = Store(SpillPolicy(url=ROOT, **fields))
    return Spiller(store, "0" * 43, lambda: None, pytest.fail)


def spilled(text, cap=SMALLEST):
    """`read_spill`, bound to a spill of the text."""
    spiller = spiller_for(max_inline_bytes=cap)
    locator = spiller.save(text, "call", "result").spill.locator
    return lambda **options: read_spill_tool(spiller.store)(locator, **options)


def every_page(read, **options):
    offset = 0
    while offset is not None:
        page = read(offset=offset, **options)
        yield page
        offset = page.value["next_offset"]


def found(read, pattern):
    pages = [page.value["text"] for page in every_page(read, pattern=pattern)]
    return [int(offset) for offset in re.findall(r"^(\d+): ", "\n".join(pages), re.MULTILINE)]


@settings(max_examples=300)
@given(texts, caps, st.text(characters, max_size=30))
def test_no_replacement_exceeds_its_cap_and_its_notice_is_exact(text, cap, call_id):
    spiller, whole = spiller_for(), encoded(text)
    bounded = spiller.bound(text, cap, call_id, "dispatch")

    assert len(bounded.text.encode()) <= cap
    if len(whole) <= cap:
        assert (bounded.text.encode(), bounded.spill) == (whole, None)
        return
    head, omitted, size, locator, offset, tail = NOTICE.split(bounded.text)
    assert (int(size), locator) == (len(whole), bounded.spill.locator)
    assert head.encode() == whole[: int(offset)]
    assert tail.encode() == whole[int(offset) + int(omitted) :]
    assert b"".join(spiller.store.read_chunks(locator.removeprefix(f"{ROOT}/"))) == whole
    assert bounded.spill.sha256 == hashlib.sha256(whole).hexdigest()


@given(texts, caps, st.none() | st.integers(20, 1000))
def test_pages_fit_the_cap_and_rejoin_exactly(text, cap, limit):
    pages = list(every_page(spilled(text, cap), limit=limit))

    assert all(len(page.text.encode()) <= cap for page in pages)
    assert "".join(page.value["text"] for page in pages).encode() == encoded(text)


@given(st.lists(texts, min_size=1, max_size=12), st.integers(SMALLEST, 3000))
def test_any_batch_fits_max_batch_bytes_and_what_is_cut_has_a_locator(wholes, most):
    wholes = [encoded(text).decode() for text in wholes]
    results = [Result(id=str(i), name="t", status="ok", output=t) for i, t in enumerate(wholes)]
    fitted = budget.fit(results, wholes, spiller_for(max_batch_bytes=most))

    assert sum(len(result.output.encode()) for result in fitted) <= most
    assert [result.id for result in fitted] == [result.id for result in results]
    assert all(new.spill or new == old for new, old in zip(fitted, results, strict=True))


def test_an_output_that_a_tight_budget_cuts_does_not_pass_for_an_empty_one():
    wholes = ["x" * 100] * 20
    results = [Result(id=str(i), name="t", status="ok", output=t) for i, t in enumerate(wholes)]
    assert all(
        each.output for each in budget.fit(results, wholes, spiller_for(max_batch_bytes=500))
    )


def test_a_limit_below_one_character_still_moves_on():
    pages = every_page(spilled("😀é😀"), limit=1)
    assert [page.value["text"] for page in pages] == ["😀", "é", "😀"]


def test_an_offset_inside_a_character_starts_at_the_next():
    assert spilled("😀abc")(offset=2).text == "abc\n[bytes 4 to 7 of 7; the end]"


@pytest.mark.parametrize("pattern", ["needle", "^é", r"(?<=😀)n", r"\bneedle$", r"é\sé", "nowhere"])
@pytest.mark.parametrize("newline", ["\n", " "])
def test_a_search_finds_each_match_once_across_windows_and_pages(monkeypatch, pattern, newline):
    monkeypatch.setattr(search, "_WINDOW", 6000)
    text = newline.join("é" * (i % 97) + "😀needle" * (i % 11 == 0) for i in range(300))
    expected = [len(text[: m.start()].encode()) for m in re.finditer(pattern, text, re.MULTILINE)]

    assert found(spilled(text, cap=1500), pattern) == expected


def test_a_match_is_listed_with_its_line():
    page = spilled("one\ntwo words\nthree", cap=1000)(pattern="wor")
    assert page.text == "8: two words\n[searched bytes 0 to 19 of 19; the end]"


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [("(", "not a regular expression"), ("a{999999999}", "simpler"), ("(a|aa)+$", "too long")],
)
def test_a_bad_pattern_is_an_error_with_advice(monkeypatch, pattern, advice):
    monkeypatch.setattr(search, "_MATCH_SECONDS", 0.1)
    with pytest.raises(ToolError, match=advice):
        spilled("a" * 200 + "b")(pattern=pattern)

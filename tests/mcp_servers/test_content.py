"""What the model and a program get for each kind of MCP content."""

import base64
import json

import pytest

from tests.support.mcp_servers import one, unruly
from toolsched import Scheduler

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def text(value):
    return {"type": "text", "text": value}


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.fixture(scope="module")
def answer():
    """The result of a call that the server answers with this content."""
    with Scheduler([], mcp={"s": unruly()}, scope=None, backend="inprocess") as scheduler:
        yield lambda *content, **more: one(
            scheduler, "s__answer", result={"content": list(content), **more}
        )


def test_a_png_is_an_image(answer):
    result = answer(
        text("a chart"), {"type": "image", "data": encoded(PNG), "mimeType": "image/png"}
    )
    assert [image.data for image in result.images] == [PNG]
    assert result.output.startswith("a chart\n")


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "data": encoded(b"<svg/>"), "mimeType": "image/svg+xml"},
        {"type": "audio", "data": encoded(b"RIFF.."), "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///a.gz", "blob": encoded(b"gzip..")}},
    ],
)
def test_other_binary_content_is_a_note_and_a_locator(answer, block):
    result = answer(block)
    assert result.images == []
    assert f"6 bytes, stored at {result.spill.locator}" in result.output


def test_resources_are_shown_as_their_text_or_their_address(answer):
    embedded = {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}}
    link = {"type": "resource_link", "uri": "file:///b", "name": "b"}
    assert answer(embedded, link).output == "inside\n[resource b at file:///b]"


@pytest.mark.parametrize(
    ("texts", "structured", "output", "value"),
    [
        (["hello"], {"content": "hello"}, "hello", "hello"),
        (["hello"], {"content": [text("hello")]}, "hello", None),
        (['{"a":  1}'], {"a": 1}, '{"a":  1}', None),
        (["1", "2"], {"result": [1, 2]}, "1\n2", None),
        (["done"], {"note": "done", "rows": [7]}, 'done\n{"rows": [7]}', None),
        (["1"], {"rows": 1, "is_cut": True}, '1\n{"is_cut": true}', None),
        ([], {"rows": []}, '{"rows": []}', None),
    ],
)
def test_structured_content_is_the_value_and_is_told_once(answer, texts, structured, output, value):
    result = answer(*map(text, texts), structuredContent=structured)
    assert (result.output, result.value) == (output, value or structured)


@pytest.mark.parametrize(
    "form",
    [
        lambda data: encoded(data).rstrip("="),
        lambda data: f"data:image/png;base64,{encoded(data)}",
        lambda data: base64.urlsafe_b64encode(data).decode(),
        lambda data: base64.encodebytes(data).decode(),
    ],
)
def test_any_form_of_base64_gives_the_same_bytes(answer, form):
    data = PNG + b"\xfb\xff" * 6
    result = answer({"type": "image", "data": form(data), "mimeType": "image/png"})
    assert [image.data for image in result.images] == [data]


def test_structured_content_is_told_beside_a_picture_without_its_base64(answer):
    picture = {"type": "image", "data": encoded(PNG), "mimeType": "image/png"}
    structured = {"content": [picture], "chart": {"peak": 7, "png": encoded(PNG)}}
    output = answer(picture, structuredContent=structured).output
    assert output.startswith('{"chart": {"peak": 7, "png": "[attachment 1]"}}\n')


def test_a_result_marked_as_an_error_is_one(answer):
    assert answer(text("no such file"), isError=True).error == "Error: no such file"


def test_malformed_content_costs_only_its_call(answer):
    assert "not valid MCP" in answer({"type": "hologram"}).error
    assert "base64" in answer({"type": "image", "data": "a", "mimeType": "image/png"}).output
    assert "base64" in answer({"type": "image", "data": "<path/>", "mimeType": "image/png"}).output
    assert answer(text("half \ud83d")).output == "half \\ud83d"


def test_a_large_result_is_spilled_and_its_value_is_whole(answer):
    whole = json.dumps(list(range(200_000)))
    result = answer(text(whole))
    assert result.value == whole
    assert len(result.output) <= 50_000

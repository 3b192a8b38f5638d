"""`respond_stream` on the real SDKs' streams, from a stand-in that replays events."""

import asyncio
import inspect
import threading
from contextlib import asynccontextmanager

import pytest

from tests.support.batches import PATIENCE, happens, statuses, values
from tests.support.providers import (
    HANG_UP,
    PROVIDERS,
    Anthropic,
    Bedrock,
    Chat,
    Gemini,
    Interactions,
    Ollama,
    Responses,
    StandIn,
)
from tests.support.reading import whole
from toolsched import Scheduler, StreamError, tool

WITH_TEXT_ARGUMENTS = [each for each in PROVIDERS if each.has_pieces]


class Desk:
    """Tools that note what they do."""

    def __init__(self):
        self.clear()

    def clear(self):
        self.log = []
        self.has_read = threading.Event()

    @tool(read_only=True)
    def look(self, at="default"):
        self.log.append(f"look {at}")
        self.has_read.set()
        return at

    @tool
    def write(self, at="default"):
        self.log.append(f"write {at}")
        return at

    @tool(idempotent=True)
    def touch(self, at):
        self.log.append(f"touch {at}")

    def wait_for_a_read(self):
        self.has_read.wait(PATIENCE)


@pytest.fixture(scope="module")
def opened():
    desk = Desk()
    with Scheduler([desk.look, desk.write, desk.touch], scope=None).open() as run:
        yield desk, run


@pytest.fixture
def desk(opened):
    opened[0].clear()
    return opened[0]


@pytest.fixture
def run(opened):
    return opened[1]


@pytest.fixture(scope="module")
def server():
    with StandIn() as server:
        yield server


@pytest.fixture(scope="module")
def providers(server):
    return {kind: kind(server.url) for kind in PROVIDERS}


@pytest.fixture(params=PROVIDERS)
def provider(request, providers):
    return providers[request.param]


@pytest.fixture(params=["sync", "async"])
def respond(request, server, provider, run):
    """Replays events to the SDK's sync or async client, and answers its stream."""

    @asynccontextmanager
    async def client():
        if request.param == "sync":
            yield provider.client
        else:
            async with provider.async_client() as client:
                yield client

    async def respond(events):
        server.script.append(events)
        async with client() as sdk:
            stream = provider.stream(sdk)
            return await run.respond_stream(await stream if inspect.isawaitable(stream) else stream)

    return respond


def call(name, at):
    return at, name, {"at": at}


async def test_a_read_starts_mid_stream_and_all_else_waits_for_the_end(provider, respond, desk):
    calls = call("look", "a"), call("touch", "b"), call("write", "c"), call("look", "d")
    *body, end = provider.events(*calls)
    pause = [desk.wait_for_a_read, lambda: desk.log.append("end")]
    reply = await respond([event for stage in [*body, pause, end] for event in stage])
    assert desk.log == ["look a", "end", "touch b", "write c", "look d"]
    answers = [("a", "a"), ("b", "(no output)"), ("c", "c"), ("d", "d")]
    assert provider.answers(reply.messages) == provider.through_sdk(answers)


@pytest.mark.parametrize("ending", [[HANG_UP], []], ids=["dropped", "short"])
async def test_a_broken_stream_runs_no_write_and_answers_all(provider, respond, desk, ending):
    *body, _ = provider.events(call("look", "a"), call("touch", "b"), call("write", "c"))
    with pytest.raises(StreamError, match="the stream broke") as caught:
        await respond([event for stage in [*body, ending] for event in stage])
    assert desk.log == ["look a"]
    assert statuses(caught.value.reply.results) == ["ok", "skipped", "skipped"]
    ids = [id_ for id_, _ in provider.answers(caught.value.reply.messages)]
    assert ids == (["a", "b", "c"] if provider.keeps_ids else [""] * 3)
    assert (caught.value.__cause__ is not None) == bool(ending)


@pytest.mark.parametrize("provider", WITH_TEXT_ARGUMENTS, indirect=True)
@pytest.mark.parametrize("left", ['{"at": "b", "mo', ""])
async def test_arguments_cut_at_the_token_limit_never_run(provider, respond, desk, left):
    reply = await respond(provider.stream_of(call("look", "a"), ("b", "look", left), cut=True))
    assert statuses(reply.results) == ["ok", "error"]
    assert desk.log == ["look a"]


@pytest.mark.parametrize("provider", WITH_TEXT_ARGUMENTS, indirect=True)
async def test_no_prefix_of_a_stream_runs_part_of_a_call(provider, run, desk):
    events = provider.stream_of(call("look", "abcd"), call("write", "e"))
    for length in range(len(events) - (provider.name == "bedrock")):  # which ends with its usage
        with pytest.raises(StreamError):
            await run.respond_stream(events[:length])
    assert set(desk.log) == {"look abcd"}


@pytest.mark.parametrize("provider", [Chat, Responses, Anthropic], indirect=True)
async def test_an_sdks_helper_keeps_the_message_for_the_history(provider, server, run):
    events = provider.stream_of(call("look", "a"), ("b", "look", ""), call("write", "c"))
    server.script += [events, events]
    with provider.helper(provider.client) as stream:
        reply = await run.respond_stream(stream)
        kinds = "get_final_completion", "get_final_response", "get_final_message"
        final = next(getattr(stream, kind) for kind in kinds if hasattr(stream, kind))()
    assert values(reply.results) == ["a", "default", "c"]
    assert (await run.respond(final)).messages == reply.messages
    async with provider.async_client() as client, provider.helper(client) as stream:
        assert (await run.respond_stream(stream)).messages == reply.messages


@pytest.mark.parametrize("provider", [Chat, Anthropic], indirect=True)
@pytest.mark.parametrize("left", ['{"at": "b", "mo', ""])
def test_an_sdks_snapshot_of_an_unfinished_stream_runs_nothing(provider, server, left):
    *body, _ = provider.events(("a", "purge", {"folder": "a"}), ("b", "purge", left))
    server.script.append([event for stage in body for event in stage])
    with provider.helper(provider.client) as stream:
        list(stream)
        kind = "completion" if provider.name == "openai-chat" else "message"
        snapshot = getattr(stream, f"current_{kind}_snapshot")
    dumps = snapshot.to_dict(), snapshot.model_dump(), snapshot.model_dump(exclude_none=True)
    for reading in map(whole, (snapshot, *dumps)):
        assert (reading.runs, reading.ids) == ([], ["a", "b"])
        assert reading.reply.fault == "cut: the message has no stop reason yet"
    if kind == "completion":
        assert whole(snapshot.choices[0].message).runs == [("purge", {"folder": "a"})]


@pytest.mark.parametrize("provider", [Gemini, Ollama], indirect=True)
def test_a_chunk_from_the_middle_of_a_stream_is_no_whole_message(provider, server):
    server.script.append(provider.stream_of(("a", "purge", {})))
    _, chunk, _ = provider.stream(provider.client)
    for reading in whole(chunk), whole(chunk.model_dump()):
        assert reading.runs == [] and reading.reply.fault.startswith("cut")


async def test_a_stream_without_calls_needs_no_answer(provider, respond):
    assert (await respond(provider.stream_of())).messages == []


@pytest.mark.parametrize(
    ("provider", "event"),
    [
        (Chat, {"error": {"message": "Overloaded"}}),
        (Responses, {"type": "error", "message": "Overloaded"}),
        (Responses, {"type": "response.failed", "response": {"error": {"message": "Overloaded"}}}),
        (Anthropic, {"type": "error", "error": {"type": "api_error", "message": "Overloaded"}}),
        (Gemini, {"error": {"code": 503, "message": "Overloaded"}}),
        (Interactions, {"event_type": "error", "error": {"message": "Overloaded"}}),
        (Bedrock, {"throttlingException": {"message": "Overloaded"}}),
        (Ollama, {"error": "Overloaded"}),
    ],
    indirect=["provider"],
)
async def test_an_error_event_is_quoted(provider, server, run, desk, event):
    opening, write, _ = provider.events(call("write", "a"))
    server.script.append(events := [*opening, *write, event])
    for stream in provider.stream(provider.client), events:
        with pytest.raises(StreamError, match="Overloaded"):
            await run.respond_stream(stream)
    assert desk.log == []


@pytest.mark.parametrize(
    ("events", "why"), [([], "no event"), (["data: {}"], "no event"), (5, "int")]
)
async def test_what_is_no_stream_says_so(run, events, why):
    with pytest.raises(StreamError, match=why):
        await run.respond_stream(events)


async def test_a_chat_stream_that_finishes_in_error_runs_no_write(run, desk):
    opening, write, _ = Chat("").events(call("write", "a"))
    with pytest.raises(StreamError):
        await run.respond_stream([*opening, *write, {"choices": [{"finish_reason": "error"}]}])
    assert desk.log == []


async def test_chat_calls_may_interleave_or_share_an_index(run):
    chat = Chat("")
    opening, a, b, end = chat.events(call("look", "a"), call("look", "b"))
    mixed = [event for pair in zip(a, b, strict=True) for event in pair]
    assert values((await run.respond_stream([*opening, *mixed, *end])).results) == ["a", "b"]
    b_at_zero = chat.events(call("look", "b"))[1]
    assert values((await run.respond_stream([*a, *b_at_zero, *end])).results) == ["a", "b"]


async def test_responses_items_that_end_out_of_order_keep_their_order(run, desk):
    opening, a, b, end = Responses("").events(call("write", "a"), call("look", "b"))
    await run.respond_stream([*opening, a[0], *b, *a[1:], *end])
    assert desk.log == ["write a", "look b"]


async def test_a_tool_that_anthropic_runs_is_left_alone(run, desk):
    events = Anthropic("").stream_of(call("look", "theirs"), call("look", "ours"))
    events[1]["content_block"]["type"] = "server_tool_use"
    assert values((await run.respond_stream(events)).results) == ["ours"]


@pytest.mark.parametrize("opening", [{"name": "look", "willContinue": True}, {"name": "touch"}])
async def test_a_gemini_call_in_pieces_does_not_run(run, desk, opening):
    pieces = [
        opening,
        {"partialArgs": [{"jsonPath": "$.at", "stringValue": "a"}], "willContinue": False},
        {},
    ]
    events = [{"candidates": [{"content": {"parts": [{"functionCall": p}]}}]} for p in pieces]
    [result] = (await run.respond_stream([*events, Gemini("").response()])).results
    assert "stream_function_call_arguments" in result.error and desk.log == []


async def test_a_reference_waits_for_the_call_that_it_names(run):
    calls = ("b", "look", {"at": {"$from": "a"}}), call("look", "a")
    reply = await run.respond_stream(Chat("").stream_of(*calls), references=True)
    assert values(reply.results) == ["a", "a"]


async def stalled():
    *body, _ = Anthropic("").events(call("look", "a"), call("write", "b"))
    for stage in body:
        for event in stage:
            yield event
    await asyncio.Event().wait()


async def test_cancel_ends_a_stalled_stream_with_every_call_answered(run, desk):
    reply = await run.respond_stream(stalled(), cancel=desk.has_read)
    assert [result.id for result in reply.results] == ["a", "b"]
    assert reply.results[1].skipped and desk.log == ["look a"]


async def test_asyncio_cancellation_propagates_and_runs_no_write(run, desk):
    task = asyncio.create_task(run.respond_stream(stalled()))
    await happens(desk.has_read)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert desk.log == ["look a"]


async def test_an_early_read_whose_pieces_change_is_an_error_and_feeds_no_write(run, desk):
    calls = call("look", "a"), ("b", "write", {"at": {"$from": "a"}})
    opening, a, b, end = Responses("").events(*calls)
    end[0]["response"] = Responses("").response(("a", "look", {"at": "other"}), calls[1])

    def events():
        yield from [*opening, *a]
        desk.wait_for_a_read()
        yield from [*b, *end]

    reply = await run.respond_stream(events(), references=True)
    assert statuses(reply.results) == ["error", "skipped"] and desk.log == ["look a"]
    assert reply.fault.startswith("malformed")


async def test_a_refusal_takes_back_an_early_read_and_runs_no_write(run, desk):
    events = Anthropic("").stream_of(call("look", "a"), call("write", "b"))
    events[-2]["delta"]["stop_reason"] = "refusal"
    reply = await run.respond_stream(events)
    assert statuses(reply.results) == ["error", "error"] and "write b" not in desk.log


@pytest.mark.parametrize("provider", [each for each in PROVIDERS if each.keeps_ids], indirect=True)
async def test_a_repeated_call_runs_once_and_both_are_answered(provider, respond, desk):
    reply = await respond(provider.stream_of(*[call("look", "a")] * 2, *[call("write", "b")] * 2))
    assert desk.log == ["look a", "write b"]
    assert provider.answers(reply.messages) == [(each, each) for each in "aabb"]

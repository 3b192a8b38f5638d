"""The one check of a message, on what providers and compatible servers are known to send."""

import json
import typing

import anthropic
import openai
import pytest
from google.genai import interactions
from google.genai import types as genai
from openai.types import responses

from tests.support.providers import PROVIDERS, bedrock_shape, conform
from tests.support.reading import streamed, whole
from toolsched.formats.endings import KINDS, spelled

CACHE, LOGS = {"folder": "cache"}, {"folder": "logs"}
TEXT = json.dumps(CACHE)
ONCE = [("purge", CACHE)]
A, B = ("a", "purge", CACHE), ("b", "purge", LOGS)
CHAT, RESPONSES, ANTHROPIC, GEMINI, INTERACTIONS, BEDROCK, OLLAMA = EVERY = [
    kind("") for kind in PROVIDERS
]


def piece(arguments, **labels):
    function = {"name": labels.pop("name", None), "arguments": arguments}
    return CHAT.chunk({"tool_calls": [{**labels, "function": function}]})


def head(arguments="", **labels):
    return piece(arguments, **{"index": 0, "id": "a", "name": "purge", **labels})


STOP, END = CHAT.chunk({}, "stop"), CHAT.chunk({}, "tool_calls")
START, REST = TEXT[:13], TEXT[13:]
ONE_READING = {
    "a stop after each": [head(), STOP, piece(START, index=0), STOP, piece(REST, index=0), STOP],
    "new ids": [head(), piece(START, index=0, id="x"), piece(REST, index=0, id="y"), END],
    "no later index": [head(), piece(START), piece(REST), END],
    "no first index": [head(index=None), piece(START, index=0), piece(REST, index=0), END],
    "an empty delta last": [head(TEXT), END, piece("", index=1, id="", name="")],
    "ids for indexes": [head(), piece(START, index=1, id="a"), piece(REST, index=2, id="a"), END],
    "the head each time": [head(START), head(REST), head(), END],
    "the name in pieces": [head(name="pur"), piece(TEXT, index=0, name="ge"), END],
    "the name last": [head(START, name=None), head(REST), END],
    "a placeholder": [head("{}"), piece(START, index=0), piece(REST, index=0), END],
    "sent again": [head(START), piece(REST, index=0), head(TEXT), END],
    "each piece with all before": [head(START), piece(TEXT[:-1], index=0), piece(TEXT), END],
    "an object": [head(CACHE), END],
    "only in the last chunk": [CHAT.response(A)],
    "the rest in the last chunk": [head(), CHAT.response(A)],
    "again under a new id": [head(TEXT), CHAT.response(("z", "purge", CACHE))],
    "beside the function": [head(), CHAT.chunk({"tool_calls": [{"arguments": TEXT}]}), END],
}
IN_DOUBT = {
    "a lost head": [head(), piece(TEXT, index=1), END],
    "a piece astray": [head(START), piece("c", index=1), piece('he"}', index=0), END],
    "a space astray": [head(START), piece(" ", index=1), piece(REST, index=0), END],
    "two could go on": [head(), head(index=1, id="b", name="move"), piece(TEXT), END],
    "labels that clash": [head(), head(index=1, id="b"), piece(TEXT, index=0, id="b"), END],
    "another name": [head(START), head(REST, name="move"), END],
    "other arguments in the last chunk": [head(json.dumps(LOGS)), CHAT.response(A)],
    "another name in the last chunk": [head(TEXT, name="move"), CHAT.response(A)],
    "a stop after the head": [head(), STOP],
    "a read that may turn out a write": [head(name="sql"), STOP],
}


@pytest.mark.parametrize("events", ONE_READING.values(), ids=ONE_READING)
def test_chat_deltas_with_one_reading_run_once(events):
    reading = streamed(events)
    assert (reading.runs, reading.ids, reading.reply.fault) == (ONCE, ["a"], None)


@pytest.mark.parametrize("events", IN_DOUBT.values(), ids=IN_DOUBT)
def test_chat_deltas_in_doubt_do_not_run_and_the_reply_says_why(events):
    reading = streamed(events)
    assert reading.runs == [] and reading.ids[0] == "a"
    assert "do not fit together" in reading.reply.results[0].output
    assert reading.reply.fault.startswith("malformed")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("in_head", [0, 5])
def test_later_calls_may_open_at_the_first_index_and_go_on_at_their_own(first, in_head):
    events, texts = [], [json.dumps({"folder": folder}) for folder in "abc"]
    for place, text in enumerate(texts):
        events += [head(text[:in_head], index=first, id=f"c{place}")]
        events += [piece(each, index=first + place) for each in (text[in_head:9], text[9:])]
    reading = streamed([*events, END])
    assert reading.runs == [("purge", {"folder": folder}) for folder in "abc"]
    assert reading.reply.fault is None


def test_heads_at_one_index_never_swap_their_arguments():
    heads, logs = [head(), head(id="b")], piece(json.dumps(LOGS), index=1)
    assert streamed([*heads, logs, piece(TEXT, index=0), END]).runs == [*ONCE, ("purge", LOGS)]
    assert streamed([*heads, piece(TEXT, index=0), logs, END]).runs == []


@pytest.mark.parametrize(
    "provider", [each for each in EVERY if each.has_pieces], ids=lambda p: p.name
)
def test_pieces_that_each_repeat_all_before_them_run_once(provider, monkeypatch):
    monkeypatch.setattr(provider, "split", lambda text: [text[: n + 1] for n in range(len(text))])
    reading = streamed(provider.stream_of(A, B))
    assert (reading.runs, reading.reply.fault) == ([*ONCE, ("purge", LOGS)], None)


def test_pieces_that_may_repeat_or_may_nest_do_not_run():
    nested = [head('{"keep": '), piece('{"keep": 1}', index=0)]
    assert streamed([*nested, piece("}", index=0), END]).runs == [("purge", {"keep": {"keep": 1}})]
    assert streamed([*nested, CHAT.chunk({}, "length")]).runs == []
    free = [{"index": 0, "id": "a", "custom": {"name": "purge", "input": s}} for s in ("a", "ab")]
    assert streamed([*(CHAT.chunk({"tool_calls": [each]}) for each in free), END]).runs == []


def test_a_head_that_is_opened_again_does_not_run_on_its_defaults():
    for again in head(TEXT, index=1), head(TEXT, id="x"):
        assert streamed([head(), again, END]).runs == ONCE


def test_a_digit_that_strays_to_the_next_call_stops_both():
    events = [head('{"keep": 1'), piece("0", index=1), piece("0}", index=0), head(index=1, id="b")]
    assert streamed([*events, END]).runs == []


def test_a_head_whose_arguments_the_limit_kept_back_does_not_run():
    assert streamed([head(), head(index=1, id="b"), CHAT.chunk({}, "length")]).runs == []


def test_pieces_after_the_last_finish_reason_are_no_whole_message():
    assert streamed([head(), END, piece(TEXT, index=0)]).runs == []


def test_doubt_spares_the_calls_that_it_cannot_touch():
    flush = head(index=1, id="b", name="flush")
    events = [head(START), piece(REST, index=0), flush, piece('he"}', index=2), STOP]
    assert streamed(events).runs == [*ONCE, ("flush", {})]
    for provider in CHAT, RESPONSES, ANTHROPIC:
        assert streamed(provider.stream_of(("x", "move", "{'bad'}"), A)).runs == ONCE


@pytest.mark.parametrize("name", ["look", "flush", "sync"])
def test_a_blank_call_runs_if_it_reads_or_its_tool_has_no_parameters(name):
    blank, cut = head(name=name), head(START, index=1, id="b")
    assert streamed([blank, STOP]).runs == [(name, {})]
    assert streamed([blank, cut, CHAT.chunk({}, "length")]).runs == [(name, {})]
    assert streamed([blank, head(name=name, id="b"), END]).runs == [(name, {})] * 2


def test_a_blank_read_does_not_run_beside_a_stray_piece():
    assert streamed([head(name="look"), piece(TEXT, index=1), END]).runs == []


def test_whole_calls_in_one_chunk_need_no_labels():
    said = [("flush", ""), ("purge", TEXT), ("purge", json.dumps(LOGS))]
    calls = [{"function": {"name": name, "arguments": text}} for name, text in said]
    reading = streamed([CHAT.chunk({"tool_calls": calls}), END])
    assert reading.runs == [("flush", {}), *ONCE, ("purge", LOGS)]


def test_the_last_chunk_may_state_all_the_calls_again():
    events = [head(TEXT), head(json.dumps(LOGS), index=1, id="b"), CHAT.response(A, B)]
    assert streamed(events).runs == [*ONCE, ("purge", LOGS)]


@pytest.mark.parametrize("key", ["arguments", "input", "args", "parameters"])
def test_arguments_under_another_formats_key_are_not_taken_for_none(key):
    call = {"name": "purge", key: CACHE}
    messages = [
        [{"id": "a", "function": {"arguments": ""} | call}],
        [{"type": "function_call", "call_id": "a"} | call],
        [{"type": "tool_use", "id": "a", "input": {}} | call],
        [{"functionCall": call}],
    ]
    assert [whole(message).runs for message in messages] == [ONCE] * 4


def function_call(arguments, **more):
    return {"type": "function_call", "call_id": "a", "name": "purge", "arguments": arguments} | more


def test_a_responses_call_that_the_server_has_dealt_with_does_not_run():
    output = {"type": "function_call_output", "call_id": "a", "output": "done"}
    reading = whole([function_call(TEXT), output, function_call(TEXT, call_id="b")])
    assert (reading.runs, reading.ids) == (ONCE, ["b"])
    assert whole([function_call(TEXT, status="failed")]).runs == []


@pytest.mark.parametrize(("stated", "runs"), [("", []), (TEXT, ONCE)])
def test_a_stray_responses_delta_stops_a_call_that_states_no_arguments(stated, runs):
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": function_call("")},
        {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": TEXT},
        {"type": "response.completed", "response": {"output": [function_call(stated)]}},
    ]
    assert streamed(events).runs == runs


def test_anthropic_events_need_no_index_while_blocks_come_in_turn():
    opening, a, b, end = ANTHROPIC.events(A, B)
    a[1:], b[1:] = ([each | {"index": None} for each in block[1:]] for block in (a, b))
    assert streamed([*opening, *a, *b, *end]).runs == [*ONCE, ("purge", LOGS)]
    assert streamed([*opening, a[0], b[0], *a[1:], *b[1:], *end]).runs == []


def test_anthropic_blocks_may_alternate():
    opening, a, b, end = ANTHROPIC.events(A, ("b", "purge", {"folder": "other"}))
    mixed = [event for pair in zip(a, b, strict=True) for event in pair]
    assert streamed([*opening, *mixed, *end]).runs == [*ONCE, ("purge", {"folder": "other"})]


def test_an_anthropic_block_that_lost_its_deltas_and_its_stop_does_not_run():
    opening, a, end = ANTHROPIC.events(A)
    assert streamed([*opening, a[0], *end]).runs == []


@pytest.mark.parametrize("provider", EVERY, ids=lambda p: p.name)
def test_a_repeated_call_runs_once_and_each_is_answered(provider):
    one, true = ({"keep": value} for value in (1, True))
    calls = A, ("a", "purge", LOGS), A, ("a", "move", CACHE), ("c", *A[1:])
    calls += ("d", "move", one), ("d", "move", true), ("", "flush", {}), ("", "flush", {})
    for reading in whole(provider.response(*calls)), streamed(provider.stream_of(*calls)):
        assert reading.runs == [call[1:] for call in (*calls[:2], *calls[3:])]
        assert provider.answers(reading.reply.messages) == [(call[0], "done") for call in calls]


def test_a_gemini_call_without_an_id_is_known_by_its_signature():
    part = {"functionCall": {"name": "purge", "args": CACHE}, "thoughtSignature": "c2ln"}
    chunk = {"candidates": [{"content": {"parts": [part]}}]}
    assert streamed([chunk, chunk, GEMINI.response()]).runs == ONCE


def ended_with(provider, reason):
    """Two calls, whole and streamed."""
    message, events = provider.response(A, B), provider.stream_of(A, B)
    if provider is CHAT:
        for each in message, events[-1]:
            each["choices"][0]["finish_reason"] = reason
    elif provider is ANTHROPIC:
        message["stop_reason"] = events[-2]["delta"]["stop_reason"] = reason
    elif provider is GEMINI:
        for each in message, events[-1]:
            each["candidates"][0]["finishReason"] = reason
    elif provider is INTERACTIONS:
        message["status"] = events[-1]["interaction"]["status"] = reason
    elif provider is BEDROCK:
        message["stopReason"] = events[-2]["messageStop"]["stopReason"] = reason
    elif provider is OLLAMA:
        message["done_reason"] = events[-1]["done_reason"] = reason
    else:
        message |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        events[-1] = {"type": "response.incomplete", "response": message}
    return whole(message), streamed(events)


@pytest.mark.parametrize(
    ("provider", "reason", "fault", "runs"),
    [
        (ANTHROPIC, "schema_enforcement_failed", "malformed", 0),
        (ANTHROPIC, "refusal", "refused", 0),
        (ANTHROPIC, "server_timeout", "cut", 1),
        (ANTHROPIC, "max_tokens", "cut", 1),
        (ANTHROPIC, "a_reason_to_come", "malformed", 0),
        (CHAT, "content_filter", "refused", 0),
        (CHAT, "length", "cut", 2),
        (RESPONSES, "content_filter", "refused", 0),
        (RESPONSES, "max_output_tokens", "cut", 2),
        (GEMINI, genai.FinishReason.SAFETY, "refused", 0),
        (GEMINI, "UNEXPECTED_TOOL_CALL", "malformed", 0),
        (GEMINI, "MAX_TOKENS", "cut", 1),
        (INTERACTIONS, "incomplete", "cut", 1),
        (INTERACTIONS, "failed", "cut", 0),
        (BEDROCK, "max_tokens", "cut", 1),
        (BEDROCK, "guardrail_intervened", "refused", 0),
        (BEDROCK, "malformed_tool_use", "malformed", 0),
        (OLLAMA, "length", "cut", 1),
        (OLLAMA, "a_reason_to_come", "malformed", 0),
    ],
)
def test_the_ending_decides_which_calls_run(provider, reason, fault, runs):
    at_once, in_events = ended_with(provider, reason)
    assert at_once.requests == in_events.requests and at_once.reply == in_events.reply
    assert at_once.runs == [A[1:], B[1:]][:runs] and at_once.ids == ["a", "b"]
    assert at_once.reply.fault.startswith(f"{fault}: ") and spelled(reason) in at_once.reply.fault
    assert in_events.standing == set(range(min(runs, len(in_events.early))))


@pytest.mark.parametrize("status", ["failed", "cancelled", "in_progress", "queued"])
def test_a_response_that_has_not_completed_runs_nothing(status):
    reading = whole(RESPONSES.response(A) | {"status": status})
    assert reading.runs == [] and status in reading.reply.fault


def test_a_snapshot_that_has_not_ended_runs_nothing():
    output = RESPONSES.response(A, B)["output"]
    output[1]["status"] = "in_progress"
    chunk = GEMINI.response(A, reason=None) | {"usageMetadata": {}}
    for message in output, chunk, INTERACTIONS.response(A) | {"status": "in_progress"}:
        reading = whole(message)
        assert reading.runs == [] and reading.reply.fault.startswith("cut")


@pytest.mark.parametrize("provider", [ANTHROPIC, BEDROCK, INTERACTIONS], ids=lambda p: p.name)
def test_a_stop_reason_of_null_runs_nothing_whole_or_streamed(provider):
    for reading in ended_with(provider, None):
        assert (reading.runs, reading.ids) == ([], ["a", "b"])
        assert reading.reply.fault == "cut: the message has no stop reason yet"


def test_an_anthropic_stream_that_lost_its_stop_reason_runs_nothing():
    *body, _, stop = ANTHROPIC.stream_of(A, ("b", "purge", ""), cut=True)
    earlier_attempt = ANTHROPIC.stream_of()
    earlier_attempt[0]["message"]["id"] = "another"
    for before in [], earlier_attempt:
        reading = streamed([*before, *body, stop])
        assert (reading.runs, reading.ids) == ([], ["a", "b"])
        assert reading.reply.fault == "cut: the message has no stop reason yet"


def test_a_stream_written_by_hand_needs_no_stop_reason():
    ends = {
        ANTHROPIC: {"type": "message_stop"},
        BEDROCK: {"messageStop": {}},
        INTERACTIONS: {"event_type": "interaction.completed"},
    }
    for provider, end in ends.items():
        assert streamed([*provider.events(A)[1], end]).runs == ONCE


def test_a_message_written_by_hand_needs_no_stop_reason():
    chat = CHAT.response(A)["choices"][0]["message"]
    messages = [
        {"role": "assistant", "content": ANTHROPIC.response(A)["content"]},
        chat,
        {"choices": [{"message": chat}]},
        {"output": RESPONSES.response(A)["output"]},
        GEMINI.response(A, reason=None),
        {"steps": INTERACTIONS.response(A)["steps"]},
        {"output": BEDROCK.response(A)["output"]},
        {"message": OLLAMA.response(A)["message"]},
    ]
    assert [whole(message).runs for message in messages] == [ONCE] * len(messages)


def literals(annotation):
    if isinstance(annotation, str):
        return [annotation]
    return [word for each in typing.get_args(annotation) for word in literals(each)]


@pytest.mark.parametrize(
    "reasons",
    [
        literals(anthropic.types.StopReason),
        literals(anthropic.types.beta.BetaStopReason),
        literals(openai.types.chat.chat_completion.Choice.__annotations__["finish_reason"]),
        literals(openai.types.chat.chat_completion_chunk.Choice.__annotations__["finish_reason"]),
        literals(responses.ResponseStatus),
        literals(responses.response.IncompleteDetails.__annotations__["reason"]),
        list(genai.FinishReason),
        literals(interactions.InteractionStatus),
        bedrock_shape("StopReason").enum,
        ["stop", "length", "load", "unload"],  # Ollama's server sends these; its SDK has no list
    ],
)
def test_every_stop_reason_of_the_sdks_is_classified(reasons):
    assert len(reasons) > 3
    assert {spelled(reason).lower() for reason in reasons} - {"", *KINDS} == set()


def test_calls_before_a_fallback_block_are_withdrawn():
    fallback = {"type": "fallback", "from": {"model": "m"}, "to": {"model": "n"}}
    calls = B, ("-", "-", ""), A
    message, (opening, b, _, a, end) = ANTHROPIC.response(*calls), ANTHROPIC.events(*calls)
    message["content"][1] = fallback
    block = {"type": "content_block_start", "index": 1, "content_block": fallback}
    for reading in whole(message), streamed([*opening, *b, block, *a, *end]):
        assert (reading.runs, reading.ids) == (ONCE, ["b", "a"])
        assert "withdrew" in reading.reply.results[0].output
    assert streamed([*opening, *b[:2], block, *a, *end]).runs == ONCE


def test_a_second_attempt_in_one_stream_withdraws_the_first():
    opening, first, _ = ANTHROPIC.events(("x", *A[1:]))
    again = ANTHROPIC.stream_of(A)
    again[0]["message"]["id"] = "another"
    assert streamed([*opening, *first, *again]).runs == ONCE


def test_a_block_that_anthropic_leaves_out_is_neither_run_nor_answered():
    opening, a, b, end = ANTHROPIC.events(A, B, cut=True)
    b[-1]["incomplete"] = True
    left_out = {"incomplete_content": [{"type": "incomplete_tool_use", "tool_use_id": "b"}]}
    message = ANTHROPIC.response(A, cut=True) | left_out
    for reading in whole(message), streamed([*opening, *a, *b, *end]):
        assert (reading.runs, reading.ids) == (ONCE, ["a"])
        assert reading.reply.fault.startswith("cut")


def test_a_whole_block_inside_message_start_runs_once():
    start = {"type": "message_start", "message": ANTHROPIC.response(A)}
    _, a, end = ANTHROPIC.events(A)
    for rest in end[1:], end, [*a, *end]:
        reading = streamed([start, *rest])
        assert (reading.runs, reading.ids) == (ONCE, ["a"])


def test_a_call_that_is_whole_only_in_the_completed_response_runs_once():
    opening, a, end = RESPONSES.events(A)
    for earlier in [], a[:1], a[:3], a[1:-1], a[:-1], a:
        reading = streamed([*opening, *earlier, *end])
        assert (reading.runs, reading.ids, reading.reply.fault) == (ONCE, ["a"], None)


def test_the_completed_response_makes_up_for_an_item_that_was_done_too_soon():
    opening, a, end = RESPONSES.events(A)
    early = a[-1] | {"item": a[-1]["item"] | {"arguments": START, "status": "in_progress"}}
    assert streamed([*opening, a[0], early, *end]).runs == ONCE


def test_a_completed_response_without_output_leaves_the_streamed_items():
    opening, a, _ = RESPONSES.events(A)
    stated = {"type": "response.function_call_arguments.done", "arguments": TEXT}
    for events, runs in (a, ONCE), ([a[0], a[1] | stated], ONCE), (a[:-1], []):
        assert streamed([*opening, *events, *RESPONSES.events()[-1]]).runs == runs


@pytest.mark.parametrize("stated", [LOGS, {}, ""])
def test_statements_of_a_responses_call_must_agree(stated):
    opening, a, _ = RESPONSES.events(A)
    _, other, end = RESPONSES.events(("a", "purge", stated))
    assert streamed([*opening, *a[:-1], other[-1], *end]).runs == []
    assert streamed([*opening, *a, *end]).runs == ([] if stated != "" else ONCE)


def test_a_read_does_not_stand_behind_a_call_that_turns_up_before_it():
    opening, _, b, end = RESPONSES.events(A, B)
    reading = streamed([*opening, *b, *end])
    assert (len(reading.early), reading.standing, reading.ids) == (1, set(), ["a", "b"])


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(TEXT),
        json.dumps(json.dumps(TEXT)),
        f"```json\n{TEXT}\n```",
        json.dumps(f"```json\n{TEXT}\n```"),
        f"\ufeff{TEXT}",
        f"{{}}{TEXT}",
        f"{TEXT} {TEXT}",
        '{"folder": "cache", "folder": "cache"}',
    ],
)
def test_a_wrapping_with_one_reading_is_taken_off(text):
    for provider in CHAT, RESPONSES, ANTHROPIC:
        call = "a", "purge", text
        assert whole(provider.response(call)).runs == ONCE
        assert streamed(provider.stream_of(call)).runs == ONCE


@pytest.mark.parametrize(
    "text",
    ['{"folder": "cache", "folder": "logs"}', '"cache"', json.dumps(START), f"[{TEXT}]", "{} x"],
)
def test_arguments_with_several_readings_or_none_do_not_run(text):
    assert whole(CHAT.response(("a", "purge", text))).runs == []


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "malformed"),
        (genai.Candidate(finish_reason="MALFORMED_FUNCTION_CALL"), "malformed"),
        ({"promptFeedback": {"blockReason": "SAFETY"}}, "refused"),
        (ANTHROPIC.response() | {"stop_reason": "refusal"}, "refused"),
        (ANTHROPIC.response(text="I will.") | {"stop_reason": "tool_use"}, "malformed"),
        ({"role": "assistant", "refusal": "No."}, "refused"),
        ([{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}], "refused"),
        (CHAT.response(text="Once upon", cut=True), "cut"),
    ],
)
def test_a_turn_without_calls_that_went_wrong_does_not_look_finished(message, fault):
    reply = whole(message).reply
    assert reply.messages == [] and reply.fault.startswith(f"{fault}: ")


def test_a_stream_says_so_too():
    reading = streamed([{"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}])
    assert "MALFORMED_FUNCTION_CALL" in reading.reply.fault
    assert streamed(CHAT.stream_of(A)[:-1]).reply.fault.startswith("cut: the stream broke")


def test_items_that_want_the_hosts_answer_are_handed_back():
    kinds = "shell_call", "local_shell_call", "apply_patch_call", "computer_call", "future_call"
    wanted = [{"type": kind, "call_id": kind, "status": "completed"} for kind in kinds]
    wanted.append({"type": "mcp_approval_request", "id": "m"})
    wanted.append({"type": "tool_search_call", "call_id": "t", "execution": "client"})
    hosted = [
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "tool_search_call", "call_id": "u", "execution": "server"},
        {"type": "shell_call", "call_id": "v", "environment": {"type": "container_reference"}},
        {"type": "shell_call", "call_id": "s"},
        {"type": "shell_call_output", "call_id": "s", "output": []},
    ]
    message = RESPONSES.response(A)
    message["output"] += [*hosted, *wanted]
    done = [
        {"type": "response.output_item.done", "output_index": index, "item": item}
        for index, item in enumerate(message["output"])
    ]
    ends = ({"type": "response.completed", "response": each} for each in (message, {}))
    for reading in whole(message), *(streamed([*done, end]) for end in ends):
        assert (reading.runs, reading.reply.unanswered) == (ONCE, wanted)
    assert [whole(item).reply.unanswered for item in wanted[:4]] == [[each] for each in wanted[:4]]


def around(item):
    """A Responses message with a read, this item and another read: whole, and streamed two ways."""
    calls = ("a", "look", CACHE), ("-", "-", ""), ("b", "look", LOGS)
    message, (opening, a, _, b, end) = RESPONSES.response(*calls), RESPONSES.events(*calls)
    message["output"][1] = end[0]["response"]["output"][1] = item
    added, done = (
        {"type": f"response.output_item.{step}", "output_index": 1, "item": item}
        for step in ("added", "done")
    )
    events = [*opening, *a, added, *b, done]
    return whole(message), streamed([*events, *end]), streamed([*events, *RESPONSES.events()[-1]])


@pytest.mark.parametrize(
    "kind", ["apply_patch_call", "shell_call", "mcp_approval_request", "x_call"]
)
def test_a_call_behind_an_item_that_the_host_has_yet_to_run_is_skipped(kind):
    readings = around({"type": kind, "call_id": "h"})
    for reading in readings:
        ahead, behind = reading.requests
        assert ahead.skip is None and kind in behind.skip
    assert [[each.call.id for each in reading.early] for reading in readings[1:]] == [["a"]] * 2


@pytest.mark.parametrize(
    "item",
    [
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "tool_search_call", "call_id": "t", "execution": "client"},
    ],
)
def test_an_item_that_has_run_or_changes_nothing_holds_no_call_back(item):
    for reading in around(item):
        assert [each.skip for each in reading.requests] == [None, None]


def test_an_early_read_does_not_stand_behind_an_item_that_turns_up_before_it():
    opening, b, end = RESPONSES.events(("b", "look", LOGS))
    end[0]["response"]["output"].insert(0, {"type": "apply_patch_call", "call_id": "p"})
    reading = streamed([*opening, *b, *end])
    assert reading.standing == set() and reading.requests[0].skip


@pytest.mark.parametrize("provider", EVERY, ids=lambda p: p.name)
def test_a_tool_that_a_gateway_lists_after_anthropic_has_run_it_is_left_alone(provider):
    theirs = "srvtoolu_01", "look", LOGS
    for reading in whole(provider.response(theirs, A)), streamed(provider.stream_of(theirs, A)):
        assert (reading.runs, reading.ids, reading.reply.fault) == (ONCE, ["a"], None)
        assert all(each.call.id == "a" for each in reading.early)
    assert whole(provider.response(theirs)).reply.fault is None


def test_a_call_knows_whether_the_providers_code_has_made_it():
    for caller in "direct", "code_execution_20260120", "program":
        chat, responses, anthropic = (each.response(A) for each in (CHAT, RESPONSES, ANTHROPIC))
        lists = (
            chat["choices"][0]["message"]["tool_calls"],
            responses["output"],
            anthropic["content"],
        )
        for calls in lists:
            calls[0]["caller"] = {"type": caller}
            assert whole(calls).requests[0].is_for_code == (caller != "direct")


def test_the_members_of_a_toolset_are_a_sequence():
    calls = ("a", "look", CACHE), ("b", "look", LOGS), ("c", "computer", {}), ("d", "look", {})
    opening, a, b, *rest = ANTHROPIC.events(*calls)
    b[0]["content_block"]["toolset_name"] = "computer"
    reading = streamed([event for stage in (opening, a, b, *rest) for event in stage])
    assert [each.sequence for each in reading.requests] == [None, "computer", "computer", None]


def test_a_legacy_function_call_is_handed_back():
    call = {"name": "purge", "arguments": TEXT}
    events = [CHAT.chunk({"function_call": call}), CHAT.chunk({}, "function_call")]
    for reading in whole({"role": "assistant", "function_call": call}), streamed(events):
        assert (reading.runs, reading.reply.unanswered) == ([], [call])


@pytest.mark.parametrize("toolset", ["admin", "browser"])
def test_a_toolsets_member_is_not_the_plain_tool_and_its_answer_names_the_toolset(toolset):
    message = ANTHROPIC.response(A)
    message["content"][0] |= {"toolset_name": toolset, "caller": {"type": "direct"}}
    reading = whole(message)
    assert reading.runs[0][0] == {"admin": "admin__purge", "browser": "browser.purge"}[toolset]
    assert ANTHROPIC.answers(reading.reply.messages) == [("a", "done")]
    assert reading.reply.messages[0]["content"][0]["toolset_name"] == toolset


@pytest.mark.parametrize(("namespace", "tool"), [("admin", "admin__purge"), ("files", "purge")])
def test_a_namespace_routes_the_call_and_goes_back_with_the_caller(namespace, tool):
    members = {"namespace": namespace, "caller": {"type": "program", "caller_id": "p"}}
    item = responses.ResponseFunctionToolCall(**RESPONSES.response(A)["output"][0], **members)
    reading = whole([item])
    assert reading.runs == [(tool, CACHE)]
    assert RESPONSES.answers(reading.reply.messages) == [("a", "done")]
    assert reading.reply.messages[0].items() >= members.items()

    custom = {"type": "custom_tool_call", "call_id": "a", "name": "purge", "input": "x", **members}
    [answer] = whole([custom]).reply.messages
    conform(responses.ResponseCustomToolCallOutputParam, answer)
    assert answer["caller"] == members["caller"]


def test_a_bare_responses_item_is_no_gemini_step():
    assert whole([{"type": "function_call", "name": "flush"}]).runs == [("flush", {})]


def test_an_interaction_that_is_resumed_may_repeat_its_events():
    events = [each | {"event_id": f"e{n}"} for n, each in enumerate(INTERACTIONS.stream_of(A))]
    assert streamed([*events[:5], *events[3:]]).runs == ONCE


def test_an_interaction_may_be_continued_by_another():
    first, second = INTERACTIONS.stream_of(A, ("c", "flush", {})), INTERACTIONS.stream_of(B)
    first[-1]["interaction"]["status"] = "requires_continuation"
    second[0]["interaction"]["id"] = "another"
    assert streamed(first).runs == []
    assert streamed([*first, *second]).runs == [*ONCE, ("flush", {}), ("purge", LOGS)]


def test_the_steps_in_an_interactions_last_event_must_agree_with_the_stream():
    opening, a, end = INTERACTIONS.events(A)
    for stated, streamed_part, runs in (A, a, ONCE), (A, [], ONCE), (("a", *B[1:]), a, []):
        end[0]["interaction"]["steps"] = INTERACTIONS.response(stated)["steps"]
        assert streamed([*opening, *streamed_part, *end]).runs == runs


def test_text_after_a_bedrock_call_shows_that_the_limit_did_not_cut_it():
    opening, a, end = BEDROCK.events(A, cut=True)
    text = {"contentBlockDelta": {"contentBlockIndex": 1, "delta": {"text": "And"}}}
    assert streamed([*opening, *a, text, *end]).runs == ONCE


def test_a_second_attempt_in_a_bedrock_stream_withdraws_the_first():
    opening, first, _ = BEDROCK.events(("x", *A[1:]))
    assert streamed([*opening, *first, *BEDROCK.stream_of(A)]).runs == ONCE

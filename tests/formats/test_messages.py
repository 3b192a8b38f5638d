"""`respond` and `definitions` with the providers' real SDKs and their types."""

import base64
import subprocess
import sys
import typing

import openai
import pytest
from pydantic import BaseModel

from tests.support.batches import statuses, values
from tests.support.images import PNG
from tests.support.providers import (
    PROVIDERS,
    Anthropic,
    Bedrock,
    Chat,
    Gemini,
    Interactions,
    Ollama,
    Responses,
    StandIn,
    conform,
)
from toolsched import ConfigError, Media, PlanError, Scheduler, Tool, tool
from toolsched.formats import Provider


@tool(read_only=True)
def echo(x=None):
    """Give x back."""
    return x


@tool(read_only=True)
def fail():
    raise ValueError("no")


@tool(read_only=True)
def picture():
    return ["A chart.", Media(data=PNG, mime_type="image/png")]


@tool(stop_after=True)
def finish():
    return "done"


@pytest.fixture(scope="module")
def scheduler():
    scheduler = Scheduler([echo, fail, picture, finish], scope=None)
    with scheduler.open():
        yield scheduler


@pytest.fixture(scope="module")
def server():
    with StandIn() as server:
        yield server


@pytest.fixture(scope="module", params=PROVIDERS)
def provider(request, server):
    return request.param(server.url)


def dumped(form):
    if isinstance(form, list):
        return [dumped(each) for each in form]
    return form.model_dump() if hasattr(form, "model_dump") else form


def test_an_sdk_takes_the_definitions_and_the_answers(scheduler, server, provider):
    calls = ("a", "echo", {"x": "hi"}), ("b", "fail", {})
    server.script += [provider.response(*calls, text="Let me see."), provider.response(text="Ok")]
    definitions = scheduler.definitions(provider.name)
    names = [provider.check(each) for each in definitions]
    assert names == ["echo", "fail", "picture", "finish", "read_spill"]

    reply = scheduler.respond(provider.ask(provider.client, definitions))
    answers = [("a", "hi"), ("b", "Error: ValueError: no")]
    assert provider.answers(reply.messages) == provider.through_sdk(answers)
    provider.ask(provider.client, definitions, reply.messages)
    assert "Give x back." in str(server.requests[-1])
    assert "Error: ValueError: no" in str(server.requests[-1])


def test_a_response_and_its_parts_give_one_reply_as_objects_or_dicts(scheduler, server, provider):
    raw = provider.response(("a", "echo", {"x": 1}), text="Let me see.")
    server.script.append(raw)
    forms = provider.forms(provider.ask(provider.client))
    assert provider.answers(scheduler.respond(raw).messages) == [("a", "1")]
    for form in [*forms, *map(dumped, forms)]:
        answers = provider.answers(scheduler.respond(form).messages)
        assert answers == provider.through_sdk([("a", "1")])


@pytest.mark.parametrize("text", ["Done.", None])
def test_a_message_without_calls_needs_no_answer(scheduler, server, provider, text):
    server.script.append(provider.response(text=text))
    for form in provider.forms(provider.ask(provider.client)):
        for reply in scheduler.respond(form), scheduler.respond(dumped(form)):
            assert (reply.messages, reply.results, reply.stopped) == ([], [], False)


def test_a_stop_answers_the_skipped_calls_too(scheduler, provider):
    reply = scheduler.respond(provider.response(("a", "finish", {}), ("b", "echo", {})))
    assert reply.stopped
    assert provider.answers(reply.messages)[1] == ("b", "Skipped: 'a' (finish) ended the turn.")


def test_failures_are_marked_where_the_provider_has_a_mark(scheduler):
    calls = ("a", "echo", {"x": 1}), ("b", "fail", {})
    [message] = scheduler.respond(Anthropic("").response(*calls)).messages
    assert [block["is_error"] for block in message["content"]] == [False, True]
    [message] = scheduler.respond(Gemini("").response(*calls)).messages
    keys = [list(part["functionResponse"]["response"]) for part in message["parts"]]
    assert keys == [["output"], ["error"]]
    steps = scheduler.respond(Interactions("").response(*calls)).messages
    assert [step["is_error"] for step in steps] == [False, True]
    [message] = scheduler.respond(Bedrock("").response(*calls)).messages
    assert [block["toolResult"].get("status") for block in message["content"]] == [None, "error"]


def test_an_image_goes_to_the_providers_that_take_one(scheduler, server, provider):
    reply = scheduler.respond(provider.response(("a", "picture", {})))
    assert "A chart." in str(provider.answers(reply.messages))
    server.script.append(provider.response(text="Nice."))
    provider.ask(provider.client, history=reply.messages)
    sent = str(server.requests[-1])
    spellings = base64.b64encode(PNG).decode(), base64.urlsafe_b64encode(PNG).decode()
    assert any(each in sent for each in spellings) == (provider.name != "openai-chat")
    assert f"[image/png, {len(PNG)} bytes, stored at " in sent


def test_gemini_gets_images_in_a_turn_of_their_own(scheduler):
    calls = ("a", "picture", {}), ("b", "echo", {})
    responses, images = scheduler.respond(Gemini("").response(*calls)).messages
    keys = [sorted(part["functionResponse"]) for part in responses["parts"]]
    assert keys == [["id", "name", "response"]] * 2
    blob = {"mimeType": "image/png", "data": base64.b64encode(PNG).decode()}
    parts = [{"text": "The images of the picture call a:"}, {"inlineData": blob}]
    assert images == {"role": "user", "parts": parts}


def test_an_interaction_with_gemini_2_gets_them_in_a_step_of_their_own(scheduler, server):
    provider = Interactions(server.url)
    response = provider.response(("a", "picture", {})) | {"model": "gemini-2.5-flash"}
    server.script.append(provider.response(text="Nice."))
    provider.ask(provider.client, history=scheduler.respond(response).messages)
    result, images = server.requests[-1]["input"]
    assert result["result"].startswith("A chart.") and images["type"] == "user_input"
    assert base64.b64decode(images["content"][1]["data"]) == PNG


def test_ollamas_sdk_passes_on_all_that_a_schema_says(server):
    class Point(BaseModel):
        latitude: float

    def go(to: Point, stops: list[Point] | None = None, note: str | None = None): ...

    provider = Ollama(server.url)
    server.script.append(provider.response(text="Ok"))
    provider.ask(provider.client, Scheduler([go]).definitions("ollama"))
    sent = server.requests[-1]["tools"][0]["function"]["parameters"]
    to, stops, note = sent["properties"].values()
    assert [to["type"], note["type"]] == ["object", ["string", "null"]]
    assert "latitude" in to["description"]
    assert "#/$defs/Point" in stops["description"] and "Point" in sent["$defs"]


def test_a_gemini_call_needs_neither_id_nor_arguments(scheduler):
    parts = [{"functionCall": {"name": "finish"}, "thoughtSignature": "c2ln"}]
    for message in {"role": "model", "parts": parts}, parts:
        answer = {"functionResponse": {"name": "finish", "response": {"output": "done"}}}
        assert scheduler.respond(message).messages == [{"role": "user", "parts": [answer]}]


def test_a_custom_tool_call_fills_the_first_parameter(scheduler):
    call = {"id": "a", "type": "custom", "custom": {"name": "echo", "input": "SELECT {"}}
    reply = scheduler.respond({"role": "assistant", "tool_calls": [call]})
    assert Chat("").answers(reply.messages) == [("a", "SELECT {")]

    item = {"type": "custom_tool_call", "call_id": "a", "name": "echo", "input": "SELECT {"}
    [message] = scheduler.respond([item]).messages
    conform(openai.types.responses.ResponseCustomToolCallOutputParam, message)
    assert message["output"] == "SELECT {"


@pytest.mark.parametrize(
    "message",
    [
        [{"type": "server_tool_use", "id": "a", "name": "echo", "input": {}}],
        [{"type": "mcp_tool_use", "id": "a", "name": "echo", "input": {}, "server_name": "s"}],
        [{"type": "thinking", "thinking": "Hm.", "signature": "s"}],
        [{"type": "web_search_call", "id": "a", "status": "completed"}],
        [{"type": "reasoning", "id": "a", "summary": []}],
        [{"toolUse": {"toolUseId": "a", "name": "echo", "input": {}, "type": "server_tool_use"}}],
        [
            {"toolUse": {"toolUseId": "a", "name": "echo", "input": {}}},
            {"toolResult": {"toolUseId": "a", "content": []}},
        ],
        [
            {"type": "function_call", "id": "a", "name": "echo", "arguments": {}},
            {"type": "function_result", "call_id": "a", "result": "done"},
            {"type": "mcp_server_tool_call", "id": "b", "name": "echo", "arguments": {}},
        ],
        {"promptFeedback": {"blockReason": "SAFETY"}},
        {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]},
        {"role": "assistant", "content": None, "refusal": "No.", "tool_calls": None},
    ],
)
def test_what_the_provider_runs_or_refuses_is_left_alone(scheduler, message):
    assert scheduler.respond(message).results == []


def test_only_the_first_choice_runs(scheduler):
    first, second = (Chat("").response((id_, "echo", {})) for id_ in "ab")
    first["choices"].insert(0, second["choices"][0] | {"index": 1})
    assert [result.id for result in scheduler.respond(first).results] == ["a"]


def test_a_call_that_is_still_being_written_does_not_run(scheduler):
    response = Responses("").response(("a", "finish", ""))
    response["output"][0]["status"] = "in_progress"
    assert statuses(scheduler.respond(response).results) == ["error"]


def test_references_are_plain_data_unless_asked_for(scheduler, provider):
    message = provider.response(("a", "echo", {"x": 7}), ("b", "echo", {"x": {"$from": "a"}}))
    assert values(scheduler.respond(message).results) == [7, {"$from": "a"}]
    assert values(scheduler.respond(message, references=True).results) == [7, 7]


@pytest.mark.parametrize("thing", ["hello", None, {"calls": []}, [{"id": "a", "text": "echo"}]])
def test_what_is_no_message_is_refused(scheduler, thing):
    with pytest.raises(PlanError, match=r"is not an assistant message .* Bedrock or Ollama"):
        scheduler.respond(thing)


@pytest.mark.parametrize(
    "members",
    [
        {"tool_calls": [{"id": "a", "name": "echo", "args": {}}]},
        {"tool_calls": [{"tool_call_id": "a", "tool_name": "echo"}]},
    ],
    ids=["LangChain", "Pydantic AI"],
)
def test_calls_in_another_format_are_refused_and_not_passed_over(scheduler, members):
    with pytest.raises(PlanError, match="are not in a format of"):
        scheduler.respond({"role": "assistant", **members})


def test_a_gemini_call_without_a_name_is_answered(scheduler):
    reply = scheduler.respond({"role": "model", "parts": [{"functionCall": {"args": {}}}]})
    assert [result.status for result in reply.results] == ["error"]


def test_an_unknown_provider_is_told_the_known_ones(scheduler):
    known = ", ".join(typing.get_args(Provider))
    assert sorted(each.name for each in PROVIDERS) == known.split(", ")
    with pytest.raises(ConfigError, match=known):
        scheduler.definitions("openai")


def test_a_definition_has_a_whole_schema_of_its_own():
    scheduler = Scheduler([Tool(name="bare", fn=dict, parameters={})])
    scheduler.definitions("anthropic")[0]["input_schema"]["properties"]["x"] = {}
    schema = scheduler.definitions("anthropic")[0]["input_schema"]
    assert schema == {"type": "object", "properties": {}}


def test_definitions_load_no_sdk():
    code = (
        "import sys, toolsched; toolsched.Scheduler([]).definitions('gemini');"
        "sdks = {'openai', 'anthropic', 'google.genai', 'botocore', 'ollama'};"
        "assert not sdks & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

"""What a message asks of the scheduler beside its calls: an order, a halt, or a whole result."""

import base64
import json

import pytest

from tests.support.batches import statuses
from tests.support.images import PNG
from tests.support.providers import Anthropic, Bedrock, Responses
from toolsched import Media, Scheduler, tool

PATCH = {"type": "apply_patch_call", "call_id": "p", "status": "completed"}
ROWS = [{"id": number, "name": "n" * 100} for number in range(1100)]
ran = []


def noting(name, **hints):
    def act(fails: bool = False):
        ran.append(name)
        if fails:
            raise ValueError("missed")

    return tool(act, name=name, **hints)


@tool(read_only=True)
def rows():
    return ROWS


@tool(read_only=True)
def picture():
    return Media(data=PNG, mime_type="image/png")


@pytest.fixture(scope="module")
def run():
    reads = [noting(name, read_only=True) for name in ("look", "computer__screenshot")]
    writes = map(noting, ("run_tests", "computer__left_click", "computer__type", "browser__type"))
    with Scheduler([*reads, *writes, rows, picture], scope=None).open() as run:
        yield run


@pytest.fixture(params=["whole", "streamed"])
def respond(request, run):
    """Answers an Anthropic or a Responses message, as it is or as the shortest stream of it."""
    ran.clear()

    async def respond(message):
        if request.param == "whole":
            return await run.respond(message)
        if "output" in message:
            done = {"type": "response.output_item.done"}
            items = enumerate(message["output"])
            events = [done | {"output_index": at, "item": item} for at, item in items]
            events.append({"type": "response.completed", "response": message})
        else:
            events = [{"type": "message_start", "message": message}, {"type": "message_stop"}]
        return await run.respond_stream(events)

    return respond


async def test_no_call_runs_ahead_of_a_patch_that_the_host_has_yet_to_apply(respond):
    message = Responses("").response(("a", "look", {}), ("b", "look", {}), ("c", "run_tests", {}))
    message["output"].insert(1, PATCH)
    reply = await respond(message)
    assert statuses(reply.results) == ["ok", "skipped", "skipped"] and ran == ["look"]
    assert reply.unanswered == [PATCH] and "apply_patch_call" in reply.messages[2]["output"]


async def test_calls_run_behind_a_patch_that_is_listed_with_its_output(respond):
    message = Responses("").response(("a", "run_tests", {}))
    applied = {"type": "apply_patch_call_output", "call_id": "p", "status": "completed"}
    message["output"] = [PATCH, *message["output"], applied]
    assert (await respond(message)).unanswered == [] and ran == ["run_tests"]


@pytest.mark.parametrize("click", [{"fails": True}, {"fails": "perhaps"}, '{"fa'])
async def test_a_toolsets_actions_end_at_the_first_that_fails(respond, click):
    actions = [
        ("computer", "screenshot", {}),
        ("computer", "left_click", click),
        ("browser", "type", {}),
        ("computer", "type", {}),
        ("computer", "screenshot", {}),
        (None, "look", {}),
    ]
    message = Anthropic("").response(*((f"c{n}", *each[1:]) for n, each in enumerate(actions)))
    for block, (toolset, *_) in zip(message["content"], actions, strict=True):
        block["toolset_name"] = toolset
    reply = await respond(message)
    assert statuses(reply.results) == ["ok", "error", "ok", "skipped", "skipped", "ok"]
    assert "computer__type" not in ran and ran.count("computer__screenshot") == 1


async def test_the_providers_code_gets_a_whole_result_and_the_model_a_preview(respond):
    calls = ("a", "rows", {}), ("b", "rows", {}), ("c", "picture", {})
    for provider, key in (Anthropic(""), "content"), (Responses(""), "output"):
        message = provider.response(*calls)
        for call in message[key][::2]:
            call["caller"] = {"type": "program", "caller_id": "p"}
        reply = await respond(message)
        (_, for_code), (_, for_model), (_, imageless) = provider.answers(reply.messages)
        assert json.loads(for_code) == ROWS
        assert len(for_model) <= 50_000 and isinstance(imageless, str)


async def test_the_log_keeps_only_a_preview_of_what_the_providers_code_gets(home):
    message = Anthropic("").response(("a", "rows", {}))
    message["content"][0]["caller"] = {"type": "code_execution_20260120", "tool_id": "s"}
    async with Scheduler([rows], scope=None).open() as run:
        [result] = (await run.respond(message)).results
    assert (home / "runs" / f"{run.id}.jsonl").stat().st_size < 60_000 < len(result.output)


async def test_a_bedrock_reply_with_an_image_has_a_json_form(run):
    reply = await run.respond(Bedrock("").response(("a", "picture", {})))
    [message] = json.loads(reply.model_dump_json())["messages"]
    _, block = message["content"][0]["toolResult"]["content"]
    assert block["image"]["source"]["bytes"] == base64.b64encode(PNG).decode()

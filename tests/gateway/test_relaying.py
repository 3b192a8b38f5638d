"""What passes between a client and an upstream, of the same era or not."""

import asyncio
import base64
import io
import json
import re
import uuid
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.shared.subscriptions import ResourceUpdated, ToolsListChanged, event_from_wire
from PIL import Image

from tests.support.gateways import (
    MODES,
    answering,
    names,
    on_http,
    on_stdio,
    said,
    text_of,
    upstream,
)
from tests.support.images import picture
from tests.support.mcp_servers import unruly
from tests.support.mcp_upstream import AUDIO, IMAGE, embedded, text
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")
CAP = 5000


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """In front of one server of each era, named for it."""
    servers = {era: upstream(era) for era in ("legacy", "modern")}
    settings = f"""
        spill.max_inline_bytes = {CAP}
        mcp_overrides.legacy.overtime = 0
        mcp_overrides.modern = {{prefer_modern = true, overtime = 0, tools.repeat.spill = false}}
    """
    folder = tmp_path_factory.mktemp("gateway")
    with on_http(folder, servers, "--code-mode", "--scope=none", settings=settings) as process:
        yield process


@pytest.fixture(params=MODES)
def connect(request, gateway):
    return lambda **options: Client(gateway.url, mode=request.param, cache=None, **options)


@pytest.fixture(params=["legacy", "modern"])
def era(request):
    """Of the upstream."""
    return request.param


@asynccontextmanager
async def hearing(connect, uris=()):
    """A client, and a queue of the changes that it is told of."""
    changes = asyncio.Queue()

    async def on_message(message):
        if event := event_from_wire(message.method, message.model_dump()["params"]):
            changes.put_nowait(event)

    async with connect(message_handler=on_message) as client:
        if client.mode == "legacy":
            for uri in uris:
                await client.subscribe_resource(uri)
            yield client, changes
        else:
            async with client.listen(tools_list_changed=True, resource_subscriptions=uris):
                yield client, changes


async def test_tools_keep_their_schemas_and_annotations(connect):
    async with connect() as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert client.instructions == "legacy: Be kind.\n\nmodern: Be kind."
    assert tools["legacy__meet"].annotations.title == "A reader"
    assert tools["legacy__meet"].input_schema == {"type": "object"}
    assert tools["read_spill"].annotations.read_only_hint
    assert "legacy__meet" in tools["run_code"].description
    assert tools["legacy__repeat"].output_schema is None
    assert tools["modern__repeat"].output_schema["required"] == ["text"]  # it never spills


@pytest.mark.parametrize(
    "result",
    [
        {
            "content": [
                IMAGE,
                text("é") | {"annotations": {"priority": 1}},
                AUDIO,
                embedded("a://b"),
            ]
        },
        {"content": [text("{}")], "structuredContent": {"a": None}, "_meta": {"mine": 1}},
        {"content": [text("No."), IMAGE], "isError": True},
        {"content": [text("\n" * (CAP - 1))]},
        {"content": [text("x" * (CAP - 20))], "structuredContent": {"a": "x" * (CAP - 20)}},
        {"content": []},
    ],
)
async def test_a_result_within_the_cap_comes_back_as_it_was(connect, result):
    async with connect() as client:
        got = await client.call_tool("legacy__answer", {"result": result})
    got.meta = {k: v for k, v in (got.meta or {}).items() if k == "mine"} or None
    assert got == types.CallToolResult.model_validate(result)


HUGE, PART = "x" * 2 * CAP, "x" * (CAP // 2)
LINK = {"type": "resource_link", "name": "b", "uri": "a://b"}
BLOB = {"uri": "a://b", "blob": base64.b64encode(HUGE.encode()).decode()}


@pytest.mark.parametrize(
    "given",
    [
        {"result": {"content": [text(HUGE), IMAGE, AUDIO]}},
        {"result": {"content": [text(HUGE)], "isError": True}},
        {"result": {"content": [text("Short.")], "structuredContent": {"all": HUGE}}},
        {"result": {"content": [IMAGE], "structuredContent": {"all": HUGE}}},
        {"result": {"content": [{"type": "resource", "resource": BLOB}]}},
        {"result": {"content": [text(PART)], "structuredContent": dict.fromkeys("abc", PART)}},
        {"result": {"content": [LINK | {"title": HUGE}]}},
        {"error": {"code": types.INVALID_PARAMS, "message": HUGE}},
        {"error": {"code": types.INVALID_PARAMS, "message": "No.", "data": HUGE}},
    ],
)
async def test_no_part_of_a_result_defeats_the_cap(gateway, given):
    async with Client(gateway.url) as client:
        got = await client.call_tool("legacy__answer", given)
    sent = given.get("result", {"content": [], "isError": True})
    assert len(text_of(got).encode()) <= CAP
    assert got.structured_content is None
    assert got.is_error == sent.get("isError", False)
    media = [block.model_dump(by_alias=True, exclude_none=True) for block in got.content[1:]]
    assert media == [block for block in sent["content"] if block in (IMAGE, AUDIO)]


async def test_an_image_past_the_cap_is_fitted_to_what_any_provider_takes(gateway):
    wide = base64.b64encode(picture((4000, 10), "BMP")).decode()
    given = {"content": [{"type": "image", "data": wide, "mimeType": "image/bmp"}]}
    async with Client(gateway.url) as client:
        note, image = (await client.call_tool("legacy__answer", {"result": given})).content
    shown = Image.open(io.BytesIO(base64.b64decode(image.data)))
    assert (image.mime_type, shown.format, shown.size) == ("image/png", "PNG", (2000, 5))
    assert "scaled from 4000x10" in note.text


async def test_a_client_gets_the_errors_that_it_acts_on_and_a_model_the_rest(connect):
    async with connect() as client:
        with pytest.raises(MCPError, match="no such page"):
            error = {"code": types.INVALID_PARAMS, "message": "no such page"}
            await client.call_tool("legacy__answer", {"error": error})
        error = {"code": types.INTERNAL_ERROR, "message": "the disk is full"}
        failed = await client.call_tool("legacy__answer", {"error": error})
        unknown = await client.call_tool("legacy__meat")
    assert failed.is_error and "the disk is full" in text_of(failed)
    assert unknown.is_error and "legacy__meet" in text_of(unknown)


async def test_progress_logs_and_metadata_pass(connect, era):
    progress, logs = {}, []

    async def on_progress(*told):
        progress.setdefault(told[2], told)  # on a busy machine, a heartbeat repeats it

    async def on_log(params):
        logs.append(params.data)

    async with connect(logging_callback=on_log, log_level="error") as client:
        if client.mode == "legacy":
            await client.set_logging_level("error")
        await client.call_tool(f"{era}__chatter")
        await client.call_tool(f"{era}__test_tool_with_progress", progress_callback=on_progress)
        about = await client.call_tool(f"{era}__about", meta={"mine/key": 1})
    assert logs == ["some error"]
    assert list(progress.values())[-2:] == [(50, 100, "at 50"), (100, 100, "at 100")]
    assert json.loads(text_of(about))["meta"]["mine/key"] == 1


async def test_an_upstream_asks_the_client(connect, era):
    async def sample(_, params):
        content = types.TextContent(text=params.messages[0].content.text.upper())
        return types.CreateMessageResult(role="assistant", model="mine", content=content)

    async with connect(elicitation_callback=answering("Ann"), sampling_callback=sample) as client:
        assert "Ann" in await said(client, f"{era}__whoami")
        assert "QUIET" in await said(client, f"{era}__summarise", prompt="quiet")
        assert "Ann" in await said(client, "run_code", code=f"await {era}__whoami()")
        prompt = await client.get_prompt(f"{era}__test_input_required_result_prompt")
        assert "Ann" in prompt.messages[0].content.text


async def test_a_legacy_write_that_asks_runs_once(connect):
    async with connect(elicitation_callback=answering("Ann")) as client:
        first = await said(client, "legacy__counter")
        second = await said(client, "legacy__counter", confirm=True)
    assert int(second.split()[0]) == int(first) + 1


async def test_a_client_that_cannot_be_asked_gets_an_error(connect):
    async with connect() as client:
        result = await client.call_tool("legacy__whoami")
    assert result.is_error and "does not support elicitation" in text_of(result)


async def test_the_state_of_a_parked_call_is_good_once_and_unchanged(gateway):
    async with Client(gateway.url, elicitation_callback=answering("Ann")) as client:

        def call(**more):
            return client.session.call_tool("legacy__whoami", allow_input_required=True, **more)

        asked = await call()
        answers = dict.fromkeys(asked.input_requests, types.ElicitResult(action="decline"))
        state = asked.request_state
        for wrong in (state + "x", "x" + state):
            with pytest.raises(MCPError, match="unknown, used or expired"):
                await call(request_state=wrong, input_responses=answers)
        assert "decline" in text_of(await call(request_state=state, input_responses=answers))
        with pytest.raises(MCPError, match="unknown, used or expired"):
            await call(request_state=state, input_responses=answers)


async def test_two_clients_that_are_asked_at_once_each_see_only_their_own(connect, era):
    meeting = uuid.uuid4().hex

    async def visit(name):
        asked = []
        async with connect(elicitation_callback=answering(name, asked)) as client:
            result = await said(client, f"{era}__whoami", message=f"{name}?", meeting=meeting)
        assert asked == [f"{name}?"]
        assert re.findall("Ann|Bob", result) == [name, name]

    await asyncio.gather(visit("Ann"), visit("Bob"))


async def test_a_client_that_only_reads_is_not_asked_in_the_place_of_another(connect):
    meeting, asked = uuid.uuid4().hex, []
    async with (
        connect(elicitation_callback=answering("Ann")) as ann,
        connect(elicitation_callback=answering("Bob", asked)) as bob,
    ):
        hers, his = await asyncio.gather(
            said(ann, "legacy__whoami", meeting=meeting),
            said(bob, "legacy__meet", meeting=meeting, size=2),
        )
    assert ("Ann" in hers, his, asked) == (True, "met", [])


async def test_prompts_resources_and_completions_reach_their_own_server(connect, era):
    name, uri = f"{era}__test_prompt_with_arguments", f"test://{era}"
    async with connect() as client:
        assert (await client.read_resource(uri)).contents[0].text == uri
        assert uri in [each.uri for each in (await client.list_resources()).resources]
        assert name in [each.name for each in (await client.list_prompts()).prompts]
        prompt = await client.get_prompt(name, {"arg1": "a", "arg2": "b"})
        assert prompt.messages[0].content.text == "arg1='a', arg2='b'"
        found = await client.complete(types.PromptReference(name=name), {"name": "a", "value": ""})
        assert {"test_prompt_with_arguments", uri} < set(found.completion.values)
        with pytest.raises(MCPError, match="Resource not found"):
            await client.read_resource("test://nowhere")
        with pytest.raises(MCPError, match="no prompt named 'other'"):
            await client.get_prompt("other")


async def test_a_client_hears_of_a_resource_that_it_watches(connect, era):
    async with hearing(connect, [uri := f"test://{era}"]) as (client, changes):
        await said(client, f"{era}__touch", uri="test://static-text")
        await said(client, f"{era}__touch", uri=uri)
        assert await changes.get() == ResourceUpdated(uri)


async def test_a_new_tool_is_announced_and_can_be_called_in_the_same_run(connect, era):
    name = f"new_{uuid.uuid4().hex}"
    async with hearing(connect) as (client, changes):
        await said(client, f"{era}__test_trigger_tool_change", name=name)
        assert await changes.get() == ToolsListChanged()
        assert f"{era}__{name}" in await names(client)
        assert await said(client, f"{era}__{name}") == "new"


async def test_a_client_that_cancels_a_write_cancels_it_upstream_and_goes_on(connect, tmp_path):
    path = tmp_path / "held"
    async with connect() as client:
        write = asyncio.create_task(client.call_tool("modern__hold", {"path": str(path)}))
        await asyncio.to_thread(eventually, path.exists)
        write.cancel()
        assert await said(client, "modern__counter")
        await asyncio.to_thread(eventually, path.read_text)


async def test_a_modern_client_that_vanishes_mid_write_cancels_it(gateway, tmp_path):
    path = tmp_path / "held"
    meta = {types.PROTOCOL_VERSION_META_KEY: "2026-07-28", types.CLIENT_CAPABILITIES_META_KEY: {}}
    params = {"name": "legacy__hold", "arguments": {"path": str(path)}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    request["params"] = params | {"_meta": meta | {"progressToken": "mine"}}
    headers = {
        "MCP-Protocol-Version": "2026-07-28",
        "Mcp-Method": "tools/call",
        "Mcp-Name": params["name"],
    }
    async with (
        httpx2.AsyncClient(timeout=None) as http,
        http.stream("POST", gateway.url, json=request, headers=headers) as response,
    ):
        events = (line async for line in response.aiter_lines() if line.startswith("data:"))
        assert '"progressToken":"mine"' in await anext(events)  # though the tool reports none
        await asyncio.to_thread(eventually, path.exists)
    await asyncio.to_thread(eventually, path.read_text)


async def test_an_upstream_that_dies_is_started_again_with_its_watches(gateway):
    def connect(**options):
        return Client(gateway.url, mode="legacy", cache=None, **options)

    async with hearing(connect, ["test://legacy"]) as (client, _):
        died = await client.call_tool("legacy__die")
        assert died.is_error and "may have taken effect" in text_of(died)
        assert await said(client, "modern__test_simple_text")
        assert await said(client, "legacy__counter") == "1"
        assert json.loads(await said(client, "legacy__about"))["watched"] == ["test://legacy"]


async def test_an_error_that_is_not_valid_mcp_is_still_a_result(tmp_path):
    contents = [{}, {"content": "No."}, {"content": [{"type": "hologram"}]}]
    async with on_stdio(tmp_path, {"s": unruly()}) as client:
        for content in contents:
            got = await client.call_tool("s__answer", {"result": content | {"isError": True}})
            assert got.is_error and "not valid MCP" in text_of(got)


async def test_a_client_is_not_told_that_a_tool_only_reads_if_an_override_doubts_it(tmp_path):
    settings = "mcp_overrides = {s.tools.watch.read_only = false, t.trust_hints = false}"
    async with on_stdio(tmp_path, {"s": unruly(), "t": unruly()}, settings=settings) as client:
        tools = (await client.list_tools()).tools
    readers = [tool.name for tool in tools if tool.annotations and tool.annotations.read_only_hint]
    assert readers == ["s__about", "s__answer", "read_spill"]

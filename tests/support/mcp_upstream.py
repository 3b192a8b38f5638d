"""An MCP server that uses all of the protocol, as an upstream for the gateway.

It has what the conformance suite calls for, under the names `test_*`. With the argument `modern`
it asks in the modern way, and with `only` too it refuses the handshake. With a number it serves
HTTP on that port, and otherwise stdio.
"""

import base64
import io
import json
import os
import sys
from itertools import count
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server
from mcp.server.caching import CacheHint
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared import subscriptions as events
from mcp.shared.message import ServerMessageMetadata
from mcp.types.methods import CACHEABLE_METHODS
from PIL import Image
from pydantic import RootModel

IS_MODERN = "modern" in sys.argv
Image.new("RGB", (1, 1)).save(_file := io.BytesIO(), "PNG")
PNG = base64.b64encode(_file.getvalue()).decode()
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
ROOTS = {"method": "roots/list", "params": {}}
TOOLS, PROMPTS = {}, {}
bus, watched, meetings, numbers = InMemorySubscriptionBus(), set(), {}, count(1)


def text(value):
    return {"type": "text", "text": str(value)}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Hi."}}


def form(message, **fields):
    schema = {"type": "object", "properties": fields or {"name": {"type": "string"}}}
    params = {"message": message, "requestedSchema": schema}
    return {"method": "elicitation/create", "params": params}


def sample(prompt):
    params = {"messages": [{"role": "user", "content": text(prompt)}], "maxTokens": 100}
    return {"method": "sampling/createMessage", "params": params}


class InputRequired(Exception):
    pass


async def ask(ctx, state=None, **questions):
    """The client's answers as JSON, by the way of this server's era."""
    if not IS_MODERN:
        related = ServerMessageMetadata(related_request_id=ctx.request_id)
        answers = {}
        for key, question in questions.items():
            request = types.Request[dict, str](**question)
            answer = await ctx.session.send_request(request, RootModel[dict], metadata=related)
            answers[key] = answer.root
        return json.dumps(answers)
    answers = ctx.params.get("inputResponses") or {}
    if not questions.keys() <= answers.keys():
        asked = {"resultType": "input_required", "inputRequests": questions}
        raise InputRequired(asked | ({"requestState": state} if state else {}))
    if ctx.params.get("requestState") != state:
        raise MCPError(types.INVALID_PARAMS, "the state was changed")
    return json.dumps(answers)


async def announce(ctx, event):
    if IS_MODERN:
        await bus.publish(event)
    elif not isinstance(event, events.ResourceUpdated) or event.uri in watched:
        await ctx.session.send_notification(events.event_to_notification(event, {}))


async def log(ctx, level, data):
    params = types.LoggingMessageNotificationParams(level=level, data=data)
    await ctx.session.send_notification(
        types.LoggingMessageNotification(params=params), ctx.request_id
    )


def tool(fn=None, *, name=None, **listed):
    """A tool returns a whole result, a list of blocks, or a value to be told as text."""
    if fn is None:
        return lambda fn: tool(fn, **listed)
    name = name or fn.__name__
    TOOLS[name] = (
        fn,
        {"name": name, "description": name, "inputSchema": {"type": "object"}} | listed,
    )
    return fn


def constant(name, result):
    async def fn(ctx):
        return result

    tool(fn, name=name)


def asking(name, state=None, **questions):
    async def fn(ctx, **_):
        return "state-ok " + await ask(ctx, state, **questions)

    tool(fn, name=name)


reader = tool(annotations={"readOnlyHint": True, "title": "A reader"})


@reader
async def whoami(ctx, message="Who are you?", meeting=None, size=2):
    """Asks, after meeting the other calls that do."""
    if meeting:
        await meet(ctx, meeting, size)
    return f"{message} {await ask(ctx, name=form(message))}"


@reader
async def meet(ctx, meeting, size):
    """Returns only once `size` calls have come."""
    come, full = meetings.setdefault(meeting, ([], anyio.Event()))
    come.append(None)
    if len(come) >= size:
        full.set()
    await full.wait()
    return "met"


@reader
async def summarise(ctx, prompt):
    return await ask(ctx, summary=sample(prompt))


@reader
async def chatter(ctx):
    for level in ("debug", "info", "error"):
        await log(ctx, level, f"some {level}")


@reader
async def answer(ctx, result=None, error=None):
    if error:
        raise MCPError(**error)
    return result


@reader
async def about(ctx):
    return json.dumps({"pid": os.getpid(), "meta": ctx.params.get("_meta"), "watched": [*watched]})


@tool(annotations={"readOnlyHint": True}, outputSchema={"type": "object", "required": ["text"]})
async def repeat(ctx, word, times):
    return {"content": [text(word * times)], "structuredContent": {"text": word * times}}


@tool
async def counter(ctx, confirm=False):
    """Counts before it asks, so that a call that is made twice shows."""
    number = next(numbers)
    return f"{number} {await ask(ctx, name=form('Sure?')) if confirm else ''}".strip()


@tool
async def hold(ctx, path):
    """Makes the file, and writes in it if it is cancelled."""
    Path(path).touch()
    try:
        await anyio.sleep_forever()
    finally:
        Path(path).write_text("cancelled")


@tool
async def die(ctx):
    os._exit(3)


@tool
async def touch(ctx, uri):
    await announce(ctx, events.ResourceUpdated(uri))


@tool
async def test_trigger_tool_change(ctx, name=None):
    constant(name or f"added_{len(TOOLS)}", "new")
    await announce(ctx, events.ToolsListChanged())


@tool
async def test_trigger_prompt_change(ctx):
    await announce(ctx, events.PromptsListChanged())


@tool
async def test_tool_with_logging(ctx):
    for step in ("execution started", "processing data", "execution completed"):
        await log(ctx, "info", f"Tool {step}")


@tool
async def test_tool_with_progress(ctx):
    for done in (0, 50, 100):
        await ctx.session.report_progress(done, 100, f"at {done}")


@tool
async def test_missing_capability(ctx):
    if ctx.session.client_capabilities.sampling is None:
        data = {"requiredCapabilities": {"sampling": {}}}
        raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "it needs sampling", data)


@tool
async def test_input_required_result_capabilities(ctx):
    can_elicit = ctx.session.client_capabilities.elicitation is not None
    return await ask(ctx, question=form("Name?") if can_elicit else sample("Name?"))


@tool
async def test_input_required_result_multi_round(ctx):
    if ctx.params.get("requestState") != "second":
        await ask(ctx, "first", step1=form("Name?"))
    return await ask(ctx, "second", step2=form("Colour?"))


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


tool(test_tool_with_logging, name="test_logging_tool")
constant("test_simple_text", "This is a simple text response for testing.")
constant("test_image_content", [IMAGE])
constant("test_audio_content", [AUDIO])
constant("test_embedded_resource", [embedded("test://embedded-resource")])
constant("test_multiple_content_types", [text("Mixed:"), IMAGE, embedded("test://mixed")])
constant("test_error_handling", {"content": [text("It failed, as it should.")], "isError": True})
asking("test_sampling", answer=sample("Say something."))
asking("test_elicitation", answer=form("Name?"))
asking("test_streaming_elicitation", answer=form("Name?"))
asking(
    "test_elicitation_sep1034_defaults",
    answer=form(
        "Defaults",
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    ),
)
asking(
    "test_elicitation_sep1330_enums",
    answer=form(
        "Enums",
        untitledSingle={"type": "string", "enum": ["option1", "option2"]},
        titledSingle={"type": "string", "oneOf": titled("value1", "value2")},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        untitledMulti={
            "type": "array",
            "items": {"type": "string", "enum": ["option1", "option2"]},
        },
        titledMulti={"type": "array", "items": {"anyOf": titled("value1", "value2")}},
    ),
)
ROUNDS = "test_input_required_result_"
asking(ROUNDS + "elicitation", user_name=form("What is your name?"))
asking(ROUNDS + "sampling", capital_question=sample("What is the capital of France?"))
asking(ROUNDS + "list_roots", client_roots=ROOTS)
asking(ROUNDS + "request_state", "sealed", confirm=form("Sure?", ok={"type": "boolean"}))
asking(ROUNDS + "tampered_state", "sealed", confirm=form("Sure?", ok={"type": "boolean"}))
asking(
    ROUNDS + "multiple_inputs", "all", user_name=form("Name?"), greeting=sample("Hi"), roots=ROOTS
)

PROMPTS = {
    "test_simple_prompt": lambda: text("This is a simple prompt for testing."),
    "test_prompt_with_arguments": lambda arg1, arg2: text(f"arg1='{arg1}', arg2='{arg2}'"),
    "test_prompt_with_embedded_resource": lambda resourceUri: embedded(resourceUri),
    "test_prompt_with_image": lambda: IMAGE,
    ROUNDS + "prompt": None,
}
OWN = "test://modern" if IS_MODERN else "test://legacy"
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Static text."},
    "test://static-binary": {"mimeType": "image/png", "blob": PNG},
    OWN: {"text": OWN},
}


async def call_tool(ctx):
    result = await TOOLS[ctx.params["name"]][0](ctx, **ctx.params.get("arguments", {}))
    if isinstance(result, dict):
        return result
    return {"content": result if isinstance(result, list) else [text(result)]}


async def get_prompt(ctx):
    if make := PROMPTS[ctx.params["name"]]:
        content = make(**ctx.params.get("arguments", {}))
    else:
        content = text(await ask(ctx, user_context=form("Context?", context={"type": "string"})))
    return {"messages": [{"role": "user", "content": content}]}


async def list_prompts(ctx):
    """One on each page. The first cursor is the empty string."""
    page = len(ctx.params["cursor"]) + 1 if "cursor" in (ctx.params or {}) else 0
    more = {"nextCursor": "." * page} if page + 1 < len(PROMPTS) else {}
    return {"prompts": [{"name": [*PROMPTS][page], "description": "A prompt."}]} | more


async def read_resource(ctx):
    uri = ctx.params["uri"]
    found = {"text": uri} if uri.startswith("test://template/") else RESOURCES.get(uri)
    if not found:
        raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": uri})
    return {"contents": [{"uri": uri} | found]}


def plain(fn):
    async def handler(ctx):
        return fn(ctx.params) or {}

    return handler


def with_rounds(handler):
    async def handle(ctx, _):
        try:
            result = await handler(ctx)
        except InputRequired as asked:
            return asked.args[0]
        return {"resultType": "complete"} | result if IS_MODERN else result

    return handle


HANDLERS = {
    "tools/list": plain(lambda _: {"tools": [listed for _, listed in TOOLS.values()]}),
    "tools/call": call_tool,
    "prompts/list": list_prompts,
    "prompts/get": get_prompt,
    "resources/list": plain(
        lambda _: {"resources": [{"uri": u, "name": u, "description": u} for u in RESOURCES]}
    ),
    "resources/templates/list": plain(
        lambda _: {"resourceTemplates": [{"uriTemplate": "test://template/{id}/data", "name": "t"}]}
    ),
    "resources/read": read_resource,
    "resources/subscribe": plain(lambda params: watched.add(params["uri"])),
    "resources/unsubscribe": plain(lambda params: watched.discard(params["uri"])),
    "logging/setLevel": plain(lambda _: None),
    "completion/complete": plain(lambda p: {"completion": {"values": [*p["ref"].values(), OWN]}}),
}


async def refuse_handshake(ctx, call_next):
    if ctx.method == "initialize":
        raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
    return await call_next(ctx)


async def serve_stdio(server):
    options = server.create_initialization_options(NotificationOptions(True, True, True))
    async with stdio_server() as streams:
        await server.run(*streams, options)


def main():
    server = Server(
        "upstream",
        instructions="Be kind.",
        cache_hints=dict.fromkeys(CACHEABLE_METHODS, CacheHint()),
        on_subscriptions_listen=ListenHandler(bus),
    )
    for method, handler in HANDLERS.items():
        server.add_request_handler(method, types.RequestParams, with_rounds(handler))
    server.middleware += [refuse_handshake] if "only" in sys.argv else []
    if sys.argv[-1].isdigit():
        import uvicorn

        app = server.streamable_http_app()
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), access_log=False)
    else:
        anyio.run(serve_stdio, server)


if __name__ == "__main__":
    main()

"""The providers: what each sends, and its real SDK pointed at a stand-in on loopback.

A call is written `(id, name, arguments)`. Arguments that are text go on the wire as they are.
"""

import json
import struct
import threading
import zlib
from collections import deque
from functools import cache, cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiobotocore.session
import anthropic
import boto3
import botocore.session
import ollama
import openai
from botocore.config import Config
from botocore.validate import validate_parameters
from google import genai
from google.genai import interactions
from pydantic import TypeAdapter

HANG_UP = object()
QUESTION = [{"role": "user", "content": "Go."}]


class StandIn(ThreadingHTTPServer):
    """Answers each request with the next of `script`: a dict as JSON, a list as a stream.

    In a stream, a function is called where it stands, and `HANG_UP` drops the connection.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = deque()
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(json.loads(body))
        reply = self.server.script.popleft()
        is_stream = isinstance(reply, list)
        self.send_response(200)
        kind, frame = _FRAMES.get(self.path.rpartition("/")[2], ("text/event-stream", _sse))
        self.send_header("Content-Type", kind if is_stream else "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        for step in reply if is_stream else [reply]:
            if step is HANG_UP:
                return
            if callable(step):
                step()
            else:
                self._send(frame(step) if is_stream else json.dumps(step).encode())
        self._send(b"")

    def _send(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


def _sse(event):
    name = event.get("type") or event.get("event_type")
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(event)}\n\n").encode()


def _json_line(event):
    return json.dumps(event).encode() + b"\n"


def _aws_frame(event):
    """One message of Amazon's binary event stream: lengths, headers, payload and two checksums."""
    [(name, body)] = event.items()
    kind = "exception" if name.endswith("Exception") else "event"
    pairs = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
        for key, value in pairs.items()
    )
    payload = json.dumps(body).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


_FRAMES = {
    "converse-stream": ("application/vnd.amazon.eventstream", _aws_frame),
    "chat": ("application/x-ndjson", _json_line),
}


def _source(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def conform(kind, value):
    """Check a dict against an SDK's TypedDict, which must also know every key in it."""

    def plain(checked):  # pydantic checks an Iterable only as it is read
        if isinstance(checked, dict):
            return {key: plain(each) for key, each in checked.items()}
        is_many = isinstance(checked, list) or hasattr(checked, "__next__")
        return [plain(each) for each in checked] if is_many else checked

    adapter = _adapters.get(kind) or _adapters.setdefault(kind, TypeAdapter(kind))
    assert plain(adapter.validate_python(value)) == value


_adapters = {}


class Provider:
    """`events` gives a stream in stages: its opening, one stage for each call, and its end."""

    has_pieces = True  # whether a stream splits a call's arguments
    keeps_ids = True  # whether the SDK does

    def __init__(self, url):
        self.url = url

    def split(self, text):
        return [text[at : at + 5] for at in range(0, len(text), 5)]

    def stream_of(self, *calls, **how):
        return [event for stage in self.events(*calls, **how) for event in stage]

    def through_sdk(self, answers):
        """The answers that are due to calls which the SDK has read."""
        return [(id_ if self.keeps_ids else "", text) for id_, text in answers]


class _OpenAI(Provider):
    @cached_property
    def client(self):
        return openai.OpenAI(base_url=self.url, api_key="test", max_retries=0)

    def async_client(self):
        return openai.AsyncOpenAI(base_url=self.url, api_key="test", max_retries=0)


class Chat(_OpenAI):
    name = "openai-chat"

    def response(self, *calls, cut=False, text=None):
        message = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = [self._call(*call) for call in calls]
        choice = {"index": 0, "message": message, "finish_reason": self._reason(calls, cut)}
        return self._envelope("chat.completion", choice)

    def events(self, *calls, cut=False):
        stages = [[self.chunk({"role": "assistant"})]]
        for index, (id_, name, arguments) in enumerate(calls):
            rest = [{"function": {"arguments": piece}} for piece in self.split(_source(arguments))]
            deltas = [self._call(id_, name, ""), *rest]
            stages.append([self.chunk({"tool_calls": [{"index": index, **d}]}) for d in deltas])
        return [*stages, [self.chunk({}, self._reason(calls, cut))]]

    def chunk(self, delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return self._envelope("chat.completion.chunk", choice)

    def _call(self, id_, name, arguments):
        function = {"name": name, "arguments": _source(arguments)}
        return {"id": id_, "type": "function", "function": function}

    def _reason(self, calls, cut):
        return "length" if cut else "tool_calls" if calls else "stop"

    def _envelope(self, kind, choice):
        return {"id": "c", "object": kind, "created": 0, "model": "m", "choices": [choice]}

    def ask(self, client, tools=(), history=(), **more):
        messages = [*QUESTION, *history]
        return client.chat.completions.create(model="m", messages=messages, tools=tools, **more)

    def stream(self, client):
        return self.ask(client, stream=True)

    def helper(self, client):
        return client.chat.completions.stream(model="m", messages=QUESTION)

    def forms(self, response):
        choice = response.choices[0]
        return [response, choice, choice.message, choice.message.tool_calls or []]

    def check(self, definition):
        conform(openai.types.chat.ChatCompletionFunctionToolParam, definition)
        return definition["function"]["name"]

    def answers(self, messages):
        for message in messages:
            conform(openai.types.chat.ChatCompletionToolMessageParam, message)
        return [(message["tool_call_id"], message["content"]) for message in messages]


class Responses(_OpenAI):
    name = "openai-responses"

    def response(self, *calls, cut=False, text=None):
        output = [self._call(*call) for call in calls]
        if cut:
            output[-1]["status"] = "incomplete"
        if text:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
            output.insert(0, message | {"content": content})
        return {
            "id": "r",
            "object": "response",
            "created_at": 0,
            "model": "m",
            "status": "incomplete" if cut else "completed",
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def events(self, *calls, cut=False):
        whole = self.response(*calls, cut=cut)
        stages = [[{"type": "response.created", "response": self.response()}]]
        for index, item in enumerate(whole["output"]):
            at, opened = {"output_index": index}, item | {"arguments": "", "status": "in_progress"}
            delta = at | {"type": "response.function_call_arguments.delta", "item_id": "fc"}
            stages.append(
                [
                    at | {"type": "response.output_item.added", "item": opened},
                    *(delta | {"delta": piece} for piece in self.split(item["arguments"])),
                    at | {"type": "response.output_item.done", "item": item},
                ]
            )
        return [*stages, [{"type": f"response.{whole['status']}", "response": whole}]]

    def _call(self, id_, name, arguments):
        call = {"type": "function_call", "id": "fc", "call_id": id_, "status": "completed"}
        return call | {"name": name, "arguments": _source(arguments)}

    def ask(self, client, tools=(), history=(), **more):
        return client.responses.create(model="m", input=[*QUESTION, *history], tools=tools, **more)

    def stream(self, client):
        return self.ask(client, stream=True)

    def helper(self, client):
        return client.responses.stream(model="m", input=QUESTION)

    def forms(self, response):
        return [response, response.output]

    def check(self, definition):
        conform(openai.types.responses.FunctionToolParam, definition)
        return definition["name"]

    def answers(self, messages):
        for message in messages:
            conform(openai.types.responses.response_input_param.FunctionCallOutput, message)
        return [(message["call_id"], message["output"]) for message in messages]


class Anthropic(Provider):
    name = "anthropic"

    @cached_property
    def client(self):
        return anthropic.Anthropic(base_url=self.url, api_key="test", max_retries=0)

    def async_client(self):
        return anthropic.AsyncAnthropic(base_url=self.url, api_key="test", max_retries=0)

    def response(self, *calls, cut=False, text=None):
        blocks = [{"type": "text", "text": text}] if text else []
        return {
            "id": "m",
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": blocks + [self._call(*call) for call in calls],
            "stop_reason": "max_tokens" if cut else "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }

    def events(self, *calls, cut=False):
        stages = [[{"type": "message_start", "message": self.response() | {"stop_reason": None}}]]
        for index, (id_, name, arguments) in enumerate(calls):
            at, block = {"index": index}, self._call(id_, name, {})
            pieces = self.split(_source(arguments))
            deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces)
            stages.append(
                [
                    at | {"type": "content_block_start", "content_block": block},
                    *(at | {"type": "content_block_delta", "delta": delta} for delta in deltas),
                    at | {"type": "content_block_stop"},
                ]
            )
        delta = {"stop_reason": self.response(*calls, cut=cut)["stop_reason"]}
        ending = {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 1}}
        return [*stages, [ending, {"type": "message_stop"}]]

    def _call(self, id_, name, arguments):
        return {"type": "tool_use", "id": id_, "name": name, "input": arguments}

    def ask(self, client, tools=(), history=(), **more):
        messages = [*QUESTION, *history]
        return client.messages.create(
            model="m", max_tokens=99, messages=messages, tools=tools, **more
        )

    def stream(self, client):
        return self.ask(client, stream=True)

    def helper(self, client):
        return client.messages.stream(model="m", max_tokens=99, messages=QUESTION)

    def forms(self, response):
        return [response, {"role": "assistant", "content": response.content}, response.content]

    def check(self, definition):
        conform(anthropic.types.ToolParam, definition)
        return definition["name"]

    def answers(self, messages):
        [message] = messages
        assert message.keys() == {"role", "content"} and message["role"] == "user"
        for block in message["content"]:
            conform(anthropic.types.ToolResultBlockParam, block)
        return [(block["tool_use_id"], block["content"]) for block in message["content"]]


class _Google(Provider):
    @cached_property
    def client(self):
        return genai.Client(api_key="test", vertexai=False, http_options={"base_url": self.url})

    def async_client(self):
        self._kept = Gemini(self.url).client  # it closes its async half when it is collected
        return self._kept.aio


class Gemini(_Google):
    name = "gemini"
    has_pieces = False

    def response(self, *calls, text=None, reason="STOP"):
        parts = [{"text": text}] if text else []
        parts += [{"functionCall": {"id": i, "name": name, "args": a}} for i, name, a in calls]
        candidate = {"content": {"role": "model", "parts": parts}}
        return {"candidates": [candidate | ({"finishReason": reason} if reason else {})]}

    def events(self, *calls):
        stages = [[self.response(call, reason=None)] for call in calls]
        return [[self.response(text="Well.", reason=None)], *stages, [self.response()]]

    def ask(self, client, tools=(), history=()):
        config = {"tools": [{"function_declarations": tools}]} if tools else None
        contents = [{"role": "user", "parts": [{"text": "Go."}]}, *history]
        return client.models.generate_content(model="m", contents=contents, config=config)

    def stream(self, client):
        return client.models.generate_content_stream(model="m", contents="Go.")

    def forms(self, response):
        candidate = response.candidates[0]
        return [response, candidate, candidate.content]

    def check(self, definition):
        return genai.types.FunctionDeclaration.model_validate(definition).name

    def answers(self, messages):
        message, *_ = map(genai.types.Content.model_validate, messages)
        responses = [part.function_response for part in message.parts]
        return [(each.id or "", *each.response.values()) for each in responses]


class Interactions(_Google):
    name = "gemini-interactions"

    def response(self, *calls, cut=False, text=None):
        said = [{"type": "model_output", "content": [{"type": "text", "text": text}]}]
        steps = [{"type": "thought", "signature": "c2ln"}, *(said if text else [])]
        status = "incomplete" if cut else "requires_action" if calls else "completed"
        steps += [self._call(*call) for call in calls]
        return {"id": "i", "object": "interaction", "model": "m", "status": status, "steps": steps}

    def events(self, *calls, cut=False):
        def whole(kind, status):
            return {"event_type": kind, "interaction": {"id": "i", "model": "m", "status": status}}

        update = {"event_type": "interaction.status_update", "interaction_id": "i"}
        stages = [[whole("interaction.created", "in_progress"), update | {"status": "in_progress"}]]
        for index, (id_, name, arguments) in enumerate(calls):
            at, pieces = {"index": index}, self.split(_source(arguments))
            deltas = ({"type": "arguments_delta", "arguments": piece} for piece in pieces)
            stages.append(
                [
                    at | {"event_type": "step.start", "step": self._call(id_, name, {})},
                    *(at | {"event_type": "step.delta", "delta": delta} for delta in deltas),
                    at | {"event_type": "step.stop"},
                ]
            )
        return [*stages, [whole("interaction.completed", self.response(*calls, cut=cut)["status"])]]

    def _call(self, id_, name, arguments):
        return {"type": "function_call", "id": id_, "name": name, "arguments": arguments}

    def ask(self, client, tools=(), history=(), **more):
        steps = list(history) or "Go."
        return client.interactions.create(model="m", input=steps, tools=list(tools), **more)

    def stream(self, client):
        return self.ask(client, stream=True)

    def forms(self, response):
        return [response, response.steps, response.steps[-1]]

    def check(self, definition):
        conform(interactions.FunctionParam, definition)
        return definition["name"]

    def answers(self, messages):
        steps = [interactions.FunctionResultStep.model_validate(each) for each in messages]
        assert [step.model_dump(exclude_unset=True) for step in steps] == messages
        return [(message["call_id"], message["result"]) for message in messages]


class Bedrock(Provider):
    name = "bedrock"

    @cached_property
    def client(self):
        return boto3.client("bedrock-runtime", **self._options())

    def async_client(self):
        return _aws_session().create_client("bedrock-runtime", **self._options())

    def _options(self):
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        return {"endpoint_url": self.url, "region_name": "us-east-1", "config": config, **keys}

    def response(self, *calls, cut=False, text=None):
        uses = [{"toolUse": {"toolUseId": i, "name": name, "input": a}} for i, name, a in calls]
        blocks = [{"text": text}, *uses] if text else uses
        return {
            "output": {"message": {"role": "assistant", "content": blocks}},
            "stopReason": "max_tokens" if cut else "tool_use" if calls else "end_turn",
            "usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2},
            "metrics": {"latencyMs": 1},
        }

    def events(self, *calls, cut=False):
        stages = [[{"messageStart": {"role": "assistant"}}]]
        for index, (id_, name, arguments) in enumerate(calls):
            at, start = {"contentBlockIndex": index}, {"toolUse": {"toolUseId": id_, "name": name}}
            deltas = ({"toolUse": {"input": piece}} for piece in self.split(_source(arguments)))
            stages.append(
                [
                    {"contentBlockStart": at | {"start": start}},
                    *({"contentBlockDelta": at | {"delta": delta}} for delta in deltas),
                    {"contentBlockStop": at},
                ]
            )
        whole = self.response(*calls, cut=cut)
        metadata = {"usage": whole["usage"], "metrics": whole["metrics"]}
        ending = [{"messageStop": {"stopReason": whole["stopReason"]}}, {"metadata": metadata}]
        return [*stages, ending]

    def ask(self, client, tools=(), history=()):
        messages = [{"role": "user", "content": [{"text": "Go."}]}, *history]
        config = {"toolConfig": {"tools": tools}} if tools else {}
        return client.converse(modelId="m", messages=messages, **config)

    def stream(self, client):
        return client.converse_stream(modelId="m")

    def forms(self, response):
        output = response["output"]
        return [response, output["message"], output["message"]["content"]]

    def check(self, definition):
        validate_parameters(definition, bedrock_shape("Tool"))
        return definition["toolSpec"]["name"]

    def answers(self, messages):
        [message] = messages
        blocks = [block["toolResult"] for block in message["content"]]
        return [(block["toolUseId"], block["content"][0]["text"]) for block in blocks]


_aws_session = cache(aiobotocore.session.get_session)


@cache
def bedrock_shape(name):
    """A type of Bedrock's API, as botocore describes it."""
    return botocore.session.get_session().get_service_model("bedrock-runtime").shape_for(name)


class Ollama(Provider):
    name = "ollama"
    has_pieces = keeps_ids = False

    @cached_property
    def client(self):
        return ollama.Client(self.url)

    def async_client(self):
        return ollama.AsyncClient(self.url)

    def response(self, *calls, cut=False, text=None):
        ending = {"done": True, "done_reason": "length" if cut else "stop"}
        return self.chunk(enumerate(calls), text) | ending

    def events(self, *calls, cut=False):
        stages = [[self.chunk([numbered])] for numbered in enumerate(calls)]
        return [[self.chunk([], "Well.")], *stages, [self.response(cut=cut)]]

    def chunk(self, numbered, text=None):
        message = {"role": "assistant", "content": text or ""}
        for index, (id_, name, arguments) in numbered:
            function = {"index": index, "name": name, "arguments": arguments}
            message.setdefault("tool_calls", []).append({"id": id_, "function": function})
        return {"model": "m", "message": message, "done": False}

    def ask(self, client, tools=(), history=(), **more):
        return client.chat("m", [*QUESTION, *history], tools=tools, **more)

    def stream(self, client):
        return self.ask(client, stream=True)

    def forms(self, response):
        return [response, response.message, response.message.tool_calls or []]

    def check(self, definition):
        return ollama.Tool.model_validate(definition).function.name

    def answers(self, messages):
        assert all(each["role"] == "tool" and "tool_name" in each for each in messages)
        return [(each.get("tool_call_id", ""), each["content"]) for each in messages]


PROVIDERS = [Chat, Responses, Anthropic, Gemini, Interactions, Bedrock, Ollama]

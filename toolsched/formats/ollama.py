"""Ollama's own chat API. Its OpenAI-compatible endpoint speaks `openai-chat`."""

from collections.abc import Mapping, Sequence
from typing import Any

from toolsched.core.calls import Request, Result
from toolsched.formats import common, limits, openai_chat
from toolsched.formats.blocks import BlockReader
from toolsched.formats.common import Answers, Json, field, items
from toolsched.formats.drafts import Draft, Transcript
from toolsched.formats.endings import UNFINISHED, ending
from toolsched.tools.schemas import Schema, member, target
from toolsched.values.text import to_json

_KEPT_BY_THE_SDK = ("type", "items", "description", "enum")

LIMITS = limits.OLLAMA


def definition(name: str, description: str, schema: Json) -> Json:
    properties = {key: _spelled_out(each, schema) for key, each in schema["properties"].items()}
    return openai_chat.definition(name, description, schema | {"properties": properties})


def _spelled_out(parameter: Schema, root: Schema) -> Schema:
    """The parameter, with the keywords that Ollama's SDK drops repeated in its description."""
    parameter = _resolved(parameter, root)
    dropped = {k: v for k, v in parameter.items() if k not in (*_KEPT_BY_THE_SDK, "title")}
    if not dropped:
        return parameter
    options = [*member(parameter, "anyOf", list), *member(parameter, "oneOf", list)]
    kinds = [_resolved(each, root).get("type") for each in options]
    if kinds and all(isinstance(kind, str) for kind in kinds):
        parameter = {"type": list(dict.fromkeys(kinds))} | parameter
    described = f"{member(parameter, 'description', str)}\nSchema: {to_json(dropped)}"
    return parameter | {"description": described.strip()}


def _resolved(schema: Schema, root: Schema) -> Schema:
    found = target(schema.get("$ref"), root)
    if not isinstance(found, dict) or found is root:
        return schema
    return found | {key: value for key, value in schema.items() if key != "$ref"}


def _calls(message: Any) -> Sequence[Any]:
    return items(field(message, "message") or message, "tool_calls") or items(message)


def owns(message: Any) -> bool:
    calls = _calls(message)
    return owns_event(message) or (bool(calls) and all(map(_is_own_call, calls)))


def _is_own_call(call: Any) -> bool:
    """Whether it is Ollama's. A call of OpenAI's Chat has a type, an id, and text arguments."""
    function = field(call, "function")
    is_labelled = field(call, "type", "id") is not None and field(function, "index") is None
    return isinstance(field(function, "arguments"), Mapping) and not is_labelled


def transcribe(message: Any) -> Transcript:
    chunks = OllamaReader()
    chunks.feed(message)
    if common.has(message, "done") and not chunks.ended:
        chunks.transcript.end_with(UNFINISHED)
    return chunks.close()


def answer(answers: Answers) -> list[Json]:
    return [_message(*each) for each in answers]


def _message(request: Request, result: Result) -> Json:
    """The SDK drops the ids of calls, so the model knows an answer by its tool and its place."""
    message: Json = {"role": "tool", "tool_name": request.call.name}
    if result.id:
        message["tool_call_id"] = result.id
    if result.images:
        message["images"] = [common.encoded(image) for image in result.images]
    return message | {"content": common.output(result)}


def owns_event(event: Any) -> bool:
    return common.has(event, "done") and common.has(event, "message", "done_reason")


class OllamaReader(BlockReader):
    """Reads chunks, in which every call is whole. A whole response is a stream of one chunk."""

    def feed(self, event: Any) -> list[Draft]:
        if field(field(event, "message"), "content"):
            self.add_whole(None)
        for call in _calls(event):
            function = field(call, "function")
            id_, name = common.text(field(call, "id")), common.text(field(function, "name"))
            self.add_whole(Draft(id_, name, wholes=[common.arguments(function)]))
        self.transcript.end_with(ending(field(event, "done_reason")))
        self.ended |= bool(field(event, "done"))
        return self.transcript.take(lambda _: True)


reader = OllamaReader

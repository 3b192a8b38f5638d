"""Gemini. Reads the REST API's camelCase and the SDK's snake_case; writes camelCase."""

from typing import Any

from toolsched.core.calls import Request, Result
from toolsched.formats import common
from toolsched.formats.common import Answers, Json, field, first, items
from toolsched.tools.tool import AnyTool


def definition(name: str, tool: AnyTool) -> Json:
    schema = common.schema(tool)
    return {"name": name, "description": tool.description, "parametersJsonSchema": schema}


def owns(message: Any) -> bool:
    is_candidate = field(field(message, "content"), "parts") is not None
    members = ("candidates", "parts", "promptFeedback", "prompt_feedback")
    return is_candidate or field(message, *members) is not None


def requests(message: Any) -> list[Request]:
    candidate = first(message, "candidates") or message
    parts = items(field(candidate, "content") or candidate, "parts")
    calls = (field(part, "functionCall", "function_call") for part in parts)
    return [
        common.request(field(call, "id"), field(call, "name"), field(call, "args"))
        for call in calls
        if call is not None
    ]


def answer(answers: Answers) -> list[Json]:
    parts = [{"functionResponse": _response(*each)} for each in answers]
    return [{"role": "user", "parts": parts}]


def _response(request: Request, result: Result) -> Json:
    key = "output" if result.status == "ok" else "error"
    response: Json = {"name": request.call.name, "response": {key: common.output(result)}}
    if result.id:
        response["id"] = result.id
    if result.images:
        response["parts"] = [
            {"inlineData": {"mimeType": image.mime_type, "data": common.encoded(image)}}
            for image in result.images
        ]
    return response


owns_event = owns


class Stream:
    def __init__(self) -> None:
        self.ended = False

    def feed(self, event: Any) -> list[Request]:
        finished = field(first(event, "candidates"), "finishReason", "finish_reason")
        blocked = field(
            field(event, "promptFeedback", "prompt_feedback"), "blockReason", "block_reason"
        )
        self.ended = self.ended or bool(finished or blocked)
        return requests(event)

    def rest(self) -> list[Request]:
        return []

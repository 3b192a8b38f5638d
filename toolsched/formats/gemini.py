"""Gemini's `generateContent`. Reads camelCase and the SDK's snake_case; writes camelCase."""

from typing import Any

from toolsched.core.calls import Request, Result
from toolsched.formats import common, limits
from toolsched.formats.blocks import BlockReader
from toolsched.formats.common import Answers, Json, field, first, items
from toolsched.formats.drafts import Draft, Transcript
from toolsched.formats.endings import EndKind, MessageEnd, ending, spelled
from toolsched.values.text import label

_REASON = ("finishReason", "finish_reason")
_IN_PIECES = "the arguments came in pieces; turn off stream_function_call_arguments"

LIMITS = limits.GEMINI


def definition(name: str, description: str, schema: Json) -> Json:
    return {"name": name, "description": description, "parametersJsonSchema": schema}


def owns(message: Any) -> bool:
    is_candidate = field(field(message, "content"), "parts") is not None
    members = ("candidates", "parts", "promptFeedback", "prompt_feedback", "finishReason")
    is_parts = any(_call(part) is not None for part in items(message))
    return is_candidate or is_parts or field(message, *members, "finish_reason") is not None


def _call(part: Any) -> Any:
    return field(part, "functionCall", "function_call")


def transcribe(message: Any) -> Transcript:
    chunks = GeminiReader()
    chunks.feed(message)
    if not chunks.ended:
        candidate = first(message, "candidates") or message
        is_billed = field(message, "usageMetadata", "usage_metadata") is not None
        chunks.transcript.end_with(
            common.final_ending(candidate, *_REASON, is_from_provider=is_billed)
        )
    return chunks.close()


def answer(answers: Answers) -> list[Json]:
    """A turn of responses, and another for any images.

    Gemini 2.5 refuses one inside a `functionResponse`, and Gemini 3 refuses one beside it.
    """
    responses = [{"functionResponse": _response(*each)} for each in answers]
    images = [part for _, result in answers if result.images for part in _image_parts(result)]
    return [{"role": "user", "parts": parts} for parts in (responses, images) if parts]


def _response(request: Request, result: Result) -> Json:
    key = "output" if result.status == "ok" else "error"
    response: Json = {"name": request.call.name, "response": {key: common.output(result)}}
    if result.id:
        response["id"] = result.id
    return response


def _image_parts(result: Result) -> list[Json]:
    blobs = [{"mimeType": each.mime_type, "data": common.encoded(each)} for each in result.images]
    return [{"text": common.caption(result)}, *({"inlineData": blob} for blob in blobs)]


owns_event = owns


class GeminiReader(BlockReader):
    """Reads chunks, in which every call is whole. A whole response is a stream of one chunk."""

    def feed(self, event: Any) -> list[Draft]:
        transcript, candidate = self.transcript, first(event, "candidates") or event
        for part in items(field(candidate, "content") or candidate, "parts") or items(event):
            if field(_call(part), "name", "args") is not None:
                self.add_whole(_draft(part))
            elif _is_piece(_call(part)) and transcript.drafts:  # it continues the last call
                transcript.drafts[-1].fault = _IN_PIECES
            elif field(part, "text"):
                self.add_whole(None)
        reason = spelled(field(candidate, *_REASON))
        transcript.end_with(ending(reason))
        self.ended |= bool(reason)
        feedback = field(event, "promptFeedback", "prompt_feedback")
        if blocked := spelled(field(feedback, "blockReason", "block_reason")):
            self.ended = True
            transcript.ending = MessageEnd(
                EndKind.REFUSED, f"the prompt was blocked ({label(blocked)})"
            )
        return transcript.take(lambda _: True)


reader = GeminiReader


def _is_piece(call: Any) -> bool:
    signs = "willContinue", "will_continue", "partialArgs", "partial_args"
    return any(field(call, sign) for sign in signs)


def _draft(part: Any) -> Draft:
    call = _call(part)
    return Draft(
        id=common.text(field(call, "id")),
        name=common.text(field(call, "name")),
        signature=common.text(field(part, "thoughtSignature", "thought_signature")),
        wholes=[common.arguments(call)],
        fault=_IN_PIECES if _is_piece(call) else None,
    )

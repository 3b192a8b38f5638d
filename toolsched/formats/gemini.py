"""Gemini. Reads the REST API's camelCase and the SDK's snake_case; writes camelCase."""

from typing import Any

from toolsched.core.calls import Request, Result
from toolsched.formats import common, limits
from toolsched.formats.common import Answers, Json, field, first, items
from toolsched.formats.drafts import CUT_OFF, Draft, Transcript
from toolsched.formats.endings import Ending, Kind, ending, spelled
from toolsched.values.text import label

NO_INTERACTIONS = (
    "this comes from Gemini's Interactions API, whose steps toolsched does not read; "
    "use generate_content, or pass the calls to execute"
)
_STEPS = ("model_output", "thought", "user_input", "function_result")
_IN_PIECES = "the arguments came in pieces; turn off stream_function_call_arguments"

LIMITS = limits.GEMINI


def definition(name: str, description: str, schema: Json) -> Json:
    return {"name": name, "description": description, "parametersJsonSchema": schema}


def owns(message: Any) -> bool:
    is_candidate = field(field(message, "content"), "parts") is not None
    members = ("candidates", "parts", "promptFeedback", "prompt_feedback", "finishReason")
    is_parts = any(_call(part) is not None for part in items(message))
    return is_candidate or is_parts or field(message, *members, "finish_reason") is not None


def is_interaction(message: Any) -> bool:
    """Whether it is an interaction, its steps or one of its events. Steps look like Responses'."""
    is_event = common.text(field(message, "event_type")).startswith(("interaction.", "step."))
    kinds = (field(step, "type") for step in items(message, "steps", "outputs"))
    is_whole = field(message, "object") == "interaction" or any(
        kind in (*_STEPS, "function_call") for kind in kinds
    )
    return is_event or is_whole or any(map(_is_step, items(message) or [message]))


def _is_step(step: Any) -> bool:
    if field(step, "type") == "function_call":
        has_own_id = field(step, "call_id") is None and field(step, "id") is not None
        return has_own_id and not isinstance(field(step, "arguments"), str)
    return field(step, "type") in _STEPS


def _call(part: Any) -> Any:
    return field(part, "functionCall", "function_call")


def transcribe(message: Any) -> Transcript:
    stream = Stream()
    stream.feed(message)
    return stream.close()


def answer(answers: Answers) -> list[Json]:
    parts = [{"functionResponse": _response(*each)} for each in answers]
    return [{"role": "user", "parts": parts}]


def _response(request: Request, result: Result) -> Json:
    key = "output" if result.status == "ok" else "error"
    response: Json = {"name": request.call.name, "response": {key: common.output(result)}}
    if result.id:
        response["id"] = result.id
    if images := result.images:
        response["parts"] = [
            {"inlineData": {"mimeType": image.mime_type, "data": common.encoded(image)}}
            for image in images
        ]
    return response


owns_event = owns


class Stream:
    """A whole response is read as a stream of one chunk."""

    def __init__(self) -> None:
        self.ended = False
        self.transcript = Transcript()
        self._last: Draft | None = None

    def feed(self, event: Any) -> list[Draft]:
        transcript, candidate = self.transcript, first(event, "candidates") or event
        for part in items(field(candidate, "content") or candidate, "parts") or items(event):
            # A part with no name and no arguments only continues an earlier call.
            if field(_call(part), "name", "args") is not None:
                self.ended, self._last = False, _draft(part)
                transcript.drafts.append(self._last)
            elif field(part, "text"):
                self._last = None
        reason = spelled(field(candidate, "finishReason", "finish_reason"))
        transcript.ending = max(transcript.ending, ending(reason))
        self.ended |= bool(reason)
        feedback = field(event, "promptFeedback", "prompt_feedback")
        if blocked := spelled(field(feedback, "blockReason", "block_reason")):
            self.ended = True
            transcript.ending = Ending(Kind.REFUSED, f"the prompt was blocked ({label(blocked)})")
        return transcript.take(lambda _: True)

    def close(self) -> Transcript:
        # The arguments come as an object, which cannot show that it is whole.
        if self._last and self.transcript.ending.kind is Kind.CUT:
            self._last.fault = CUT_OFF
        return self.transcript


def _draft(part: Any) -> Draft:
    call = _call(part)
    is_piece = field(call, "willContinue", "will_continue", "partialArgs", "partial_args")
    return Draft(
        id=common.text(field(call, "id")),
        name=common.text(field(call, "name")),
        signature=common.text(field(part, "thoughtSignature", "thought_signature")),
        wholes=[common.arguments(call)],
        fault=_IN_PIECES if is_piece else None,
    )

"""Gemini's Interactions API. Takes an interaction, its list of steps, or one such step."""

from collections.abc import Sequence
from typing import Any

from toolsched.core.calls import Request, Result
from toolsched.formats import common, limits
from toolsched.formats.blocks import BlockReader
from toolsched.formats.common import Answers, Json, field, items
from toolsched.formats.drafts import MISFIT, Draft, Transcript

_STEPS = ("model_output", "thought", "user_input", "function_result")
_IMAGES_APART = "images_apart"  # in a call's `echo`: its model takes no image inside a result

LIMITS = limits.GEMINI


def definition(name: str, description: str, schema: Json) -> Json:
    return {"type": "function", "name": name, "description": description, "parameters": schema}


def _steps(message: Any) -> Sequence[Any]:
    return items(message, "steps", "outputs") or items(message) or [message]


def owns(message: Any) -> bool:
    is_whole = common.has(message, "steps", "outputs") and common.has(message, "status")
    is_whole |= field(message, "object") == "interaction"
    is_listed = any(field(step, "type") == "function_call" for step in items(message, "steps"))
    return is_whole or is_listed or any(map(_is_step, _steps(message)))


def _is_step(step: Any) -> bool:
    """Whether it is Gemini's. A `function_call` of OpenAI has a `call_id`, and text arguments."""
    if field(step, "type") == "function_call":
        has_own_id = field(step, "call_id") is None and field(step, "id") is not None
        return has_own_id and not isinstance(field(step, "arguments"), str)
    return field(step, "type") in _STEPS


def transcribe(message: Any) -> Transcript:
    steps = InteractionsReader(field(message, "model"))
    for index, step in enumerate(_steps(message)):
        steps.add(index, steps.draft(step))
    return steps.close_whole(common.final_ending(message, "status"))


def answer(answers: Answers) -> list[Json]:
    apart = [
        content
        for request, result in answers
        if result.images and request.echo.get(_IMAGES_APART)
        for content in _content(common.caption(result), result)
    ]
    steps = [_step(*each) for each in answers]
    return [*steps, {"type": "user_input", "content": apart}] if apart else steps


def _step(request: Request, result: Result) -> Json:
    text = common.output(result)
    has_images = result.images and not request.echo.get(_IMAGES_APART)
    return {
        "type": "function_result",
        "call_id": result.id,
        "name": request.call.name,
        "result": _content(text, result) if has_images else text,
        "is_error": result.status != "ok",
    }


def _content(text: str, result: Result) -> list[Json]:
    images = [
        {"type": "image", "mime_type": image.mime_type, "data": common.encoded(image)}
        for image in result.images
    ]
    return [{"type": "text", "text": text}, *images]


def owns_event(event: Any) -> bool:
    return common.text(field(event, "event_type")).startswith(("interaction.", "step."))


class InteractionsReader(BlockReader):
    """Reads an interaction's events, and those of any later ones that continue it."""

    def __init__(self, model: Any = None) -> None:
        super().__init__()
        self._model = common.text(model)
        self._interaction_id: Any = None
        self._first_index = 0  # each interaction may number its steps from 0
        self._by_event_id: dict[str, Any] = {}

    def feed(self, event: Any) -> list[Draft]:
        if self._is_repeated(event):
            return []
        kind, index = field(event, "event_type"), field(event, "index")
        index = index + self._first_index if isinstance(index, int) else index
        if kind == "interaction.created":
            self._begin(field(event, "interaction"))
        elif kind == "step.start":
            self.start(index, self.draft(field(event, "step")))
        elif kind == "step.delta":
            delta = field(event, "delta")
            if field(delta, "type") == "arguments_delta":
                self.extend(index, field(delta, "arguments") or "")
            else:
                self.extend(index, None)
        elif kind == "step.stop":
            self.stop(index)
        elif kind == "interaction.completed":
            self._complete(field(event, "interaction"))
        return self.take()

    def draft(self, step: Any) -> Draft | None:
        """The draft of a step that is a call. One that is a result shows that its call has run."""
        if field(step, "type") == "function_result":
            self.transcript.answered.add(common.text(field(step, "call_id")))
        if field(step, "type") != "function_call":
            return None
        draft = common.block_draft(step, "id")
        if "gemini-2" in self._model:
            draft.echo[_IMAGES_APART] = True
        return draft

    def _is_repeated(self, event: Any) -> bool:
        """Whether this event has come before, as it may in a stream that was resumed."""
        if not (event_id := common.text(field(event, "event_id"))):
            return False
        is_repeated = bool(self._by_event_id.get(event_id) == event)
        self._by_event_id.setdefault(event_id, event)
        return is_repeated

    def _begin(self, interaction: Any) -> None:
        if self._interaction_id not in (None, field(interaction, "id")):
            taken = (index for index in self._by_index if isinstance(index, int))
            self.ended, self._first_index = False, max(taken, default=-1) + 1
        self._interaction_id = field(interaction, "id")
        self._model = common.text(field(interaction, "model"))

    def _complete(self, interaction: Any) -> None:
        """Read the last event. Any steps that it states again must agree with the stream."""
        streamed = {draft.id: draft for draft in self.transcript.drafts}
        for index, step in enumerate(items(interaction, "steps"), self._first_index):
            if not (stated := self.draft(step)):
                continue
            if known := streamed.get(stated.id):
                known.wholes += stated.wholes or [{}]
                known.fault = known.fault or (None if known.name == stated.name else MISFIT)
            else:
                self.add(index, stated)
        if field(interaction, "status") != "requires_continuation":
            self.ended = True
            self.transcript.end_with(common.final_ending(interaction, "status"))


reader = InteractionsReader

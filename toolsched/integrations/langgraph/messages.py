"""Results as LangChain's messages, and back."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import ToolMessage, convert_to_messages
from langgraph.types import Command

from toolsched.core.calls import Result, last_word
from toolsched.core.errors import ToolError
from toolsched.formats.common import encoded, field, items
from toolsched.integrations.agent_tools import AgentToolCall, with_blocks
from toolsched.integrations.langgraph.batches import BatchedCall, latest_answers
from toolsched.integrations.message_batch import final_text
from toolsched.tools.render import Rendered

Answer = ToolMessage | Command[Any]

_INVALID = (
    "Error: the arguments are not a valid JSON object, and may have been cut off. "
    "Send the call again with one complete JSON object."
)


def _message_in(answer: Any, batched: BatchedCall) -> ToolMessage | None:
    """The call's message in what a tool returned: a message, a command, or a list of those.

    One that a command gives as a dict is converted in place, so that its text can be replaced.
    """
    if isinstance(answer, ToolMessage):
        return answer if answer.tool_call_id == batched.id else None
    if isinstance(answer, Command):
        answer = list(answer.update.values()) if isinstance(answer.update, dict) else answer.update
        return _message_in(answer, batched)
    for at, each in enumerate(answer if isinstance(answer, list) else ()):
        is_message = isinstance(each, dict) and field(each, "role", "type") == "tool"
        if is_message and each.get("tool_call_id") == batched.id:
            answer[at] = convert_to_messages([each])[0]
    return next(filter(None, (_message_in(each, batched) for each in items(answer))), None)


def rendered(answer: Answer, batched: BatchedCall) -> Rendered:
    """An own tool's answer with its text, for the scheduler. An error message is raised."""
    if isinstance(answer, ToolMessage) and answer.status == "error":
        raise ToolError(answer.text.removeprefix("Error: "))
    message = _message_in(answer, batched)
    return Rendered(answer, str(message.text) if message else "")


def own_tool_answer(batched: BatchedCall, own: AgentToolCall, result: Result) -> Answer:
    """What the agent's own tool returned, with the preview in place of a text that spilled."""
    if result.status != "ok":
        if own.signal:
            raise own.signal
        return tool_message(batched, result.name, result)
    answer: Answer = result.value
    if message := _message_in(answer, batched):
        message.response_metadata |= _metadata(result)
        if result.spill:
            blocks = [each for each in items(message.content) if field(each, "type")]
            message.content = with_blocks(result, [b for b in blocks if b["type"] != "text"])
    return answer


def tool_message(batched: BatchedCall, name: str, result: Result) -> ToolMessage:
    shown = batched.batch.album.fit(result)
    images = [
        {"type": "image", "base64": encoded(image), "mime_type": image.mime_type}
        for image in shown.images
    ]
    return ToolMessage(
        with_blocks(shown, images),
        tool_call_id=batched.id,
        name=name,
        status="success" if result.status == "ok" else "error",
        response_metadata=_metadata(result),
    )


def _metadata(result: Result) -> dict[str, Any]:
    spill = result.spill and result.spill.model_dump()
    stopped = last_word(result) is not None
    note = {"status": result.status, "spill": spill, "stopped": stopped}
    return {"toolsched": note | ({"last_word": final_text(result)} if stopped else {})}


def refusals_for(messages: Sequence[Any]) -> list[ToolMessage]:
    """An error for each unanswered call of the message that LangChain could not read."""
    answers = list(latest_answers(messages))
    answered = {None, *(each.tool_call_id for each in answers)}
    message = messages[-len(answers) - 1] if len(messages) > len(answers) else None
    metadata = {"toolsched": {"status": "error", "spill": None, "stopped": False}}
    return [
        ToolMessage(
            _INVALID,
            tool_call_id=call["id"],
            name=call["name"],
            status="error",
            response_metadata=metadata,
        )
        for call in items(message, "invalid_tool_calls")
        if call["id"] not in answered
    ]


def has_stopped(messages: Sequence[Any]) -> bool:
    notes = (each.response_metadata.get("toolsched") for each in latest_answers(messages))
    return any(field(note, "stopped") for note in notes)

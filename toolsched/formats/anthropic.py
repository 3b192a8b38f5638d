"""Anthropic Messages. Only `tool_use` blocks are ours: the API runs its server's and MCP tools."""

from typing import Any

from toolsched.core.calls import Result
from toolsched.formats import common, limits
from toolsched.formats.blocks import BlockReader
from toolsched.formats.common import Answers, Json, field, items
from toolsched.formats.drafts import Draft, Transcript, qualified
from toolsched.formats.endings import MessageEnd, ending, spelled

LIMITS = limits.ANTHROPIC


def definition(name: str, description: str, schema: Json) -> Json:
    return {"name": name, "description": description, "input_schema": schema}


def _blocks(message: Any) -> Any:
    return items(message, "content") or items(message)


def owns(message: Any) -> bool:
    kinds = (common.text(field(block, "type")) for block in _blocks(message))
    is_content = any(kind.endswith(("tool_use", "thinking")) or kind == "text" for kind in kinds)
    return is_content or common.has(message, "stop_reason")


def transcribe(message: Any) -> Transcript:
    blocks = AnthropicReader()
    blocks.add_message(message)
    return blocks.close_whole(_final_ending(message))


def _final_ending(message: Any) -> MessageEnd:
    is_billed = field(message, "usage") is not None
    return common.final_ending(message, "stop_reason", is_from_provider=is_billed)


def answer(answers: Answers) -> list[Json]:
    return [{"role": "user", "content": [_block(result) | each.echo for each, result in answers]}]


def _block(result: Result) -> Json:
    text = common.output(result)
    sources = [
        {"type": "base64", "media_type": image.mime_type, "data": common.encoded(image)}
        for image in result.images
    ]
    images = [{"type": "image", "source": source} for source in sources]
    return {
        "type": "tool_result",
        "tool_use_id": result.id,
        "content": [{"type": "text", "text": text}, *images] if images else text,
        "is_error": result.status != "ok",
    }


def owns_event(event: Any) -> bool:
    return common.text(field(event, "type")).startswith(("message_", "content_block_"))


class AnthropicReader(BlockReader):
    """Reads a message's events, of which `message_start` may already hold whole blocks."""

    def __init__(self) -> None:
        super().__init__()
        self._message_id: Any = None
        self._ending_at_stop = MessageEnd()  # unfinished while a stop reason is still due

    def feed(self, event: Any) -> list[Draft]:
        kind, index, delta = field(event, "type"), field(event, "index"), field(event, "delta")
        if kind == "message_start":
            self.add_message(field(event, "message"))
            self._ending_at_stop = _final_ending(field(event, "message"))
        elif kind == "content_block_start":
            self.start(index, self._draft(field(event, "content_block")))
        elif kind == "content_block_delta":
            self.extend(index, field(delta, "partial_json"))
        elif kind == "content_block_stop":
            self.stop(index, is_left_out=bool(field(event, "incomplete")))
        elif kind == "message_delta" and (reason := spelled(field(delta, "stop_reason"))):
            self._ending_at_stop = ending(reason)
            self.transcript.end_with(self._ending_at_stop)
        elif kind == "message_stop":
            self.ended = True
            self.transcript.end_with(self._ending_at_stop)
        return self.take()

    def add_message(self, message: Any) -> None:
        if self._message_id not in (None, field(message, "id")):  # a proxy has tried again
            self.withdraw()
        self._message_id = field(message, "id")
        for index, block in enumerate(_blocks(message)):
            self.add(index, self._draft(block))
        if items(message, "incomplete_content"):
            self._last = None
        self.transcript.end_with(ending(field(message, "stop_reason")))

    def close(self) -> Transcript:
        toolsets = {draft.sequence for draft in self.transcript.drafts}
        for draft in self.transcript.drafts:
            if draft.name in toolsets:  # an action that names its toolset in place of a member
                draft.sequence = draft.sequence or draft.name
        return super().close()

    def _draft(self, block: Any) -> Draft | None:
        kind = common.text(field(block, "type"))
        if kind == "fallback":  # the model that wrote the blocks so far has declined
            self.withdraw()
        if not kind.endswith("tool_use"):
            return None
        draft = common.block_draft(block, "id")
        draft.is_hosted = kind != "tool_use"
        if toolset := common.text(field(block, "toolset_name")):
            # A member is not the plain tool of its name, and the model plans them as a sequence.
            draft.routes, draft.sequence = qualified(toolset, draft.name), toolset
            draft.echo = {"toolset_name": toolset}
        return draft


reader = AnthropicReader

"""Amazon Bedrock's Converse API, in the dicts that boto3 gives and takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from toolsched.core.calls import Result
from toolsched.formats import common, limits
from toolsched.formats.blocks import BlockReader
from toolsched.formats.common import Answers, Json, field, items
from toolsched.formats.drafts import Draft, Transcript

_EVENTS = (
    "messageStart",
    "contentBlockStart",
    "contentBlockDelta",
    "contentBlockStop",
    "messageStop",
)

LIMITS = limits.BEDROCK


def definition(name: str, description: str, schema: Json) -> Json:
    described = {"description": description} if description else {}  # an empty one is refused
    return {"toolSpec": {"name": name, **described, "inputSchema": {"json": schema}}}


def _blocks(message: Any) -> Sequence[Any]:
    output = field(message, "output") or message
    return items(field(output, "message") or output, "content") or items(message)


def owns(message: Any) -> bool:
    return any(map(_is_block, _blocks(message))) or common.has(message, "stopReason")


def _is_block(block: Any) -> bool:
    is_words = isinstance(block, Mapping) and list(block) in (["text"], ["reasoningContent"])
    return is_words or field(block, "toolUse") is not None


def transcribe(message: Any) -> Transcript:
    blocks = BedrockReader()
    for index, block in enumerate(_blocks(message)):
        blocks.add(index, blocks.draft(block))
    return blocks.close_whole(common.final_ending(message, "stopReason"))


def answer(answers: Answers) -> list[Json]:
    return [{"role": "user", "content": [{"toolResult": _block(result)} for _, result in answers]}]


def _block(result: Result) -> Json:
    images = [
        {"image": {"format": each.mime_type.removeprefix("image/"), "source": {"bytes": each.data}}}
        for each in result.images
    ]
    status = {} if result.status == "ok" else {"status": "error"}  # not every model takes a status
    return {"toolUseId": result.id, "content": [{"text": common.output(result)}, *images], **status}


def owns_event(event: Any) -> bool:
    return field(event, *_EVENTS) is not None


class BedrockReader(BlockReader):
    """Reads the events of `converse_stream`. Each is a dict whose one key names its kind."""

    def feed(self, event: Any) -> list[Draft]:
        kind = next((each for each in _EVENTS if field(event, each) is not None), "")
        body = field(event, kind)
        index = field(body, "contentBlockIndex")
        if kind == "messageStart":  # a second one is a proxy's second attempt
            self.withdraw()
        elif kind == "contentBlockStart":
            self.start(index, self.draft(field(body, "start")))
        elif kind == "contentBlockDelta":
            use = field(field(body, "delta"), "toolUse")
            if use is None and index not in self._by_index:  # text has no start of its own
                self.add(index, None)
            self.extend(index, None if use is None else field(use, "input") or "")
        elif kind == "contentBlockStop":
            self.stop(index)
        elif kind == "messageStop":
            self.ended = True
            self.transcript.end_with(common.final_ending(body, "stopReason"))
        return self.take()

    def draft(self, block: Any) -> Draft | None:
        """The draft of a block that is a call. One that is a result shows that its call has run."""
        self.transcript.answered.add(common.text(field(field(block, "toolResult"), "toolUseId")))
        if (use := field(block, "toolUse")) is None:
            return None
        draft = common.block_draft(use, "toolUseId")
        draft.is_hosted = field(use, "type") == "server_tool_use"
        return draft


reader = BedrockReader

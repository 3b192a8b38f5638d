"""Renders every kind of MCP content for the model, and picks the value for programs."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mcp import types

from toolsched.core.calls import Media
from toolsched.core.errors import ToolError
from toolsched.tools.render import Rendered
from toolsched.tools.schemas import Schema
from toolsched.values.text import to_json


def render(result: types.CallToolResult) -> Rendered:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    media = tuple(part for part in parts if isinstance(part, Media))
    text, structured = "\n".join(texts), result.structured_content

    shown = "\n".join([*texts, *_untold(result, texts, media)])
    if result.is_error:
        raise ToolError(shown or "the server reported an error, and gave no text")
    if structured is None:
        return Rendered(parts if media else text, shown, media)
    # Structured content must be an object, so servers put plain text in one with a single key.
    is_wrapped = isinstance(structured, dict) and list(structured.values()) == [text]
    return Rendered(text if is_wrapped else structured, shown, media)


def value_schema(output_schema: Schema | None) -> Schema:
    """The JSON Schema of the value that `render` gives for a tool with this output schema."""
    match list((output_schema or {}).get("properties", {}).items()):
        case [("result" | "content", {"type": "string"})]:
            return {"type": "string"}
    return output_schema or {}


def _part(block: types.ContentBlock) -> str | Media:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return _media(block.data, block.mime_type)
    if isinstance(block, types.ResourceLink):
        about = f": {block.description}" if block.description else ""
        return f"[resource {block.name} at {block.uri}{about}]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    return _media(resource.blob, resource.mime_type or "application/octet-stream")


def _media(encoded: str, mime_type: str) -> str | Media:
    """Servers also send data URLs, leave out the padding, or use the alphabet for URLs."""
    bare = re.sub(r"^data:[^,]*,|\s", "", encoded)
    try:
        data = base64.b64decode(bare + "=" * (-len(bare) % 4), "-_", validate=True)
        return Media(data=data, mime_type=mime_type)
    except ValueError:
        return f"[{mime_type}, which the server did not encode in base64]"


def _untold(result: types.CallToolResult, texts: list[str], media: Sequence[Media]) -> list[str]:
    """A line with what the structured content adds to the blocks, if it adds anything."""
    if (rest := result.structured_content) is None:
        return []
    decoded = [_decoded(text) for text in texts]
    blocks = [each.model_dump(by_alias=True, exclude_none=True) for each in result.content]
    told = [*texts, *decoded, texts, decoded, "\n".join(texts)] if texts else []
    told += [blocks] if blocks else []
    if isinstance(rest, dict) and rest not in told:
        rest = {key: value for key, value in rest.items() if not _is_among(value, told)}
    if rest == {} or _is_among(rest, told):
        return []
    line = to_json(rest)
    for number, each in enumerate(media, 1):
        if each.data:
            line = line.replace(base64.b64encode(each.data).decode(), f"[attachment {number}]")
    return [line]


def _is_among(value: Any, told: list[Any]) -> bool:
    """As `in`, except that the text "1" does not tell a member that is true."""
    return any(value is each for each in told) if isinstance(value, bool) else value in told


def _decoded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text

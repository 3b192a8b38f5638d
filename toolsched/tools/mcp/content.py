"""Renders every kind of MCP content for the model, and picks the value for programs."""

import base64
import json
from contextlib import suppress
from typing import Any

from mcp import types

from toolsched.core.calls import Media
from toolsched.core.errors import ToolError
from toolsched.core.text import to_json
from toolsched.tools.render import Rendered


def render(result: types.CallToolResult) -> Rendered:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    media = tuple(part for part in parts if isinstance(part, Media))
    text = "\n".join(texts)
    if result.is_error:
        raise ToolError(text or "the server reported an error, and gave no text")

    structured = result.structured_content
    if structured is None:
        return Rendered(parts if media else text, text, media)
    if _wraps(structured, text):
        return Rendered(text, text, media)
    if not media and not _repeats(structured, texts):
        text = "\n".join([*texts, to_json(structured)])
    return Rendered(structured, text, media)


def _part(block: types.ContentBlock) -> str | Media:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return Media(data=base64.b64decode(block.data), mime_type=block.mime_type)
    if isinstance(block, types.ResourceLink):
        about = f": {block.description}" if block.description else ""
        return f"[resource {block.name} at {block.uri}{about}]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    mime_type = resource.mime_type or "application/octet-stream"
    return Media(data=base64.b64decode(resource.blob), mime_type=mime_type)


def _wraps(structured: Any, text: str) -> bool:
    """Structured content must be an object, so servers put plain text in one with a single key."""
    return isinstance(structured, dict) and list(structured.values()) == [text]


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Whether the text blocks already spell out the structured content, as the protocol advises."""
    spelled = [_decoded(text) for text in texts]
    forms = [structured, *structured.values()] if isinstance(structured, dict) else [structured]
    return any(form in (spelled, texts) or form in spelled or form in texts for form in forms)


def _decoded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text

"""Turns what a tool returned or raised into an `Outcome`."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import IOBase
from pathlib import PurePath
from typing import Any

from toolsched.core.calls import Media, Outcome
from toolsched.core.errors import ToolError, ToolInterrupted
from toolsched.core.text import describe, to_json

_IMAGE_SIGNATURES = {
    "image/png": (0, b"\x89PNG\r\n\x1a\n"),
    "image/jpeg": (0, b"\xff\xd8\xff"),
    "image/gif": (0, b"GIF8"),
    "image/webp": (8, b"WEBP"),
}
IMAGE_TYPES = frozenset(_IMAGE_SIGNATURES)


@dataclass(frozen=True)
class Rendered:
    """Returned by a built-in tool whose text for the model is not simply its value."""

    value: Any
    text: str
    media: tuple[Media, ...] = ()


def returned(value: Any) -> Outcome:
    """Render a value now, before a later call can change it."""
    if isinstance(value, Rendered):
        return Outcome("ok", value.text, value.value, value.media)
    if isinstance(value, IOBase):  # an iterator too, but one that the caller will want unread
        return Outcome("ok", repr(value), value)
    if isinstance(value, Iterator):
        value = list(value)  # its work must happen within its call, and it can be read only once
    parts = value if isinstance(value, list | tuple) else [value]
    media = tuple(_media(part) for part in parts if _is_binary(part))
    if not media:
        return Outcome("ok", _text(value), value)
    return Outcome("ok", "\n".join(_text(p) for p in parts if not _is_binary(p)), value, media)


def raised(error: BaseException) -> Outcome:
    kind, text = type(error).__name__, describe(error)
    if isinstance(error, ToolError):
        text = text.removeprefix(f"{kind}: ")
    if isinstance(error, ToolInterrupted):
        return Outcome.interrupted(text)
    return Outcome.error(text, kind)


def _text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    try:
        return to_json(value)
    except Exception:  # a cycle, or a broken `__repr__`: the call has still succeeded
        return reprlib.repr(value)


def _is_binary(part: Any) -> bool:
    return isinstance(part, Media | bytes | bytearray)


def _media(part: Media | bytes | bytearray) -> Media:
    if isinstance(part, Media):
        return part
    for mime_type, (offset, signature) in _IMAGE_SIGNATURES.items():
        if part.startswith(signature, offset):
            return Media(data=bytes(part), mime_type=mime_type)
    return Media(data=bytes(part))

"""Finds the binary data in a tool's value: bytes, and the image objects of other libraries."""

from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any

from toolsched.core.calls import Media
from toolsched.values.foreign import lineage

Attachment = Media | Callable[[], bytes]
"""Media, or the slow work of drawing a picture."""

_SIGNATURES = {
    "image/png": (0, b"\x89PNG\r\n\x1a\n"),
    "image/jpeg": (0, b"\xff\xd8\xff"),
    "image/gif": (0, b"GIF8"),
    "image/webp": (8, b"WEBP"),
    "image/tiff": (0, b"II*\0"),
}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def attachment(value: Any) -> Attachment | None:
    kind = type(value)
    if kind.__module__ == "builtins" and kind not in (bytes, bytearray):
        return None
    if isinstance(value, Media):
        return value
    if isinstance(value, bytes | bytearray):
        return media(value)
    names = lineage(kind)
    if "PIL.Image" in names:
        return partial(_saved, value)
    if "matplotlib.Axes" in names:
        return partial(_plotted, value.figure)
    if hasattr(kind, "savefig"):
        return partial(_plotted, value)
    return partial(_displayed, value) if hasattr(kind, "_repr_png_") else None


def is_image(found: Attachment) -> bool:
    return not isinstance(found, Media) or found.mime_type.startswith("image/")


def media(data: bytes | bytearray) -> Media:
    for mime_type, (offset, signature) in _SIGNATURES.items():
        if data.startswith(signature, offset):
            return Media(data=bytes(data), mime_type=mime_type)
    return Media(data=bytes(data))


def _saved(image: Any) -> bytes:
    image.save(file := BytesIO(), "PNG" if image.mode in _PNG_MODES else "TIFF")
    return file.getvalue()


def _plotted(figure: Any) -> bytes:
    figure.savefig(file := BytesIO(), format="png")
    return file.getvalue()


def _displayed(value: Any) -> bytes:
    """As a notebook would. The data may come with metadata, and may be missing."""
    for method in ("_repr_png_", "_repr_jpeg_"):
        match getattr(value, method, lambda: None)():
            case bytes(data) | (bytes(data), _):
                return data
    raise ValueError(f"this {type(value).__name__} gives no image bytes")

"""Links that open a spill in a browser."""

import hmac
import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from toolsched.spill.store import Store

_LONGEST_SIGNATURE = timedelta(days=7)
# Only formats that can hold no script, so never SVG.
_IMAGES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/avif": rb"....ftypavi[fs]",
    "image/bmp": rb"BM....\0\0\0\0",
}
HEAD_BYTES = 12


class Link(NamedTuple):
    url: str
    expires: datetime | None = None


def content_type(name: str, head: bytes = b"") -> str:
    """How a browser is to take a spill. Its first bytes decide, whatever type a tool gave it."""
    if name.endswith(".txt"):
        return "text/plain; charset=utf-8"
    images = (kind for kind, start in _IMAGES.items() if re.match(start, head, re.DOTALL))
    return next(images, "application/octet-stream")


def key_for(token: str, name: str) -> str:
    """A key that opens one name on the server whose token this is, and does not reveal it."""
    return hmac.digest(token.encode(), name.encode(errors="replace"), "sha256")[:16].hex()


def link(store: Store, name: str, viewer_url: str | None) -> Link | None:
    if viewer_url:
        return Link(f"{viewer_url.rstrip('/')}/{name}")
    if store.is_s3:
        url = store.sign(name, int(_LONGEST_SIGNATURE.total_seconds()), content_type(name))
        return Link(url, datetime.now(UTC) + _LONGEST_SIGNATURE)
    return None

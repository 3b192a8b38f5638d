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


class Viewer(NamedTuple):
    """The address of a viewer, and its token if it is the local server's."""

    url: str
    token: str | None


class Link(NamedTuple):
    """`url` is what the Prefect UI is given. The local server also needs a sign-in, or `key`."""

    url: str
    expires: datetime | None = None
    key: str | None = None

    @property
    def url_with_key(self) -> str:
        return f"{self.url}?key={self.key}" if self.key else self.url


def content_type(name: str, head: bytes) -> str:
    """How a browser is to take a spill. Its first bytes decide, whatever type a tool gave it."""
    if name.endswith(".txt"):
        return "text/plain; charset=utf-8"
    images = (kind for kind, start in _IMAGES.items() if re.match(start, head, re.DOTALL))
    return next(images, "application/octet-stream")


def key_for(token: str, name: str) -> str:
    """A key that opens one name on the server whose token this is, and does not reveal it."""
    return hmac.digest(token.encode(), name.encode(errors="replace"), "sha256")[:16].hex()


def link(store: Store, name: str, head: bytes, viewer: Viewer | None) -> Link | None:
    """Where a spill opens, if anywhere. `head` is its first bytes."""
    if viewer:
        url = f"{viewer.url.rstrip('/')}/{name}"
        return Link(url, key=viewer.token and key_for(viewer.token, name))
    if store.is_s3:
        url = store.sign(name, int(_LONGEST_SIGNATURE.total_seconds()), content_type(name, head))
        return Link(url, datetime.now(UTC) + _LONGEST_SIGNATURE)
    return None

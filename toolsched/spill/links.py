"""Links that open a spill in a browser."""

import hmac
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from toolsched.spill.store import Store

_LONGEST_SIGNATURE = timedelta(days=7)


class Link(NamedTuple):
    url: str
    expires: datetime | None = None


def content_type(name: str) -> str:
    return "text/plain; charset=utf-8" if name.endswith(".txt") else "application/octet-stream"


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

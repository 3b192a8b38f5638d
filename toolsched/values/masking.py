"""Takes known secrets out of a text that may quote them."""

import json
import re
from collections.abc import Collection
from urllib.parse import quote, quote_plus

from toolsched.values.text import utf8

MASK = "**********"  # as pydantic shows a secret

_SHORT = 4


def masked(text: str, secrets: Collection[str]) -> str:
    """A very short secret is masked only as a whole word, or little of the text would be left."""
    quoted = [form for secret in secrets for form in _forms(secret) if form and form in text]
    patterns = [
        re.escape(form) if len(form) >= _SHORT else rf"(?<!\w){re.escape(form)}(?!\w)"
        for form in sorted(quoted, key=len, reverse=True)
    ]
    return re.sub("|".join(patterns), MASK, text) if patterns else text


def _forms(secret: str) -> set[str]:
    """As it is, and as Python, JSON and URLs write it."""
    data = utf8(secret)
    literals = (
        repr(secret),
        repr(data)[1:],
        json.dumps(secret),
        json.dumps(secret, ensure_ascii=False),
    )
    in_urls = quote(data), quote(data, safe=""), quote_plus(data)
    return {secret, secret.strip(), *in_urls, *(each[1:-1] for each in literals)}

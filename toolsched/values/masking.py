"""Takes known secrets out of a text that may quote them."""

import json
import re
from collections.abc import Collection
from urllib.parse import quote, quote_plus

from toolsched.values.text import utf8

MASK = "**********"  # as pydantic shows a secret

_SHORT = 4


def masked(text: str, secrets: Collection[str]) -> str:
    """The text with `MASK` in place of each secret.

    A very short secret is masked only as a whole word, or little of the text would be left.
    """
    quoted = [form for secret in secrets for form in _forms(secret) if form and form in text]
    patterns = [
        re.escape(form) if len(form) >= _SHORT else rf"(?<!\w){re.escape(form)}(?!\w)"
        for form in sorted(quoted, key=len, reverse=True)
    ]
    if not patterns:
        return text
    pieces, end = [], 0
    for found in re.finditer(f"(?=({'|'.join(patterns)}))", text):  # a lookahead finds overlaps
        if found.start() >= end:
            pieces += [text[end : found.start()], MASK]
        end = max(end, found.end(1))
    return "".join([*pieces, text[end:]])


def _forms(secret: str) -> set[str]:
    """As it is, in a URL, and quoted once or twice, as in the `repr` of a JSON body."""
    data = utf8(secret)
    in_urls = quote(data), quote(data, safe=""), quote_plus(data)
    in_literals = (twice for once in _in_literals(secret) for twice in _in_literals(once))
    return {secret.strip(), *in_urls, *in_literals}


def _in_literals(text: str) -> set[str]:
    """As it is, and as it stands inside a string of Python or JSON."""
    return {
        text,
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
        repr(text)[1:-1],
        repr(utf8(text))[2:-1],
        # Python escapes an apostrophe only if the whole string holds a double quote too.
        repr(f'"{text}')[2:-1],
        repr(utf8(f'"{text}'))[3:-1],
    }

"""Keeps text from a model or a tool as text, wherever it is shown or stored."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from toolsched.values.plain import Plain, is_plain

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def utf8(text: str) -> bytes:
    """Encode as strict UTF-8. A lone surrogate is spelled out, so it stays readable."""
    return text.encode("utf-8", "backslashreplace")


def digest(text: str) -> str:
    """SHA-256, in hex. It must not change, since stored files are named by it."""
    return hashlib.sha256(utf8(text)).hexdigest()


def strict(text: str) -> str:
    """The text with each lone surrogate spelled out, so that it can be encoded as UTF-8."""
    return text if text.isascii() else utf8(text).decode()


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal or upset a database."""
    lines = strict(text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], lines)


def label(text: str, width: int = 60) -> str:
    """One short printable line, for a name or an id that may be anything."""
    if len(text) <= width and text.isascii() and text.isprintable():
        return text
    line = printable(text[: width + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return line if len(line) <= width else line[: width - 1] + "…"


def describe(error: BaseException) -> str:
    """The type and message of any exception, even one that cannot print itself."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    try:
        message = str(error)
    except BaseException:
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def problems(error: ValidationError, most: int = 10) -> str:
    """A validation error as `where: what` pairs, without pydantic's links or the input."""
    found = []
    for item in error.errors()[:most]:
        where = label(".".join(map(str, item["loc"])), 120)
        what = item["msg"].removeprefix("Value error, ")
        found.append(f"{where}: {what}" if where else what)
    return "; ".join(found)


def unseen_space(data: bytes) -> str:
    """A note for a parser's error, as text pasted from a web page fails for no visible reason."""
    before, found, _ = data.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f" (line {line} has a no-break space; is it meant to be a plain one?)" if found else ""


def to_json(value: Any, convert: Plain | None = None) -> str:
    """Strict JSON text for any value. What has no JSON form is written as a string."""
    with suppress(ValueError):  # a NaN, or a number of thousands of digits
        if is_plain(value):
            return plain_json(value)
    return _spelled_out(json.dumps((convert or Plain())(value), ensure_ascii=False))


def printable_json(value: Any) -> str:
    """`to_json`, with an escape for each character that is invisible or would steer a terminal."""
    text = to_json(value)
    unseen = (each for each in set(text) if not each.isprintable())
    return text.translate({ord(each): json.dumps(each)[1:-1] for each in unseen})


def plain_json(value: Any) -> str:
    """`to_json` for what is known to have only JSON's own values."""
    return _spelled_out(_ENCODER.encode(value))


def _spelled_out(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub(lambda m: f"\\\\u{ord(m[0]):x}", text)


def jsonable(value: Any) -> Any:
    return Plain()(value)


def size_text(size: float) -> str:
    for unit in ("bytes", "KB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def duration(seconds: float) -> str:
    for unit, size, most in [("ms", 0.001, 999.5), ("s", 1, 99.95), ("min", 60, 99.95)]:
        if (value := seconds / size) < most:
            return f"{value:.{int(value < 9.95)}f} {unit}"
    return f"{seconds / 3600:.1f} h"


def tally(statuses: Iterable[str]) -> str:
    """As in "3 calls: 2 ok, 1 error". Takes the statuses, or a `Counter` of them."""
    counts = Counter(statuses)
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    total = counts.total()
    return f"{total:,} call{'s' * (total != 1)}" + (f": {parts}" if parts else "")


def without_token(url: str) -> str:
    """A link to the local server as it may be stored, logged or sent on."""
    return url.partition("?token=")[0]

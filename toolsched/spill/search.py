"""Searches a spill for a regular expression, a window at a time."""

import math
import re
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from toolsched.core.errors import ToolError
from toolsched.values.text import label, utf8

if TYPE_CHECKING:
    import regex

# From an offset and a number of bytes, to the text there and its true range.
ReadPage = Callable[[int, int], tuple[str, int, int]]

_WINDOW = 2**20
_CONTEXT = 100
_MATCH_SECONDS = 3
_SEARCH_SECONDS = 30
_LARGEST_PROGRAM = 10**6


def search(read: ReadPage, size: int, pattern: str, offset: int, room: int) -> tuple[str, int]:
    """As many matches as fit in `room` bytes, and the offset at which to go on."""
    compiled, deadline = _compile(pattern), time.monotonic() + _SEARCH_SECONDS
    lines: list[str] = []
    while offset < size and time.monotonic() < deadline:
        # What precedes the offset is read too: `^`, `\b` and the first excerpt depend on it.
        text, start, end = read(max(0, offset - _CONTEXT), _WINDOW)
        first = len(utf8(text)[: max(0, offset - start)].decode(errors="ignore"))
        # The last quarter is left to the next window too, so that a match can run on into it.
        overlap = len(text) * 3 // 4
        cut = len(text) if end == size else text.rfind("\n", first, overlap) + 1 or overlap
        offset, counted = start, 0
        for at, excerpt in _matches(compiled, text, first, cut):
            offset, counted = offset + len(utf8(text[counted:at])), at
            line = utf8(f"{offset}: {excerpt}")
            if lines and len(line) >= room:
                return "\n".join(lines), offset
            lines.append(line[:room].decode(errors="ignore"))
            room -= len(line) + 1
        offset += len(utf8(text[counted:cut]))
    return "\n".join(lines) or "No match.", offset


def _matches(
    compiled: "regex.Pattern[str]", text: str, first: int, cut: int
) -> Iterator[tuple[int, str]]:
    """Each match that starts from `first` up to `cut`, with the text around it on its line."""
    try:
        for match in compiled.finditer(text, first, timeout=_MATCH_SECONDS, concurrent=True):
            start, stop = match.start(), min(match.end(), match.start() + _CONTEXT)
            if start >= cut:
                return
            before = text[max(0, start - _CONTEXT) : start].rpartition("\n")[2]
            after = text[stop : stop + _CONTEXT].partition("\n")[0]
            yield start, before + text[start:stop] + after
    except (TimeoutError, MemoryError):
        raise ToolError("the pattern takes too long; use a simpler one") from None


def _compile(pattern: str) -> "regex.Pattern[str]":
    import regex  # unlike `re`, it can give up on a pattern that backtracks without end

    if _unrolled_size(pattern) > _LARGEST_PROGRAM:
        raise ToolError("the pattern is too long or repeats too much; use a simpler one")
    try:
        return regex.compile(pattern, regex.MULTILINE, cache_pattern=False)
    except regex.error as error:
        raise ToolError(f"'{label(pattern)}' is not a regular expression: {error}") from None


def _unrolled_size(pattern: str) -> int:
    """An upper estimate. `regex` writes repeats out, so `a{999999999}` would take gigabytes."""
    repeats = re.findall(r"(\)?)(?:\{0*(\d{1,9})|\+)", "".join(pattern.split()))
    of_groups = [int(least or 1) + 1 for group, least in repeats if group]
    of_others = [int(least or 1) for group, least in repeats if not group]
    return len(pattern) * math.prod(of_groups[:64]) * max([1, *of_others])

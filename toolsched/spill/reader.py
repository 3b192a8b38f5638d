"""The built-in tool `read_spill`: pages through a spill or searches it, within the cap."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from toolsched.core.errors import ToolError
from toolsched.core.text import label, utf8
from toolsched.spill import locators
from toolsched.spill.preview import boundary
from toolsched.spill.store import NotStored, Store
from toolsched.tools.render import Rendered
from toolsched.tools.tool import AnyTool, tool

_FOOTER_ROOM = 100
_LONGEST_CHARACTER = 4
_WINDOW = 2**20
_OVERLAP = 1000  # characters; a longer match that straddles two windows of one line is missed
_CONTEXT = 100
_SEARCH_SECONDS = 5


def read_spill_tool(store: Store) -> AnyTool:
    assert store.policy.max_inline_bytes
    caps = store.policy.max_inline_bytes, store.policy.max_batch_bytes
    room = min(cap for cap in caps if cap) - _FOOTER_ROOM

    @tool(read_only=True, spill=False)
    def read_spill(
        locator: str,
        offset: Annotated[int, Field(ge=0)] = 0,
        limit: Annotated[int, Field(gt=0)] | None = None,
        pattern: str | None = None,
    ) -> Rendered:
        """Read or search a result that was too large to show whole.

        Args:
            locator: Exactly as the result's notice gives it.
            offset: The byte to start at.
            limit: The most bytes to return.
            pattern: A regular expression. Lists its matches with their offsets instead of a page.
        """
        root, name = locators.split(locator.strip()) or (None, "")
        if root != store.root:
            raise ToolError("that is not a locator of this store; copy it exactly from the notice")
        if not name.endswith(".txt"):
            raise ToolError("that spill is binary data, which cannot be read as text")
        try:
            size = store.size(name)
        except NotStored:
            raise ToolError("there is no such spill; it may have been pruned") from None
        if offset > size:
            raise ToolError(f"offset {offset} is past the end: the spill has {size} bytes")
        most = min(limit or room, room)
        if pattern:
            text, end = _search(store, name, size, offset, most, pattern)
            footer = f"searched bytes {offset} to {end} of {size}"
        else:
            text, offset, end = _page(store, name, size, offset, most)
            footer = f"bytes {offset} to {end} of {size}"
        next_offset = end if end < size else None
        footer += "; the end" if next_offset is None else f"; go on with offset={end}"
        value = {"text": text, "next_offset": next_offset, "size": size}
        return Rendered(value, f"{text}\n[{footer}]")

    return read_spill


def _page(store: Store, name: str, size: int, offset: int, most: int) -> tuple[str, int, int]:
    """Whole characters from `offset` on, at least one of them, with their range of bytes."""
    data = store.read(name, offset, min(size, offset + most + 2 * _LONGEST_CHARACTER))
    start = boundary(data, 0, 1)
    end = boundary(data, min(start + most, len(data)), -1)
    if end <= start:
        end = boundary(data, min(start + 1, len(data)), 1)
    return data[start:end].decode(), offset + start, offset + end


def _search(
    store: Store, name: str, size: int, offset: int, most: int, pattern: str
) -> tuple[str, int]:
    """As many matches as fit, and the offset at which the next search should start."""
    lines: list[str] = []
    for at, excerpt in _matches(store, name, size, offset, pattern):
        line = utf8(f"{at}: {excerpt}")
        if lines and len(line) >= most:
            return "\n".join(lines), at
        lines.append(line[:most].decode(errors="ignore"))
        most -= len(line) + 1
    return "\n".join(lines) or "No match.", size


def _matches(
    store: Store, name: str, size: int, offset: int, pattern: str
) -> Iterator[tuple[int, str]]:
    """The offset of each match, and the text around it, a window of the spill at a time."""
    import regex  # unlike `re`, it can give up on a pattern that backtracks without end

    try:
        compiled = regex.compile(pattern, regex.MULTILINE)
    except regex.error as error:
        raise ToolError(f"'{label(pattern)}' is not a regular expression: {error}") from None
    while offset < size:
        text, offset, end = _page(store, name, size, offset, _WINDOW)
        cut = len(text) if end == size else text.rfind("\n") + 1 or len(text) - _OVERLAP
        counted = shown = 0
        try:
            for match in compiled.finditer(text, timeout=_SEARCH_SECONDS, concurrent=True):
                start, stop = match.span()
                if start >= cut:
                    break
                if start < shown:
                    continue
                offset, counted = offset + len(utf8(text[counted:start])), start
                before = text[max(0, start - _CONTEXT) : start].rpartition("\n")[2]
                found = text[start : min(stop, start + _CONTEXT)]
                after = text[start + len(found) : start + len(found) + _CONTEXT].partition("\n")[0]
                shown = stop
                yield offset, before + found + after
        except TimeoutError:
            raise ToolError("the pattern takes too long; use a simpler one") from None
        offset += len(utf8(text[counted:cut]))

"""The built-in tool `read_spill`: pages through a spill or searches it, within the cap."""

from functools import partial
from typing import Annotated

from pydantic import Field, WithJsonSchema

from toolsched.core.errors import ToolError
from toolsched.spill import locators
from toolsched.spill.search import search
from toolsched.spill.store import NotStored, Store
from toolsched.tools.caller import current_caller
from toolsched.tools.render import Rendered
from toolsched.tools.tool import AnyTool, tool

_FOOTER_ROOM = 100
_LONGEST_CHARACTER = 4
_VALUE = {  # tells a code-mode program what it gets
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "next_offset": {"type": ["integer", "null"]},
        "size": {"type": "integer"},
    },
}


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
    ) -> Annotated[Rendered, WithJsonSchema(_VALUE)]:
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
        caller = current_caller.get()
        try:
            if not locators.is_for(name, caller.scope if caller else None):
                raise NotStored  # another tenant learns nothing of it
            size = store.size(name)
        except NotStored:
            raise ToolError("there is no such spill; it may have been pruned") from None
        if offset > size:
            raise ToolError(f"offset {offset} is past the end: the spill has {size} bytes")
        most = min(limit or room, room)
        if pattern:
            text, end = search(partial(_page, store, name, size), size, pattern, offset, most)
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
    start = _boundary(data, 0, 1)
    end = _boundary(data, min(start + most, len(data)), -1)
    if end <= start:
        end = _boundary(data, min(start + 1, len(data)), 1)
    return data[start:end].decode(), offset + start, offset + end


def _boundary(data: bytes, at: int, step: int) -> int:
    """The nearest offset between two characters, going in the direction of `step`."""
    while 0 <= at < len(data) and data[at] & 0xC0 == 0x80:
        at += step
    return max(at, 0)

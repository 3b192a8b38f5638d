"""The head, the notice and the tail that stand in for a long text.

Nothing here encodes more of a huge text than it shows.
"""

from toolsched.values.text import utf8

_WIDEST_NUMBER = 10**12 - 1


def fits(text: str, cap: int) -> bool:
    return len(text) <= cap and (text.isascii() or len(utf8(text)) <= cap)


def notice_size(locator: str) -> int:
    return len(utf8(_notice(locator, _WIDEST_NUMBER, _WIDEST_NUMBER, _WIDEST_NUMBER)))


def preview(text: str, size: int, cap: int, locator: str) -> str:
    """At most `cap` bytes, notice included, of a text whose `size` in bytes is more than that."""
    head, tail = _ends(text, cap - len(utf8(_notice(locator, size, size, size))))
    offset = len(utf8(head))
    return head + _notice(locator, size - offset - len(utf8(tail)), size, offset) + tail


def clip(text: str, cap: int) -> str:
    """A preview for people, of about `cap` bytes."""
    return text if fits(text, cap) else "\n[…]\n".join(_ends(text, cap))


def _ends(text: str, room: int) -> tuple[str, str]:
    """The whole characters that fit in half the room at each end."""
    half = max(room // 2, 1)
    head, tail = utf8(text[:half])[:half], utf8(text[-half:])[-half:]
    return head.decode(errors="ignore"), tail.decode(errors="ignore")


def _notice(locator: str, omitted: int, size: int, offset: int) -> str:
    return (
        f"\n\n[{omitted} of {size} bytes omitted. "
        f'Read on with read_spill(locator="{locator}", offset={offset})]\n\n'
    )

"""The head, the notice and the tail that stand in for a long text."""

from toolsched.core.text import utf8

_WIDEST_NUMBER = 10**12 - 1


def fits(text: str, cap: int) -> bool:
    return len(text) <= cap and len(utf8(text)) <= cap


def boundary(data: bytes, at: int, step: int) -> int:
    """The nearest offset between two characters, going in the direction of `step`."""
    while 0 <= at < len(data) and data[at] & 0xC0 == 0x80:
        at += step
    return max(at, 0)


def notice_size(locator: str) -> int:
    return len(utf8(_notice(locator, _WIDEST_NUMBER, _WIDEST_NUMBER, _WIDEST_NUMBER)))


def preview(data: bytes, cap: int, locator: str) -> str:
    """At most `cap` bytes of `data`, notice included."""
    size = len(data)
    if size <= cap:
        return data.decode()
    room = cap - len(utf8(_notice(locator, size, size, size)))
    head_end = boundary(data, room - room // 2, -1)
    tail_start = boundary(data, size - room // 2, 1)
    notice = _notice(locator, tail_start - head_end, size, head_end)
    return data[:head_end].decode() + notice + data[tail_start:].decode()


def clip(text: str, cap: int) -> str:
    """A short preview for people, without encoding more of a huge text than it shows."""
    if fits(text, cap):
        return text
    half = cap // 2
    head = utf8(text[:half])[:half].decode(errors="ignore")
    tail = utf8(text[-half:])[-half:].decode(errors="ignore")
    return f"{head}\n\n[…]\n\n{tail}"


def _notice(locator: str, omitted: int, size: int, offset: int) -> str:
    return (
        f"\n\n[{omitted} of {size} bytes omitted. "
        f'Read on with read_spill(locator="{locator}", offset={offset})]\n\n'
    )

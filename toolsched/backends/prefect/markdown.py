"""Markdown that neither formats nor fetches anything for the text that it is given."""

import re

from toolsched.values.text import label, printable


def fence(text: str) -> str:
    text = printable(text)
    ticks = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{ticks}text\n{text}\n{ticks}"


def code(text: str, width: int = 60) -> str:
    """A code span for a table cell, with look-alikes for the two characters that would end it."""
    shown = label(text, width).replace("`", "'").replace("|", "¦")
    return f"`{shown}`" if shown.strip() else ""


def unbroken(text: str) -> str:
    """The UI's table is narrow, and would wrap at every space."""
    return text.replace(" ", "\N{NO-BREAK SPACE}")

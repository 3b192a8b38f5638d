"""Draws calls and their waits as a Mermaid flowchart."""

import re
from collections.abc import Iterable, Mapping


def mermaid(nodes: Mapping[int, tuple[str, Iterable[int]]], direction: str = "LR") -> str:
    """`nodes` maps a number to its caption and the numbers that it waits for."""
    lines = [f'  n{number}["{_escape(caption)}"]' for number, (caption, _) in nodes.items()]
    for number, (_, earlier) in nodes.items():
        lines += [f"  n{each} --> n{number}" for each in earlier if each in nodes]
    return "\n".join([f"flowchart {direction}", *lines])


def _escape(caption: str) -> str:
    """Captions are read as Markdown and HTML, so punctuation becomes an entity."""
    return re.sub(r"[^\w .✓✗○◐…-]", lambda match: f"#{ord(match[0])};", caption)

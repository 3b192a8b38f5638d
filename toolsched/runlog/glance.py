"""Cuts arguments to what a person can read, so that no long value pushes another out of sight."""

from itertools import islice
from typing import Any

from toolsched.spill.preview import clip, fits
from toolsched.values.text import to_json

MOST_BYTES = 8000

_DEEPEST = 8
# Tried in turn: the bytes kept of a string, and the members kept of a list or an inner object.
_CUTS = [(2000, 100), (500, 30), (150, 10), (60, 3), (30, 0)]
_MOST_ARGUMENTS = 50


def glance(arguments: dict[str, Any]) -> dict[str, Any]:
    """The very same dict, if it is short enough."""
    if fits(to_json(arguments), MOST_BYTES):
        return arguments
    for width, most in _CUTS:
        shown = _members(arguments, width, most, _MOST_ARGUMENTS, 0)
        if fits(to_json(shown), MOST_BYTES):
            break
    return shown


def _members(value: dict[str, Any], width: int, most: int, own: int, depth: int) -> dict[str, Any]:
    kept = islice(value.items(), own)
    shown = {clip(key, max(width, 60)): _cut(item, width, most, depth + 1) for key, item in kept}
    return shown | ({"[…]": f"{more:,} more"} if (more := len(value) - len(shown)) else {})


def _cut(value: Any, width: int, most: int, depth: int) -> Any:
    most = most if depth < _DEEPEST else 0
    if isinstance(value, dict):
        return _members(value, width, most, most, depth)
    if isinstance(value, list):
        shown = [_cut(item, width, most, depth + 1) for item in value[:most]]
        return shown + ([f"[…] {more:,} more"] if (more := len(value) - len(shown)) else [])
    text = value if isinstance(value, str) else to_json(value)
    return value if fits(text, width) else clip(text, width)

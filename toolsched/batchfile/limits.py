"""Refuses a file that is past a limit before it is built, which takes many times its size.

Each check reads the file once and keeps next to nothing. Bad syntax is left to the loader to name.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from toolsched.core.errors import ConfigError
from toolsched.core.graph import MAX_CALLS, check_size
from toolsched.values.text import utf8

MAX_BYTES = 256 * 2**20
TOO_LARGE = "is larger than 256 MiB; split the batch"

# The keys that lead to the list of calls, in a batch and in each provider's message.
_TO_CALLS = {
    "calls",
    "choices",
    "message",
    "tool_calls",
    "content",
    "output",
    "candidates",
    "parts",
    "steps",
    "outputs",
}
_PUNCTUATION = re.compile(r"[\s,:]*")
_VALUE_BYTES = 10
_DEEPEST = 1000


def check_json(text: str) -> None:
    """Refuse a list of too many calls. Only one call at a time is decoded."""
    decode = json.JSONDecoder().raw_decode

    def next_token(at: int) -> int:
        return match.end() if (match := _PUNCTUATION.match(text, at)) else at

    def skim(at: int, may_hold_calls: bool) -> int:
        """Pass over one value, and return where the next token is."""
        if not (may_hold_calls and text.startswith(("[", "{"), at)):
            return next_token(decode(text, at)[1])
        is_list, at, items = text[at] == "[", next_token(at + 1), 0
        while not text.startswith(("]", "}"), at):
            if is_list:
                check_size(items := items + 1)
                at = skim(at, True)
            else:
                key, at = decode(text, at)
                at = skim(next_token(at), str(key) in _TO_CALLS)
        return next_token(at + 1)

    if text.count(",") >= MAX_CALLS:
        with suppress(json.JSONDecodeError):
            skim(next_token(0), True)


def check_yaml(data: bytes, name: str) -> None:
    """Refuse too many calls, nesting that is too deep, and aliases that expand too far."""
    import yaml
    from ruamel.yaml import YAML

    try:  # libyaml is many times faster than the loader, but knows only YAML 1.1
        _check_events(yaml.parse(data, yaml.CSafeLoader), name)
    except yaml.YAMLError:
        _check_events(YAML(typ="safe", pure=True).parse(data), name)


@dataclass(slots=True)
class _Node:
    """`size` is about its bytes as JSON, with keys and aliases spelled out."""

    size: int = _VALUE_BYTES
    text: str = ""
    children: int = 0
    is_list: bool = False
    is_open: bool = False
    may_hold_calls: bool = False
    last_child: str = ""

    def leads_to_calls(self) -> bool:
        """Whether the next child may be, or hold, the list of calls."""
        is_under_key = self.children % 2 == 1 and self.last_child in _TO_CALLS
        return self.may_hold_calls and (self.is_list or is_under_key)


def _check_events(events: Iterable[Any], name: str) -> None:
    """Both parsers give their events the same class names and fields."""
    trail = [_Node(is_list=True, may_hold_calls=True)]
    anchors: dict[str | None, _Node] = {}
    total = 0
    for event in events:
        match kind := type(event).__name__:
            case "SequenceStartEvent" | "MappingStartEvent":
                node = _Node(is_list=kind == "SequenceStartEvent", is_open=True)
                node.may_hold_calls = trail[-1].leads_to_calls()
                anchors[event.anchor] = node
                trail.append(node)
                if len(trail) > _DEEPEST:
                    raise RecursionError
                continue
            case "SequenceEndEvent" | "MappingEndEvent":
                node = trail.pop()
                node.is_open = False
                total += _VALUE_BYTES
            case "ScalarEvent":
                node = _Node(_VALUE_BYTES + len(utf8(event.value)), event.value)
                anchors[event.anchor] = node
                total += node.size
            case "AliasEvent":
                node = anchors.get(event.anchor, _Node())
                if node.is_open:  # it holds itself
                    raise RecursionError
                total += node.size
            case _:
                continue
        if total > MAX_BYTES:
            raise ConfigError(f"with its aliases filled in, {name} {TOO_LARGE}")
        parent = trail[-1]
        if node.is_list and parent.leads_to_calls():  # an alias brings all its items at once
            check_size(node.children)
        parent.size += node.size
        parent.children += 1
        parent.last_child = node.text
        if parent.is_list and parent.may_hold_calls:
            check_size(parent.children)

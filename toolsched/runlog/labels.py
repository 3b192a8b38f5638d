"""`RunLabels`: what tells a run or a turn from the others, in the Prefect UI and in the log."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from toolsched.core.errors import ConfigError
from toolsched.values.text import label, to_json, utf8

_MOST_TAGS = 20
_MOST_NAMED = 4
_METADATA_BYTES = 16_000


@dataclass(frozen=True)
class RunLabels:
    name: str | None = None
    tags: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str | None, tags: Iterable[str], metadata: Mapping[str, Any] | None) -> Self:
        """From a user's arguments. The metadata is copied, in JSON form."""
        if not isinstance(name, str | None):
            raise ConfigError(f"a run's name is a string, not {type(name).__name__}")
        is_list = isinstance(tags, Iterable) and not isinstance(tags, str | Mapping)
        given = list(tags) if is_list else []
        if not is_list or not all(isinstance(tag, str) and tag.strip() for tag in given):
            raise ConfigError('tags takes a list of strings that are not empty, as in ["nightly"]')
        if len(unique := sorted({label(tag.strip(), 100) for tag in given})) > _MOST_TAGS:
            raise ConfigError(f"a run takes at most {_MOST_TAGS} tags; put the rest in metadata")
        if not isinstance(metadata, Mapping | None):
            raise ConfigError('metadata takes a dict, as in {"user": "u-17"}')
        if (size := len(utf8(text := to_json(dict(metadata or {}))))) > _METADATA_BYTES:
            raise ConfigError(
                f"metadata is {size:,} bytes of JSON; the most is {_METADATA_BYTES:,}"
            )
        return cls(label((name or "").strip(), 200) or None, tuple(unique), json.loads(text))


def name_prefix(scope: str | None, usual: str | None) -> str:
    """What an unnamed run's name begins with: its scope, unless that is its scheduler's own."""
    return f"{label(scope)}: " if scope and scope != usual else ""


def name_for(tools: Iterable[str | None]) -> str:
    """As in "read (3), write". From names or their `Counter`; `None` is an unknown tool."""
    counts = Counter(tools)
    named = [
        label(tool or "unknown tool", 40) + (f" ({count:,})" if count > 1 else "")
        for tool, count in counts.items()
    ]
    more = len(named) - _MOST_NAMED
    return ", ".join(named[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")

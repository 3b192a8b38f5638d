"""The options of one batch: as a user gives them, and as they are once checked."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self, TypedDict

from toolsched.runlog.labels import RunLabels


class Default(Enum):
    """Stands for an argument that was left out, where `None` has a meaning of its own."""

    SETTING = "the setting"


class BatchOptions(TypedDict, total=False):
    """The keywords of `execute`, whose docstring explains them."""

    context: Any
    cancel: threading.Event | None
    batch_id: str | None
    scope: str | Default | None
    name: str | None
    tags: Iterable[str]
    metadata: Mapping[str, Any] | None


class MessageOptions(BatchOptions, total=False):
    """The keywords of `respond` and `stream`."""

    references: bool | None


@dataclass(frozen=True)
class Options:
    context: Any = None
    cancel: threading.Event | None = None
    batch_id: str | None = None
    scope: str | Default | None = Default.SETTING  # that of its run
    references: bool | None = None  # as in the settings
    labels: RunLabels = field(default_factory=RunLabels)

    @classmethod
    def of(cls, given: Mapping[str, Any], known: type[BatchOptions] = MessageOptions) -> Self:
        if unknown := given.keys() - known.__annotations__.keys():
            options = ", ".join(sorted(known.__annotations__))
            raise TypeError(f"unexpected keyword argument '{min(unknown)}'; use one of {options}")
        rest = dict(given)
        labels = RunLabels.of(
            rest.pop("name", None), rest.pop("tags", ()), rest.pop("metadata", None)
        )
        return cls(scope=checked(rest.pop("scope", Default.SETTING)), labels=labels, **rest)


def checked(scope: str | Default | None) -> str | Default | None:
    from toolsched.settings import checked_scope

    return scope if scope is Default.SETTING else checked_scope(scope)

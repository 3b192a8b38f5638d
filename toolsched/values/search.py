"""JMESPath with a bound on what a path builds: each `| [@, @]` doubles it."""

from functools import cached_property
from itertools import chain
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from jmespath.visitor import TreeInterpreter

_FUNCTIONS = Functions()
_GROWTH = 16
_FREE_BYTES = 16 * 2**20
_VALUE_BYTES = 8
_BUILDERS = ("multi_select_list", "multi_select_dict", "function_expression", "projection")


class Searchable:
    """A value in which a path may build only so much more than the value holds."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def search(self, path: str) -> Any:
        return _BoundedInterpreter(self).visit(jmespath.compile(path).parsed, self._value)

    def allow(self, size: int) -> None:
        if size > _FREE_BYTES and size > _GROWTH * self._size:
            raise JMESPathError(f"it builds over {_GROWTH} times as much as the value holds")

    @cached_property
    def _size(self) -> int:
        return _size(self._value, {})


class _BoundedInterpreter(TreeInterpreter):
    def __init__(self, source: Searchable) -> None:
        super().__init__()
        self._source = source
        self._sizes: dict[int, tuple[int, Any]] = {}

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        found = super().visit(node, *args, **kwargs)
        if node["type"].endswith(_BUILDERS):
            self._source.allow(_size(found, self._sizes))
        return found

    def visit_function_expression(self, node: Any, value: Any) -> Any:
        arguments = [self.visit(child, value) for child in node["children"]]
        match node["value"], arguments:
            case "join", [str(glue), list(parts)]:  # the one function that multiplies at a stroke
                self._source.allow(len(glue) * len(parts))
        return _FUNCTIONS.call_function(node["value"], arguments)


def _size(value: Any, known: dict[int, tuple[int, Any]]) -> int:
    """About the bytes of a value, with a shared part counted each time but visited once.

    `known` holds each part beside its size, so that no new object can take its id.
    """
    if not isinstance(value, list | dict):
        return _VALUE_BYTES + (len(value) if isinstance(value, str | bytes) else 0)
    if id(value) not in known:
        parts = chain(value, value.values()) if isinstance(value, dict) else value
        known[id(value)] = _VALUE_BYTES + sum(_size(part, known) for part in parts), value
    return known[id(value)][0]

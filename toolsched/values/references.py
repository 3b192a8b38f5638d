"""Values by reference: `{"$from": id, "path": expression}` and `{"$literal": value}`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from jmespath.exceptions import JMESPathError

from toolsched.values.foreign import reader_of
from toolsched.values.search import Searchable
from toolsched.values.text import jsonable, label

MAX_DEPTH = 100


class BadArguments(ValueError):
    """The arguments cannot be used. The message tells their author how to mend them."""


class Source:
    """A call's value, as references read it. Keep one for each call, however many refer to it."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._originals: dict[int, tuple[Any, Any]] = {}  # form and original, by the form's id

    def pick(self, path: str | None) -> Any:
        try:
            found = self._value if path is None else self._searchable.search(path)
            return self._copy(found)
        except JMESPathError as error:
            what = f"the path '{label(path or '')}' is not usable JMESPath: {error}"
            raise BadArguments(what) from None

    @cached_property
    def _searchable(self) -> Searchable:
        """Made once, so that a path costs what it visits and not the whole value."""
        return Searchable(self._plain(self._value))

    def _plain(self, value: Any) -> Any:
        """JMESPath sees only dicts and lists, so models, rows and tables become those."""
        if isinstance(value, str | bytes | bytearray | int | float | None):
            return value
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._plain(item) for item in value]
            return _NamedItems(items, value._fields) if hasattr(value, "_fields") else items
        if hasattr(value, "model_dump") or hasattr(value, "__dataclass_fields__"):
            return jsonable(value)
        with suppress(Exception):  # one that cannot be read can still be picked whole
            form = self._plain(read(value)) if (read := reader_of(type(value))) else None
            if isinstance(form, list | dict):
                self._originals[id(form)] = form, value
            if isinstance(form, list | dict | int | float):
                return form
        return value

    def _copy(self, value: Any) -> Any:
        """Copy containers, so that a tool which edits its arguments spoils no other call's value.

        A table that a path ends at is handed over as itself.
        """
        if id(value) in self._originals:
            return self._originals[id(value)][1]
        if type(value) is dict:
            return {key: self._copy(item) for key, item in value.items()}
        if type(value) in (list, _NamedItems):
            return [self._copy(item) for item in value]
        return value


class _NamedItems(list[Any]):
    """A named tuple, which a path reads by position or by name."""

    def __init__(self, items: list[Any], names: tuple[str, ...]) -> None:
        super().__init__(items)
        self.get = dict(zip(names, items, strict=False)).get


_NamedItems.__name__ = "list"  # JMESPath's functions tell a type by its name


def sources(arguments: dict[str, Any], *, references: bool) -> list[str]:
    """The ids that the arguments refer to. Also checks how deep they nest."""
    found: dict[str, None] = {}
    _rebuild(arguments, (lambda id_, _: found.setdefault(id_)) if references else None)
    return list(found)


def resolve(arguments: dict[str, Any], values: Mapping[str, Source] | None) -> dict[str, Any]:
    """A copy of the arguments with references replaced; without `values`, a plain copy."""

    def look_up(id_: str, path: str | None) -> Any:
        assert values is not None
        return values[id_].pick(path)

    resolved = _rebuild(arguments, None if values is None else look_up)
    if not isinstance(resolved, dict):
        raise BadArguments(f"the arguments must be an object, not {type(resolved).__name__}")
    return resolved


def _rebuild(value: Any, look_up: Callable[[str, str | None], Any] | None, depth: int = 0) -> Any:
    if type(value) not in (dict, list):
        return value
    if depth > MAX_DEPTH:
        raise BadArguments(f"the arguments nest more than {MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_rebuild(item, look_up, depth + 1) for item in value]
    if look_up and value.keys() == {"$literal"}:
        return _rebuild(value["$literal"], None, depth + 1)
    if look_up and "$from" in value:
        return look_up(*_parse(value))
    return {key: _rebuild(item, look_up, depth + 1) for key, item in value.items()}


def _parse(reference: dict[str, Any]) -> tuple[str, str | None]:
    id_, path = reference["$from"], reference.get("path")
    if (
        reference.keys() - {"$from", "path"}
        or type(id_) not in (str, int)
        or not isinstance(path, str | None)
    ):
        raise BadArguments(
            'a reference is {"$from": "<id>"}, with an optional "path": "<JMESPath>"; '
            'wrap other data that has a "$from" key in {"$literal": ...}'
        )
    return str(id_), path

"""Any value in the types of JSON, with as little lost as can be."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from enum import Enum
from itertools import chain
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from toolsched.values.foreign import members, reader_of, record

SCALARS = frozenset({str, int, float, bool, type(None)})
_DEEPEST_PLAIN = 30

# Python refuses to write or read a number of over 4,300 digits, which takes quadratic time.
_LONGEST_NUMBER_BITS = 14_000
_LONGEST_DECIMAL_BITS = 300_000


class Plain:
    """Converts one value. It changes nothing, and so reads no iterator.

    A subclass may take parts out in `convert`, and word what stands in for the formless.
    """

    def __init__(self) -> None:
        self._within: set[int] = set()

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            return value if value.bit_length() <= _LONGEST_NUMBER_BITS else _digits(value)
        if kind is float:
            return value if math.isfinite(value) else json.dumps(value)
        if id(value) in self._within:
            return self.failed(value, ValueError("it contains itself"))
        self._within.add(id(value))
        try:
            if kind is list or kind is tuple:
                return [self(item) for item in value]
            return self._object(value) if kind is dict else self.convert(value)
        except Exception as error:
            return self.failed(value, error)
        finally:
            self._within.remove(id(value))

    def convert(self, value: Any) -> Any:
        """The form of a value whose class is not one of JSON's own."""
        if isinstance(value, Enum):
            return self(value.value)
        if isinstance(value, bytes | bytearray):
            return to_jsonable_python(value, bytes_mode="base64")
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return self(int(value) if isinstance(value, int) else float(value))
        if isinstance(value, BaseModel) or hasattr(type(value), "__pydantic_serializer__"):
            return self._model(value)
        if fields := fields_of(value):
            return self._object(fields)
        if read := reader_of(type(value)):
            return self(read(value))
        if isinstance(value, Iterator):
            return self.formless(value)
        return to_jsonable_python(value, fallback=self.formless)

    def is_special(self, value: Any) -> bool:
        """Whether pydantic would write it with a loss, as it does a row without its names."""
        return isinstance(value, tuple) and hasattr(value, "_fields")

    def formless(self, value: Any) -> Any:
        return repr(value)

    def failed(self, value: Any, error: Exception) -> Any:
        raise error

    def _object(self, value: dict[Any, Any]) -> dict[str, Any]:
        if all(type(key) is str for key in value):
            return {key: self(item) for key, item in value.items()}
        return record(map(self._key, value), map(self, value.values()))

    def _key(self, key: Any) -> str:
        if isinstance(key, tuple):
            return ",".join(map(self._key, key))
        form = self(key)
        return form if isinstance(form, str) else json.dumps(form, ensure_ascii=False)

    def _model(self, model: Any) -> Any:
        """A model's form. Pydantic writes every field that it can, so that serializers hold."""
        declared = getattr(type(model), "__pydantic_fields__", {})
        hidden = {name for name, field in declared.items() if field.exclude}
        fields = {k: v for k, v in fields_of(model).items() if k not in hidden}
        own = {name for name, value in fields.items() if self._holds_special(value)}
        try:
            rest = _dump(model, self, exclude=own or None)
        except ValueError:
            own |= {name for name in fields if not _can_dump(model, name)}
            rest = _dump(model, self, exclude=own)
        if own and isinstance(model, RootModel):
            return self(model.root)
        return self(rest | {k: v for k, v in fields.items() if k in own} if own else rest)

    def _holds_special(self, value: Any, depth: int = 0) -> bool:
        if type(value) in SCALARS or depth > _DEEPEST_PLAIN:
            return type(value) not in SCALARS  # a cycle, perhaps
        if self.is_special(value):
            return True
        parts = value if type(value) in (list, tuple) else ()
        named = value if type(value) is dict else fields_of(value)
        return any(self._holds_special(each, depth + 1) for each in chain(parts, named.values()))


def _dump(model: Any, fallback: Callable[[Any], Any], **which: Any) -> Any:
    return to_jsonable_python(model, bytes_mode="base64", fallback=fallback, **which)


def _can_dump(model: Any, name: str) -> bool:
    try:
        _dump(model, lambda _: None, include={name})
    except ValueError:
        return False
    return True


def is_plain(value: Any) -> bool:
    """Whether it has only JSON's own classes. Level by level, as that is ten times faster."""
    if type(value) is dict and SCALARS.issuperset(map(type, value.values())):
        return {str}.issuperset(map(type, value))  # as most arguments are
    level = [value]
    for _ in range(_DEEPEST_PLAIN):
        kinds = set(map(type, level)) - SCALARS
        if not kinds or kinds - {list, tuple, dict}:
            return not kinds
        holders = {id(each): each for each in level if type(each) in kinds}.values()
        objects = [each for each in holders if type(each) is dict]
        if set(map(type, chain.from_iterable(objects))) - {str}:
            return False
        level = [*chain.from_iterable(e.values() if type(e) is dict else e for e in holders)]
    return False


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a model or a dataclass. Anything else has none."""
    if isinstance(value, BaseModel):
        return vars(value) | (value.model_extra or {})
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return members(value, (name for name in names if hasattr(value, name)))
    return {}


def _digits(number: int) -> str:
    return str(Decimal(number)) if number.bit_length() <= _LONGEST_DECIMAL_BITS else hex(number)

"""Reads the data out of other libraries' objects: arrays, data frames, series and rows.

Each is known by its class's name or its methods, so no library is imported.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from operator import methodcaller
from types import SimpleNamespace
from typing import Any

Reader = Callable[[Any], Any]

_EXPORTS = ("tolist", "to_pylist", "as_py", "to_dicts", "to_list", "to_dict", "getvalue")


def lineage(kind: type) -> list[str]:
    """A class and its bases as `package.Name`, which outlasts moves within the package."""
    return [f"{str(each.__module__).partition('.')[0]}.{each.__name__}" for each in kind.__mro__]


def reader_of(kind: type) -> Reader | None:
    """What takes a value of this class one step toward lists and dicts, if anything does."""
    if known := next((_READERS[name] for name in lineage(kind) if name in _READERS), None):
        return known
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _row
    if issubclass(kind, Mapping):
        return dict
    if export := next((name for name in _EXPORTS if callable(getattr(kind, name, None))), None):
        return methodcaller(export)
    if issubclass(kind, Sequence | Set | ValuesView):
        return list
    if hasattr(kind, "__array__"):
        return methodcaller("__array__")
    if hasattr(kind, "__mapper__"):  # an object of SQLAlchemy's ORM
        return lambda row: members(row, (each.key for each in row.__mapper__.column_attrs))
    if hasattr(kind, "__attrs_attrs__"):
        return lambda item: members(item, (a.name for a in item.__attrs_attrs__ if a.repr))
    return vars if issubclass(kind, SimpleNamespace) else None


def members(item: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(item, name) for name in names}


def record(names: Iterable[Any], values: Iterable[Any]) -> dict[Any, Any]:
    """A dict that loses no value. A repeated name, as from a join, becomes `id (2)`."""
    found: dict[Any, Any] = {}
    repeats: dict[Any, int] = {}
    for name, value in zip(names, values, strict=True):
        key = name
        while key in found:
            repeats[name] = repeats.get(name, 1) + 1
            key = f"{name} ({repeats[name]})"
        found[key] = value
    return found


def _row(row: Any) -> dict[Any, Any]:
    return record(row._fields, row)


def _array(array: Any) -> Any:
    """A NumPy value. `tolist` alone drops field names, and gives nanosecond times as numbers."""
    if names := array.dtype.names:
        return list(array) if array.ndim else {name: array[name] for name in names}
    is_text = array.dtype.kind in "mM" or array.dtype.char in "gG"
    return (array.astype(str) if is_text else array).tolist()


def _is_numbered(index: Any) -> bool:
    """Whether a pandas index says nothing that the order of the rows does not."""
    return list(index.names) == [None] and list(index) == list(range(len(index)))


def _frame(frame: Any) -> list[dict[Any, Any]]:
    index = frame.index
    levels = range(0 if _is_numbered(index) else index.nlevels)
    names = ["index" if index.names[at] is None else index.names[at] for at in levels]
    columns = [*map(index.get_level_values, levels), *(column for _, column in frame.items())]
    return _records([*names, *frame.columns], [column.tolist() for column in columns])


def _series(series: Any) -> Any:
    values = series.tolist()
    return values if _is_numbered(series.index) else record(series.index, values)


def _table(table: Any) -> list[dict[Any, Any]]:
    return _records(table.schema.names, [column.to_pylist() for column in table.columns])


def _records(names: list[Any], columns: list[list[Any]]) -> list[dict[Any, Any]]:
    return [record(names, row) for row in zip(*columns, strict=True)]


_READERS: dict[str, Reader] = {
    "numpy.ndarray": _array,
    "numpy.generic": _array,
    "pandas.DataFrame": _frame,
    "pandas.Series": _series,
    "pandas.NAType": lambda _: None,
    "pandas.NaTType": lambda _: None,
    "pandas.Timestamp": methodcaller("isoformat"),
    "pandas.Period": str,
    "pandas.Interval": str,
    "pyarrow.Table": _table,
    "pyarrow.RecordBatch": _table,
    "sqlalchemy.Row": _row,
    "sqlite3.Row": lambda row: record(row.keys(), row),
    "fractions.Fraction": str,
    "collections.UserString": str,
}

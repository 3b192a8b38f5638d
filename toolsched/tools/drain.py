"""Reads the iterators in a tool's value into lists, at any depth.

Their work must happen within the call, and they can be read only once.
"""

import asyncio
import copy
import inspect
import time
from collections import UserList, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, ValuesView
from io import IOBase
from types import SimpleNamespace
from typing import Any

from toolsched.tools.render import Rendered
from toolsched.values.plain import SCALARS, fields_of, is_plain
from toolsched.values.text import describe

_DEEPEST = 100
_TURN_SECONDS = 0.005


async def drain(value: Any) -> Any:
    """The value without iterators. It shares the loop, so even an endless one can be cancelled."""
    return value if is_plain(value) else await _Drain(None).visit(value)


def drain_in_thread(value: Any, is_abandoned: Callable[[], bool]) -> tuple[Any, bool]:
    """The value without sync iterators, and whether it has async ones left for `drain`.

    A database cursor may be read only on the thread that made it.
    """
    if is_plain(value):
        return value, False
    walk = _Drain(is_abandoned)
    try:
        walk.visit(value).send(None)
    except StopIteration as done:
        return done.value, walk.needs_loop
    raise AssertionError("off the loop, the walk awaits nothing")


class _Drain:
    """Copies only the containers that hold an iterator, so any other value keeps its identity."""

    def __init__(self, is_abandoned: Callable[[], bool] | None) -> None:
        self.needs_loop = False
        self._is_abandoned = is_abandoned  # `None` on the loop, where a cancellation says so
        self._seen: dict[int, tuple[Any, Any]] = {}  # the original is kept, to keep its id taken
        self._turn_ends = time.monotonic() + _TURN_SECONDS

    async def visit(self, value: Any, depth: int = 0) -> Any:
        if type(value) in SCALARS or depth > _DEEPEST:
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        is_lazy = _is_lazy(value)
        try:
            parts = [] if is_lazy else [p for p in _parts(value) if type(p[1]) not in SCALARS]
        except Exception:  # such as a closed shelf; rendering will say so
            return value
        if not (is_lazy or parts):
            return value
        self._seen[id(value)] = value, value
        if is_lazy:
            drained = await self._read(value, depth)
        else:
            visited = [(key, old, await self.visit(old, depth + 1)) for key, old in parts]
            changes = {key: new for key, old, new in visited if new is not old}
            drained = _changed(value, changes) if changes else value
        self._seen[id(value)] = value, drained
        return drained

    async def _read(self, source: Any, depth: int) -> Any:
        is_sync = isinstance(source, Iterator)
        if not is_sync and self._is_abandoned:
            self.needs_loop = True
            return source
        items: list[Any] = []
        try:
            if is_sync:
                for item in source:
                    items.append(await self._take(item, depth))
            else:
                async for item in source:
                    items.append(await self._take(item, depth))
        except Exception as error:
            # The iterator that a tool returns is its work. A cursor, or a part of a value, only
            # reports on work that is done.
            if depth == 0 and not hasattr(source, "fetchall"):
                raise
            items.append(f"[reading stopped here: {describe(error)}]")
        finally:
            if inspect.isgenerator(source):
                source.close()
            elif inspect.isasyncgen(source):
                await source.aclose()
        return items

    async def _take(self, item: Any, depth: int) -> Any:
        if self._is_abandoned:
            if self._is_abandoned():
                raise asyncio.CancelledError
        elif time.monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + _TURN_SECONDS
        return item if type(item) in SCALARS else await self.visit(item, depth + 1)


def _is_lazy(value: Any) -> bool:
    """A file or a connection is an iterator too, but one that the caller will want unread."""
    if isinstance(value, Iterator):
        return not isinstance(value, IOBase)
    return isinstance(value, AsyncIterator) and not hasattr(value, "read")


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | deque | UserList | ValuesView):
        return enumerate(value)
    if isinstance(value, Rendered):
        return ()
    return (vars(value) if isinstance(value, SimpleNamespace) else fields_of(value)).items()


def _changed(value: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, dict):  # a copy may share its store
        return {**value, **changes}
    if isinstance(value, UserList | ValuesView):
        return [changes.get(at, item) for at, item in enumerate(value)]
    if isinstance(value, tuple):
        items = (changes.get(at, item) for at, item in enumerate(value))
        return getattr(value, "_make", tuple)(items)
    twin = copy.copy(value)
    for key, item in changes.items():
        if isinstance(twin, dict | list | deque):
            twin[key] = item
        elif key in (extra := getattr(twin, "model_extra", None) or {}):
            extra[key] = item
        else:
            object.__setattr__(twin, key, item)  # it may be frozen
    return twin

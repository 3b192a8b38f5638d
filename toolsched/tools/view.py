"""Checked arguments in JSON form, for the host's hooks, and the way back from an edited copy.

That form loses secrets, binary data and objects. So only what a hook has changed is taken from it.
"""

from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, RootModel

from toolsched.tools.arguments import canonical
from toolsched.values.plain import Plain, fields_of


class _JsonForm(Plain):
    has_gaps = False

    def convert(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray):
            with suppress(UnicodeDecodeError):
                return value.decode()  # as a model writes it
        parts = _parts(value)
        return super().convert(value) if parts is value else self(parts)

    def formless(self, value: Any) -> Any:
        self.has_gaps = True
        return super().formless(value)

    def failed(self, value: Any, error: Exception) -> str:
        self.has_gaps = True
        return f"[no JSON form for this {type(value).__name__}]"


def json_form(checked: dict[str, Any]) -> dict[str, Any]:
    """It shares nothing with the arguments."""
    return dict(_JsonForm()(checked))


def legible(checked: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """The JSON form, but as written where the check has made what has none, such as an iterator."""
    shown = {}
    for name, value in checked.items():
        form = _JsonForm()
        shown[name] = form(value)
        if form.has_gaps and name in written:
            shown[name] = form(written[name])
    return shown


def with_edits(written: Any, checked: Any, shown: Any, edited: Any) -> Any:
    """What was `written`, with the changes that lead from `shown` to `edited`.

    `shown` is the JSON form of `checked`, which is what the check made of `written`.
    """
    if is_same(shown, edited):
        return written
    parts = _parts(checked)
    if not (type(shown) is type(edited) is type(parts) and isinstance(parts, dict | list)):
        return edited
    if len(parts) != len(shown):
        return edited
    if isinstance(parts, list):
        return _edited_items(parts, shown, edited)
    members = dict(zip(shown, parts.values(), strict=True))
    given = written if type(written) is dict else members
    kept = {key: item for key, item in given.items() if key in edited or key not in shown}
    for key, item in edited.items():
        if key not in shown:
            kept[key] = item
        elif not is_same(shown[key], item):
            kept[key] = with_edits(given.get(key, members[key]), members[key], shown[key], item)
    return kept


def is_same(shown: Any, edited: Any) -> bool:
    return canonical(shown) == canonical(edited)


def _edited_items(parts: list[Any], shown: list[Any], edited: list[Any]) -> list[Any]:
    """An item is known by its form wherever it has moved to, and a changed one by its place."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for at, form in enumerate(shown):
        if at >= len(edited) or not is_same(form, edited[at]):
            places[canonical(form)].append(at)
    items = []
    for at, item in enumerate(edited):
        is_in_place = at < len(shown) and is_same(shown[at], item)
        if not is_in_place and (moved_from := places[canonical(item)]):
            items.append(parts[moved_from.popleft()])
        elif is_in_place or len(edited) == len(shown):
            items.append(with_edits(parts[at], parts[at], shown[at], item))
        else:
            items.append(item)
    return items


def _parts(value: Any) -> Any:
    """A container as a list or a dict, under the names that its input has. Any other as it is."""
    if isinstance(value, RootModel):
        return _parts(value.root)
    if isinstance(value, BaseModel):
        aliases = {name: f.validation_alias for name, f in type(value).model_fields.items()}
        names = {name: alias for name, alias in aliases.items() if isinstance(alias, str)}
        return {names.get(name, name): item for name, item in fields_of(value).items()}
    if isinstance(value, tuple | set | frozenset | deque):
        return list(value)
    return fields_of(value) or value

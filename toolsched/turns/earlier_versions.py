"""Reads records of versions 1 and 2, which had a file for each thing that happened to a call.

Such a record goes on where it lies: today's entries are added to its folder.
"""

import json
import re
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from toolsched.core.calls import UNKNOWN_EFFECT
from toolsched.spill.store import Store
from toolsched.turns.call_state import AskedApproval, CallState, StoredOutcome
from toolsched.values.text import digest, to_json

_FILE = re.compile(r".*/(\d+)\.(?:(\d+)\.)?(started|ok|error|asked|used)\.json")
_STARTED = b'{"v": 3}'

_has_version_1: WeakKeyDictionary[Store, bool] = WeakKeyDictionary()


def folder_of_version_1(store: Store, batch_id: str) -> str | None:
    """A version 1 record names no scope, so it is one turn for them all."""
    if store not in _has_version_1:
        _has_version_1[store] = store.exists("resume/v1")
    folder = f"resume/v1/{digest(batch_id)[:32]}"
    return folder if _has_version_1[store] and store.exists(f"{folder}/batch.json") else None


def calls_in(store: Store, names: list[str]) -> dict[int, CallState]:
    """A torn file counts as never written, but for `started`, whose name says it all."""
    calls: dict[int, dict[str, Any]] = {}
    files = [found for found in map(_FILE.fullmatch, names) if found]
    for file in sorted(files, key=lambda found: (int(found[2] or 0), found[3])):
        fields = calls.setdefault(int(file[1]), {})
        with suppress(ValueError, TypeError, KeyError):
            if file[3] == "started":
                fields["started"] = True
            elif file[3] == "used":
                fields["approval"] = fields["approval"].model_copy(update={"is_spent": True})
            elif file[3] == "asked":
                fields["approval"] = AskedApproval.model_validate_json(store.get(file[0]) or b"")
            else:  # `ok` comes after `error`
                fields["outcome"] = _outcome(json.loads(store.get(file[0]) or b""))
    return {position: CallState(**fields) for position, fields in calls.items()}


def mark_started(store: Store, folder: str, position: int) -> bool:
    """Keep a process of an earlier release from starting the call too, unless it has already."""
    return store.create(f"{folder}/{position}.started.json", _STARTED) == _STARTED


def _outcome(old: dict[str, Any]) -> StoredOutcome:
    fields = old | {"value_is": "media" if old["media"] else "text"}
    if "value" in old:
        fields |= {"value_is": "value", "value": to_json(old["value"])}
    if old["kind"] == "TimeoutError" and "may have taken effect" in old["text"]:
        fields["doubt"] = UNKNOWN_EFFECT
    return StoredOutcome.model_validate(fields)

"""Expires spills, turns' records and run logs. Files that toolsched did not name are left."""

import re
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from toolsched.core.errors import ConfigError
from toolsched.runlog import pins, presence
from toolsched.runlog.log import now
from toolsched.spill import locators
from toolsched.spill.policy import SpillPolicy
from toolsched.spill.store import DRAFT, NotStored, Store
from toolsched.turns import retention
from toolsched.turns.owner import is_recent_heartbeat
from toolsched.turns.questions import QuestionStore

_LOG = re.compile(r"runs/[0-9a-f-]+\.jsonl")
_SPILL = re.compile(rf"{locators.NAME.pattern}|v2/[0-9a-f-]+/[0-9a-f]{{16}}\.{DRAFT}")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_age(text: str) -> timedelta:
    if not (match := re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([smhdw])", text.strip())):
        raise ConfigError(f"{text!r} is not an age; write a number and s, m, h, d or w, as in 7d")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def prune(home: Path, policy: SpillPolicy, age: timedelta, *, dry_run: bool = False) -> list[str]:
    """Remove what has not been written for `age`, and return the locations.

    A run's files go together, as do a turn's: its record, its spills and its answers. Whatever an
    open run, a running turn or an open question needs stays.
    """
    store, logs = Store(policy), Store(SpillPolicy(url=str(home)))
    groups = defaultdict(list)
    for place, folder, pattern in [
        *((store, folder, _SPILL) for folder in locators.FOLDERS),
        (store, "resume", retention.NAME),
        (store, pins.FOLDER, pins.NAME),
        (store, "runs", _LOG),
        *([] if logs.root == store.root else [(logs, "runs", _LOG)]),
    ]:
        for name in filter(pattern.fullmatch, place.names(folder)):
            owner = Path(name).stem if folder == "runs" else Path(name).parent.name
            groups[owner].append((place, name))
    needed, owners = QuestionStore(store).owners()
    for name, owner in owners.items():
        groups[owner].append((store, name))
    pending = retention.turns_around(store, needed)
    for owner in needed | pending:
        groups.pop(owner, None)

    cutoff, removed = now() - age, []
    for owner, files in groups.items():
        with suppress(NotStored):  # another prune has got to them first
            is_old = all(place.modified(name) < cutoff for place, name in files)
            if is_old and not _is_in_use(store, owner, files, pending):
                for place, name in files:
                    if not dry_run:
                        place.remove(name)
                    removed.append(place.locator(name))
    return removed


def _is_in_use(store: Store, owner: str, files: list[tuple[Store, str]], pending: set[str]) -> bool:
    names = [name for _, name in files]
    return (
        any(_is_open_log(place, name) for place, name in files)
        or any(map(is_recent_heartbeat, names))
        or retention.is_needed(store, names, pending)
        or pins.is_pinned(store, owner)  # last, and listed afresh: a run may just have come
    )


def _is_open_log(place: Store, name: str) -> bool:
    if place.is_local and _LOG.fullmatch(name):
        with suppress(OSError), Path(place.locator(name).removeprefix("file://")).open("rb") as log:
            return bool(presence.is_held(log))
    return False


def amount(files: list[str], limits: list[str]) -> str:
    """As in "3 files and 1 limit"."""
    text = f"{len(files):,} file{'s' * (len(files) != 1)}"
    return text + (f" and {len(limits):,} limit{'s' * (len(limits) != 1)}" if limits else "")

"""Expires spills, resume records and run logs. Files that toolsched did not name are left."""

import re
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from toolsched.core.errors import ConfigError
from toolsched.runlog.log import now
from toolsched.spill import locators
from toolsched.spill.policy import SpillPolicy
from toolsched.spill.store import DRAFT, NotStored, Store
from toolsched.turns import retention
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

    A run's files go together, as do a turn's: its record, its spills and its answers. Whatever a
    running turn or an open question needs stays.
    """
    store, logs = Store(policy), Store(SpillPolicy(url=str(home)))
    groups = defaultdict(list)
    for place, folder, pattern in [
        *((store, folder, _SPILL) for folder in locators.FOLDERS),
        (store, "resume", retention.NAME),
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
    for files in groups.values():
        with suppress(NotStored):  # another prune has got to them first
            is_old = all(place.modified(name) < cutoff for place, name in files)
            if is_old and not retention.is_needed(store, [name for _, name in files], pending):
                for place, name in files:
                    if not dry_run:
                        place.remove(name)
                    removed.append(place.locator(name))
    return removed


def amount(files: list[str], limits: list[str]) -> str:
    """As in "3 files and 1 limit"."""
    text = f"{len(files):,} file{'s' * (len(files) != 1)}"
    return text + (f" and {len(limits):,} limit{'s' * (len(limits) != 1)}" if limits else "")

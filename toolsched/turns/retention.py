"""What pruning needs to know of turns."""

import re
from collections.abc import Iterable

from toolsched.spill.store import DRAFT, Store
from toolsched.turns.owner import is_gone
from toolsched.turns.record import FOLDER, entry_name, last_number, parse_entry

NAME = re.compile(
    r"resume/(v[12]|alive)/[0-9a-f]{32}/"
    rf"((batch|\d+(\.(started|ok|error|\d+\.(asked|used)))?)\.json|[0-9a-f]{{16}}\.{DRAFT})"
)
_HEADER = re.compile(r"(?:.*/)?(resume/v[12]/([0-9a-f]{32}))/batch\.json")


def turns_around(store: Store, keys: Iterable[str]) -> set[str]:
    """The keys of the turns whose tools run these turns."""
    headers = (parse_entry(store.get(entry_name(f"{FOLDER}/{key}", 0))) for key in keys)
    return {outer for header in headers if header for outer in header.within}


def is_needed(store: Store, names: list[str], pending: set[str]) -> bool:
    """Whether these files hold the record of a turn that may be running, or be sent again.

    A tool of a `pending` turn runs anew when that resumes, and sends all its own turns again.
    """
    for header in filter(None, map(_HEADER.fullmatch, names)):
        if pending and not pending.isdisjoint(turns_around(store, [header[2]])):
            return True
        last = entry_name(header[1], last_number(names))
        if (entry := parse_entry(store.get(last))) and entry.owner:
            return not is_gone(store, entry.owner, last)
    return False


def keys_among(locations: Iterable[str]) -> list[str]:
    """The keys of the turns whose records these files are."""
    return [header[2] for header in map(_HEADER.fullmatch, locations) if header]

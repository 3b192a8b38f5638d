"""Finds out whether an S3 server can keep turns at all.

A record rests on creating a file only if it is absent. Some servers take that condition and
overwrite all the same. There every delivery would believe itself the first, and run every write.
"""

import json
import secrets

from toolsched.core.errors import StoreError
from toolsched.spill.store import Store
from toolsched.values.text import utf8

_PROBE = "resume/probe.json"

_passed: set[str] = set()


def check_exclusive(store: Store) -> None:
    """Raise `StoreError` if the store overwrites. One that has passed is not asked again."""
    if store.key in _passed:
        return
    for _ in range(2):  # the first may really create it
        probe = utf8(json.dumps({"v": 1, "token": secrets.token_hex(16)}))
        if store.create(_PROBE, probe) != probe:
            _passed.add(store.key)
            return
    raise StoreError(
        f"the store {store.root} ignores If-None-Match, so it cannot keep a write from running "
        "twice. Upgrade its server, or give spill.url another store"
    )

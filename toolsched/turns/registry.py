"""Ties a turn to one store, by way of the server that all machines share.

Two machines with a store each would each make a record of the turn, and each run its writes. So
before a turn's first write, the server is told which store keeps it. The first store stands.
"""

import json
import secrets
from concurrent.futures import Future
from typing import Protocol

from toolsched.core.errors import StoreError
from toolsched.spill.store import Store
from toolsched.values.text import utf8

_IDENTITY = "resume/store.json"


class Registry(Protocol):
    """A server's list of turns."""

    def register(self, key: str, store_id: str) -> Future[str]:
        """Name the turn's store unless it has one, and give the one that it has.

        The future may hold a `ServerError`.
        """


def store_id(store: Store) -> str:
    """A random id that is kept in the store. Its URL would not do: any machine has that folder."""
    data = store.get(_IDENTITY) or store.create(
        _IDENTITY, utf8(json.dumps({"v": 1, "id": secrets.token_hex(16)}))
    )
    try:
        return str(json.loads(data)["id"])
    except (ValueError, KeyError, TypeError):
        raise StoreError(f"{store.locator(_IDENTITY)} is damaged; delete it") from None

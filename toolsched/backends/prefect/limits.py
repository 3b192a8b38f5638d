"""A scope's three concurrency limits on the server. Each is made on first use, and then kept.

`parallel` and `exclusive` are the limits of the tags that tasks carry.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote
from uuid import UUID

import httpx
from cachetools import LRUCache
from pydantic import BaseModel, TypeAdapter

from toolsched.backends.prefect.channel import AnswerLost, Channel, Unreachable
from toolsched.backends.prefect.internals import rest
from toolsched.backends.prefect.request_queue import Priority
from toolsched.core.errors import ServerError
from toolsched.core.leases import DEFAULT_SIZES, LEASE_SECONDS, Grant, Kind, Usage
from toolsched.processes import has_ended, signer

LIMITS_PATH = "/v2/concurrency_limits"
TAGGED: tuple[Kind, ...] = ("exclusive", "parallel")
REFUSED = (422, 423)  # more slots than the limit has; more than are free

_MISSING = [HTTPStatus.NOT_FOUND]
_MOST_KNOWN = 4096
_RENEWAL_SECONDS = 5  # after which a new try is likelier to get through
_RENEWALS_AT_ONCE = 4  # more would only contend for the lock of the server's lease storage
_LAST_REQUEST_SECONDS = 0.2  # for the server to finish what a process asked before it died


class ServerLimit(BaseModel):
    """A concurrency limit, as the server has it."""

    id: str
    name: str
    limit: int
    active_slots: int
    active: bool
    slot_decay_per_second: float
    updated: datetime


class _Granted(BaseModel):
    class Size(BaseModel):
        limit: int
        active: bool = True

    lease_id: UUID
    limits: list[Size]


LIMIT, LIMITS = TypeAdapter(ServerLimit), TypeAdapter(list[ServerLimit])
_GRANTED = TypeAdapter(_Granted)


def tag(scope: str | None, *, exclusive: bool) -> str:
    return ".".join(filter(None, ["toolsched", scope, "exclusive" if exclusive else "parallel"]))


def tag_of(scope: str, kind: Kind) -> str:
    return tag(scope, exclusive=kind == "exclusive")


def limit_name(scope: str, kind: Kind) -> str:
    if kind == "waiting":
        return f"toolsched.{scope}.waiting"
    return rest.limit_of_tag(tag_of(scope, kind))


def parse_name(name: str) -> tuple[str, Kind] | None:
    """The scope and the kind, if this is a scope's limit."""
    scope = name.partition(".")[2].rpartition(".")[0]
    return next(
        ((scope, kind) for kind in DEFAULT_SIZES if scope and limit_name(scope, kind) == name), None
    )


def usage_of(limit: ServerLimit | None, kind: Kind) -> Usage:
    """Nobody holds a limit that is missing, or that an operator has switched off."""
    if not (limit and limit.active):
        return Usage(DEFAULT_SIZES[kind], 0, active=not limit)
    return Usage(limit.limit, limit.active_slots, version=limit.updated)


def has_died(holder: UUID) -> bool:
    """Whether a lease's holder is a process of this machine that has ended."""
    return (pid := signer(holder)) is not None and has_ended(pid)


class ScopeLimits:
    """The limits of every scope on one server. Its coroutines run on the channel's loop."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._exists: LRUCache[str, bool] = LRUCache(_MOST_KNOWN)  # as far as is known
        self._leases: dict[str, tuple[str, Kind, UUID]] = {}  # the scope, kind and holder of each
        self._renewing = asyncio.Semaphore(_RENEWALS_AT_ONCE)

    async def find(self, name: str, priority: Priority) -> ServerLimit | None:
        return await self.channel.fetch(
            LIMIT, "GET", _path(name), priority=priority, expect=_MISSING
        )

    async def read(self, scope: str, kind: Kind, priority: Priority = Priority.LEASE) -> Usage:
        """Makes a missing limit, but for `waiting`: only a waiter needs that."""
        name = limit_name(scope, kind)
        # Look first, unless the scope is new: the server logs a traceback for a second create.
        if self._exists.get(name, True):
            if found := await self.find(name, priority):
                self._exists[name] = True
            if found or kind == "waiting":
                return usage_of(found, kind)
        if await self._create(scope, kind):
            return usage_of(None, kind)
        return await self.read(scope, kind, Priority.HOLDER)

    async def take(
        self, scope: str, kind: Kind, slots: int, holder: UUID, priority: Priority = Priority.LEASE
    ) -> Grant | None:
        """`holder` names no other lease of this limit. By it, a lease whose id is lost is found."""
        name = limit_name(scope, kind)
        if not self._exists.get(name):
            await self.read(scope, kind, priority)
            priority = Priority.HOLDER
        if not self._exists.get(name):
            await self._create(scope, kind)
        body = {"names": [name], "slots": slots, "lease_duration": LEASE_SECONDS}
        body["holder"] = rest.holder(holder)
        try:
            path = f"{LIMITS_PATH}/increment-with-lease"
            granted = await self.channel.fetch(
                _GRANTED, "POST", path, body, priority=priority, expect=REFUSED, only_once=True
            )
        except AnswerLost:
            if kind != "waiting":  # which shuts nobody out
                await self._revoke(scope, kind, holder)
            return None
        if not granted:
            return None
        if not granted.limits:  # it has been deleted, and a missing limit grants anything
            self._exists.pop(name, None)
            return await self.take(scope, kind, slots, holder)
        lease_id, size = str(granted.lease_id), granted.limits[0]
        if kind in TAGGED:
            self._leases[lease_id] = scope, kind, holder
        return Grant(lease_id, size.limit if size.active else DEFAULT_SIZES[kind])

    async def renew(self, lease_id: str) -> bool:
        """It waits only for other renewals. The server needs no database for it to clash in."""
        path, body = f"{LIMITS_PATH}/leases/{lease_id}/renew", {"lease_duration": LEASE_SECONDS}
        with suppress(TimeoutError):
            async with self._renewing, asyncio.timeout(_RENEWAL_SECONDS):
                answer = await self._ask("POST", path, body, None, expect=[HTTPStatus.GONE])
                return answer.is_success
        raise Unreachable("the Prefect server did not renew a lease in time")

    async def give_back(self, lease_id: str) -> None:
        try:
            await self._decrement(f"{LIMITS_PATH}/decrement-with-lease", {"lease_id": lease_id})
        except Unreachable:
            raise
        except ServerError:
            # That route divides by the limit, which an operator may have set to 0.
            if lease_id not in self._leases:
                raise
            await self._revoke(*self._leases[lease_id])
        self._leases.pop(lease_id, None)

    async def holders(self, scope: str, kind: Kind) -> list[UUID]:
        """The holder of each lease on the parallel or the exclusive limit."""
        path = rest.tag_path(tag_of(scope, kind))
        found = await self.channel.fetch(
            rest.TAG_LIMIT, "GET", path, priority=Priority.LEASE, expect=_MISSING
        )
        return found.active_slots if found else []

    async def reclaim(self, scope: str) -> None:
        """Give back the leases of this machine's processes that have died.

        Several waiters may try at once. The server lets only one make a limit of some name, and
        that one does it. Once it is done, the lease is gone and a further try does nothing.
        """
        await asyncio.sleep(_LAST_REQUEST_SECONDS)
        for kind in TAGGED:
            for holder in filter(has_died, await self.holders(scope, kind)):
                lock = {"name": f"toolsched-reclaim:{holder}", "limit": 0}
                made = await self._ask(
                    "POST", f"{LIMITS_PATH}/", lock, expect=[HTTPStatus.CONFLICT]
                )
                if made.is_success and await self._revoke(scope, kind, holder):
                    await self._ask("DELETE", _path(str(lock["name"])), expect=_MISSING)

    async def resize(self, scope: str, kind: Kind, limit: int) -> None:
        await self.read(scope, kind)
        await self._ask("PATCH", _path(limit_name(scope, kind)), {"limit": limit})

    async def free(self, scope: str, kind: Kind) -> None:
        """Empty a limit. A holder that is alive learns of it at its next renewal."""
        await self.read(scope, kind)
        if kind != "waiting":
            # Otherwise the leases would take back other holders' slots when they expire.
            await self._ask("POST", f"{rest.tag_path(tag_of(scope, kind))}/reset", {})
        path = _path(limit_name(scope, kind))
        await self._ask("PATCH", path, {"active_slots": 0}, expect=_MISSING)

    async def _revoke(self, scope: str, kind: Kind, holder: UUID) -> bool:
        """Give back the holder's lease, if it has one, without knowing the lease's id."""
        return await self._decrement(*rest.revocation(tag_of(scope, kind), holder))

    async def _decrement(self, path: str, body: dict[str, Any]) -> bool:
        """Says whether the server answered. If it did not, the lease is left to expire.

        The server frees the slots before it forgets the lease, so a second request that met the
        first would free another holder's.
        """
        with suppress(AnswerLost):
            await self.channel.request("POST", path, body, priority=Priority.HOLDER, only_once=True)
            return True
        return False

    async def _create(self, scope: str, kind: Kind) -> bool:
        body = {"name": limit_name(scope, kind), "limit": DEFAULT_SIZES[kind]}
        answer = await self._ask("POST", f"{LIMITS_PATH}/", body, expect=[HTTPStatus.CONFLICT])
        self._exists[limit_name(scope, kind)] = True
        for other in TAGGED if answer.is_success and kind in TAGGED else ():
            self._exists.setdefault(limit_name(scope, other), False)
        return answer.is_success

    async def _ask(
        self,
        method: str,
        path: str,
        body: Any = None,
        priority: Priority | None = Priority.HOLDER,
        *,
        expect: Collection[int] = (),
    ) -> httpx.Response:
        return await self.channel.request(method, path, body, priority=priority, expect=expect)


def _path(name: str) -> str:
    return f"{LIMITS_PATH}/{quote(name, safe=':@')}"

"""A scope's three concurrency limits on the server. Each is made on first use, and then kept.

`parallel` and `exclusive` are the limits of the tags that tasks carry.
"""

from collections import OrderedDict
from collections.abc import Collection
from http import HTTPStatus
from typing import Any
from urllib.parse import quote
from uuid import UUID

import httpx

from toolsched.backends.prefect.channel import AnswerLost, Channel
from toolsched.backends.prefect.outbox import Outbox
from toolsched.backends.prefect.request_queue import Priority
from toolsched.core.leases import DEFAULT_SIZES, LEASE_SECONDS, Grant, Kind, Usage

LIMITS_PATH = "/v2/concurrency_limits"
_REFUSED = (422, 423)  # more slots than the limit has; more than are free
_MOST_KNOWN = 256


def tag(scope: str | None, *, exclusive: bool) -> str:
    return ".".join(filter(None, ["toolsched", scope, "exclusive" if exclusive else "parallel"]))


def limit_name(scope: str, kind: Kind) -> str:
    if kind == "waiting":
        return f"toolsched.{scope}.waiting"
    return f"tag:{tag(scope, exclusive=kind == 'exclusive')}"


def parse_name(name: str) -> tuple[str, Kind] | None:
    """The scope and the kind, if this is a scope's limit."""
    scope = name.partition(".")[2].rpartition(".")[0]
    return next(
        ((scope, kind) for kind in DEFAULT_SIZES if scope and limit_name(scope, kind) == name), None
    )


class Limits:
    """The limits of one server. Its coroutines run on the channel's loop."""

    def __init__(self, channel: Channel, outbox: Outbox) -> None:
        self._channel = channel
        self._outbox = outbox
        self._known: OrderedDict[str, None] = OrderedDict()  # to exist, of those used last

    async def read(self, scope: str, kind: Kind, priority: Priority = Priority.LEASE) -> Usage:
        path = self._path(scope, kind)
        found = await self._ask("GET", path, priority=priority, expect=[HTTPStatus.NOT_FOUND])
        if found.status_code == HTTPStatus.NOT_FOUND:
            # Only a waiter makes that limit, so nobody waits if it is missing.
            if kind == "waiting" or await self._create(scope, kind):
                return Usage(DEFAULT_SIZES[kind], 0)
            return await self.read(scope, kind, Priority.HOLDER)
        self._remember(scope, kind)
        limit = found.json()
        if not limit["active"]:  # an operator has switched it off
            return Usage(DEFAULT_SIZES[kind], 0, active=False)
        return Usage(limit["limit"], limit["active_slots"])

    async def take(
        self, scope: str, kind: Kind, slots: int, holder: UUID, priority: Priority = Priority.LEASE
    ) -> Grant | None:
        """`holder` names no other lease of this limit. By it, a lease whose id is lost is found."""
        name = limit_name(scope, kind)
        if name not in self._known:
            await self.read(scope, kind, priority)
            priority = Priority.HOLDER
        if name not in self._known:
            await self._create(scope, kind)
        body = {"names": [name], "slots": slots, "lease_duration": LEASE_SECONDS}
        body["holder"] = {"type": "task_run", "id": str(holder)}
        try:
            path = f"{LIMITS_PATH}/increment-with-lease"
            answer = await self._ask(
                "POST", path, body, priority=priority, expect=_REFUSED, only_once=True
            )
        except AnswerLost:
            if kind != "waiting":  # which shuts nobody out
                await self._revoke(name, holder)
            return None
        if not answer.is_success:
            return None
        granted = answer.json()
        if not granted["limits"]:  # it has been deleted, and a missing limit grants anything
            self._known.pop(name, None)
            return await self.take(scope, kind, slots, holder)
        limit = granted["limits"][0]
        is_active = limit.get("active", True)
        return Grant(granted["lease_id"], limit["limit"] if is_active else DEFAULT_SIZES[kind])

    async def renew(self, lease_id: str) -> bool:
        path, body = f"{LIMITS_PATH}/leases/{lease_id}/renew", {"lease_duration": LEASE_SECONDS}
        return (await self._ask("POST", path, body, expect=[HTTPStatus.GONE])).is_success

    async def give_back(self, lease_id: str) -> None:
        await self._ask("POST", f"{LIMITS_PATH}/decrement-with-lease", {"lease_id": lease_id})

    async def resize(self, scope: str, kind: Kind, limit: int) -> None:
        await self.read(scope, kind)
        await self._ask("PATCH", self._path(scope, kind), {"limit": limit})

    async def free(self, scope: str, kind: Kind) -> None:
        """Empty a limit. A holder that is alive learns of it at its next renewal."""
        await self.read(scope, kind)
        if kind != "waiting":
            # Otherwise the leases would take back other holders' slots when they expire.
            name = quote(tag(scope, exclusive=kind == "exclusive"))
            await self._ask("POST", f"/concurrency_limits/tag/{name}/reset", {})
        await self._ask(
            "PATCH", self._path(scope, kind), {"active_slots": 0}, expect=[HTTPStatus.NOT_FOUND]
        )

    async def _revoke(self, name: str, holder: UUID) -> None:
        """Or the scope would stay shut until the lease expired, with nobody in it."""
        path = "/concurrency_limits/decrement"
        body = {"names": [name.removeprefix("tag:")], "task_run_id": str(holder)}
        self._outbox.post(path, body)  # again later, as the server may not have got to it yet
        await self._ask("POST", path, body)

    async def _create(self, scope: str, kind: Kind) -> bool:
        body = {"name": limit_name(scope, kind), "limit": DEFAULT_SIZES[kind]}
        answer = await self._ask("POST", f"{LIMITS_PATH}/", body, expect=[HTTPStatus.CONFLICT])
        self._remember(scope, kind)
        return answer.is_success

    def _remember(self, scope: str, kind: Kind) -> None:
        self._known[name := limit_name(scope, kind)] = None
        self._known.move_to_end(name)
        if len(self._known) > _MOST_KNOWN:
            self._known.popitem(last=False)

    def _path(self, scope: str, kind: Kind) -> str:
        return f"{LIMITS_PATH}/{quote(limit_name(scope, kind), safe=':@')}"

    async def _ask(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        priority: Priority = Priority.HOLDER,
        expect: Collection[int] = (),
        only_once: bool = False,
    ) -> httpx.Response:
        return await self._channel.request(
            method, path, body, priority=priority, expect=expect, only_once=only_once
        )

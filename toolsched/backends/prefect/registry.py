"""Which store keeps each turn, as a server knows it.

The turns are the inputs of one flow run. An input is created only if it is absent, and unlike a
variable or a run for each turn, it fills no page of the UI.
"""

import asyncio
import json
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

import httpx

from toolsched.backends.prefect.channel import Unreachable
from toolsched.backends.prefect.request_queue import Priority
from toolsched.backends.prefect.server import Server
from toolsched.core.errors import ServerError

_FLOW = "toolsched-turns"
_RUN = {
    "name": "which store keeps each turn",
    "idempotency_key": "v1",
    "state": {
        "type": "PENDING",
        "name": "Registry",
        "message": "toolsched keeps a list in this run. It never starts. Do not delete it.",
    },
}
_EXPECTED = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)

_runs: WeakKeyDictionary[Server, asyncio.Task[dict[str, Any]]] = WeakKeyDictionary()


class TurnRegistry:
    """A `Registry`. Its coroutines run on the channel's loop.

    Unless it `waits_for_server`, a turn goes on while the server is away, and is listed later.
    """

    def __init__(self, server: Server, *, waits_for_server: bool = True) -> None:
        self._server = server
        self._waits_for_server = waits_for_server

    def register(self, key: str, store_id: str) -> Future[str]:
        return self._server.start(self._register_or_defer(key, store_id))

    async def flow_run_id(self) -> str:
        """Of the run that holds the list, which is made on first use."""
        server, making = self._server, _runs.get(self._server)
        if not making or (making.done() and (making.cancelled() or making.exception())):
            making = _runs[server] = asyncio.create_task(server.create_flow_run(_FLOW, _RUN))
        return str((await making)["id"])

    async def forget(self, keys: Iterable[str], store_id: str) -> None:
        """Remove the turns of this store whose records have been pruned."""
        for key in keys:
            if await self._store_of(key) == store_id:
                await self._ask("DELETE", f"/{key}")

    async def _register_or_defer(self, key: str, store_id: str) -> str:
        server = self._server
        if self._waits_for_server:
            return await self._register(key, store_id)
        if not (server.channel.fault and server.outbox.is_away):
            with suppress(Unreachable):
                return await self._register(key, store_id)
        if (made := _runs.get(server)) and made.done() and not made.exception():
            server.outbox.post(f"/flow_runs/{made.result()['id']}/input", _entry(key, store_id))
        return store_id

    async def _register(self, key: str, store_id: str) -> str:
        for _ in range(2):
            if (await self._ask("POST", "", _entry(key, store_id))).is_success:
                return store_id
            if found := await self._store_of(key):
                return found
            _runs.pop(self._server, None)  # an operator has deleted the run
        raise ServerError(f"the Prefect server at {self._server.address} does not keep turns")

    async def _store_of(self, key: str) -> str | None:
        found = await self._ask("GET", f"/{key}")
        return str(found.json()) if found.is_success else None

    async def _ask(self, method: str, path: str, body: Any = None) -> httpx.Response:
        path = f"/flow_runs/{await self.flow_run_id()}/input{path}"
        return await self._server.channel.request(
            method, path, body, priority=Priority.LEASE, expect=_EXPECTED
        )


def _entry(key: str, store_id: str) -> dict[str, str]:
    return {"key": key, "value": json.dumps(store_id)}

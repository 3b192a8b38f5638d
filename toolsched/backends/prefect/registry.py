"""Which store keeps each turn, as a server knows it.

The turns are the inputs of one flow run. An input is created only if it is absent, and unlike a
variable or a run for each turn, it fills no page of the UI.
"""

import asyncio
import json
from collections.abc import Iterable
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

import httpx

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
    """A `Registry`. Its coroutines run on the channel's loop."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def register(self, key: str, store_id: str) -> Future[str]:
        return self._server.start(self._register(key, store_id))

    async def forget(self, keys: Iterable[str], store_id: str) -> None:
        """Remove the turns of this store whose records have been pruned."""
        for key in keys:
            if await self._store_of(key) == store_id:
                await self._ask("DELETE", f"/{key}")

    async def _register(self, key: str, store_id: str) -> str:
        for _ in range(2):
            body = {"key": key, "value": json.dumps(store_id)}
            if (await self._ask("POST", "", body)).is_success:
                return store_id
            if found := await self._store_of(key):
                return found
            _runs.pop(self._server, None)  # an operator has deleted the run
        raise ServerError(f"the Prefect server at {self._server.address} does not keep turns")

    async def _store_of(self, key: str) -> str | None:
        found = await self._ask("GET", f"/{key}")
        return str(found.json()) if found.is_success else None

    async def _ask(self, method: str, path: str, body: Any = None) -> httpx.Response:
        server = self._server
        making = _runs.get(server)
        if not making or (making.done() and (making.cancelled() or making.exception())):
            making = _runs[server] = asyncio.create_task(server.create_flow_run(_FLOW, _RUN))
        path = f"/flow_runs/{(await making)['id']}/input{path}"
        return await server.channel.request(
            method, path, body, priority=Priority.LEASE, expect=_EXPECTED
        )

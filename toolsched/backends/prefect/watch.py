"""The watch: finds what has been done to any of the process's open runs, and keeps them alive.

No worker does that for a flow run of ours. It counts the runs that should be running, in one
request for any number of them, and every other time also those in one other state. Only a count
that is off makes it read any run. It also keeps a local server from idling.
"""

import heapq
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from itertools import count
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter

from toolsched.backends.prefect import liveness
from toolsched.backends.prefect.channel import Channel
from toolsched.core.errors import ServerError
from toolsched.threads import new_future, supervised, wait_done

T = TypeVar("T")

_SECONDS = 1.0
_IDLE_SECONDS = 2.0
_IDLE_AFTER = 10.0  # seconds without a record of any call
_FEW = 25  # runs, which are read sooner than searched
_MOST_BEATS = 500

Listener = Callable[[dict[str, Any] | None], object]
"""Gets the run's state when its type has changed, and `None` when the run has been deleted."""


@dataclass(slots=True)
class _WatchedRun:
    listener: Listener
    deployment_id: str | None
    state_type: str = "RUNNING"
    heard_of: float = field(default_factory=time.monotonic)  # by the server


class _FlowRun(BaseModel):
    id: str
    state: dict[str, Any] | None


_COUNT, _FLOW_RUNS = TypeAdapter(int), TypeAdapter(list[_FlowRun])


class Watch:
    """Its requests wait for no other. It has tasks on the channel's loop while any run is open."""

    def __init__(
        self, channel: Channel, start: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self._channel = channel
        self._start = start
        self._lock = threading.Lock()
        self._runs: dict[str, _WatchedRun] = {}
        self._is_over: Future[None] = new_future()

    def add(self, flow_run_id: str, deployment_id: str | None, listener: Listener) -> None:
        with self._lock:
            if not self._runs:
                self._is_over = new_future()
                self._start(supervised("The watch of runs", partial(self._keep, self._is_over)))
                self._start(supervised("The heartbeat", partial(self._keep_alive, self._is_over)))
            self._runs[flow_run_id] = _WatchedRun(listener, deployment_id)

    def remove(self, flow_run_id: str) -> None:
        with self._lock:
            if self._runs.pop(flow_run_id, None) and not self._runs:
                self._is_over.set_result(None)

    async def _keep(self, is_over: Future[None]) -> None:
        for turn in count():
            is_idle = time.monotonic() - self._channel.recorded_at > _IDLE_AFTER
            if await wait_done(is_over, _IDLE_SECONDS if is_idle else _SECONDS):
                return
            by_type = defaultdict[str, list[str]](list)
            for id_, run in self._open_runs():
                by_type[run.state_type].append(id_)
            with suppress(ServerError):
                await self._check(by_type.pop("RUNNING", []), "RUNNING")
                if turn % 2 == 0 and (others := sorted(by_type)):
                    state_type = others[turn // 2 % len(others)]
                    await self._check(by_type[state_type], state_type)

    async def _keep_alive(self, is_over: Future[None]) -> None:
        """Apart from the watch proper, as a server may throttle events and nothing else."""
        while not await wait_done(is_over, _IDLE_SECONDS):
            with suppress(ServerError):
                await self._beat()

    def _open_runs(self) -> list[tuple[str, _WatchedRun]]:
        with self._lock:
            return list(self._runs.items())

    async def _check(self, ids: list[str], state_type: str) -> None:
        as_known = {"id": {"any_": ids}, "state": {"type": {"any_": [state_type]}}}
        if not ids or await self._search(_COUNT, "/flow_runs/count", as_known) == len(ids):
            return
        if len(ids) > _FEW:
            await self._check(ids[: len(ids) // 2], state_type)
            await self._check(ids[len(ids) // 2 :], state_type)
            return
        found = await self._search(_FLOW_RUNS, "/flow_runs/filter", {"id": {"any_": ids}})
        states = {each.id: each.state for each in found or ()}
        for id_ in ids:
            if not (run := self._runs.get(id_)):
                continue
            if (state := states.get(id_)) and state["type"] != run.state_type:
                run.state_type = state["type"]
                run.listener(state)
            elif not state and await self._is_deleted(id_):
                self.remove(id_)
                run.listener(None)

    async def _is_deleted(self, id_: str) -> bool:
        """A search may be answered by a replica, which does not have a new run yet."""
        path = f"/flow_runs/{id_}"
        answer = await self._channel.request(
            "GET", path, priority=None, expect=[HTTPStatus.NOT_FOUND]
        )
        return answer.status_code == HTTPStatus.NOT_FOUND

    async def _beat(self) -> None:
        """Once one heartbeat is due, those that are half due go with it."""
        now = time.monotonic()
        silent = [
            (run.heard_of, id_, run.deployment_id, run)
            for id_, run in self._open_runs()
            if run.deployment_id and now - run.heard_of >= liveness.BEAT_SECONDS / 2
        ]
        due = heapq.nsmallest(_MOST_BEATS, silent)
        if due and now - due[0][0] >= liveness.BEAT_SECONDS:
            beats = [liveness.heartbeat(id_, deployment_id) for _, id_, deployment_id, _ in due]
            await self._channel.request("POST", "/events", beats, priority=None)
            for *_, run in due:
                run.heard_of = now

    async def _search(self, shape: TypeAdapter[T], path: str, which: dict[str, Any]) -> T | None:
        return await self._channel.fetch(shape, "POST", path, {"flow_runs": which}, priority=None)

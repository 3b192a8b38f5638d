"""The watch: finds what has been done to any of the process's open runs, and keeps them alive.

No worker does that for a flow run of ours. While nothing changes, it takes at most two requests a
second for any number of runs, and they wait for no other. Each second it counts the runs that
should be running. In turn with that, it counts those in another state, or sends the heartbeats that
are due. Only a count that is off makes it read any run. It also keeps a local server from idling.
"""

import heapq
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import count
from typing import Any

from toolsched.backends.prefect import liveness
from toolsched.backends.prefect.channel import Channel
from toolsched.core.errors import ServerError
from toolsched.threads import new_future, wait_done

_SECONDS = 1.0
_FEW = 25  # runs, which are read sooner than searched
_MOST_BEATS = 500

Listener = Callable[[dict[str, Any] | None], object]
"""Gets the run's state when its type has changed, and `None` when the run has been deleted."""


@dataclass(slots=True)
class _Run:
    listener: Listener
    deployment_id: str | None
    state_type: str = "RUNNING"
    heard_of: float = field(default_factory=time.monotonic)  # by the server


class Watch:
    def __init__(
        self, channel: Channel, start: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self._channel = channel
        self._start = start
        self._lock = threading.Lock()
        self._runs: dict[str, _Run] = {}
        self._is_over: Future[None] = new_future()

    def add(self, flow_run_id: str, deployment_id: str | None, listener: Listener) -> None:
        with self._lock:
            if not self._runs:
                self._is_over = new_future()
                self._start(self._keep(self._is_over))
            self._runs[flow_run_id] = _Run(listener, deployment_id)

    def remove(self, flow_run_id: str) -> None:
        with self._lock:
            if self._runs.pop(flow_run_id, None) and not self._runs:
                self._is_over.set_result(None)

    async def _keep(self, is_over: Future[None]) -> None:
        for turn in count():
            if await wait_done(is_over, _SECONDS):
                return
            with self._lock:
                runs = dict(self._runs)
            by_type = defaultdict[str, list[str]](list)
            for id_, run in runs.items():
                by_type[run.state_type].append(id_)
            with suppress(ServerError):
                await self._check(by_type.pop("RUNNING", []), "RUNNING")
                if turn % 2:
                    await self._beat(runs)
                elif others := sorted(by_type):
                    state_type = others[turn // 2 % len(others)]
                    await self._check(by_type[state_type], state_type)

    async def _check(self, ids: list[str], state_type: str) -> None:
        as_known = {"id": {"any_": ids}, "state": {"type": {"any_": [state_type]}}}
        if not ids or await self._ask("/flow_runs/count", {"flow_runs": as_known}) == len(ids):
            return
        if len(ids) > _FEW:
            await self._check(ids[: len(ids) // 2], state_type)
            await self._check(ids[len(ids) // 2 :], state_type)
            return
        found = await self._ask("/flow_runs/filter", {"flow_runs": {"id": {"any_": ids}}})
        states = {each["id"]: each["state"] for each in found}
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

    async def _beat(self, runs: dict[str, _Run]) -> None:
        now = time.monotonic()
        quietest = heapq.nsmallest(_MOST_BEATS, runs.items(), key=lambda each: each[1].heard_of)
        due = [
            (run, liveness.heartbeat(id_, run.deployment_id))
            for id_, run in quietest
            if run.deployment_id and now - run.heard_of >= liveness.BEAT_SECONDS
        ]
        if due:
            await self._channel.request("POST", "/events", [beat for _, beat in due], priority=None)
        for run, _ in due:
            run.heard_of = now

    async def _ask(self, path: str, body: dict[str, Any]) -> Any:
        return (await self._channel.request("POST", path, body, priority=None)).json()

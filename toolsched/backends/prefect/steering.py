"""A flow run that is ours to steer: it is named for its calls, and follows what operators do.

That is an ad-hoc run, or a run of one of our deployable flows. A user's own flow is Prefect's.
"""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from http import HTTPStatus
from typing import Any
from uuid import uuid4

from prefect import Flow
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext, TagsContext

from toolsched.backends.prefect import internals, liveness
from toolsched.backends.prefect.request_queue import Priority
from toolsched.backends.prefect.server import Server
from toolsched.runlog.labels import RunLabels, name_for
from toolsched.runtime.pause import Pause
from toolsched.threads import new_future, wait_done

_NAME_AFTER_SECONDS = 2  # a stream's calls arrive one by one, and a run is renamed only once
_MOST_TOOLS = 100
_DEPLOYMENT = {
    "name": "ad-hoc",
    "description": (
        "Runs that programs start by themselves. They are filed here so that the UI offers Cancel "
        "and Pause. No worker serves this deployment, so do not start or retry a run of it."
    ),
}


async def _tool_calls() -> None:
    """Tool calls from a language model, run as fast as is safe."""


_FLOW = Flow(_tool_calls, name="toolsched", retries=0, persist_result=False)


async def new_flow_run(server: Server, labels: RunLabels) -> FlowRunContext:
    fields = {
        "name": labels.name or "no calls yet",
        "tags": sorted({*TagsContext.get().current_tags, *labels.tags}),
        "parameters": labels.metadata,
        "state": {"type": "RUNNING", "name": "Running"},
        "idempotency_key": str(uuid4()),
    }
    creating = server.start(server.create_flow_run(_FLOW.name, fields, partial(_ad_hoc, server)))
    await wait_done(creating)
    run = FlowRun.model_validate(creating.result())
    return internals.flow_context(_FLOW, run, server.sync_client)


async def _ad_hoc(server: Server, flow_id: str) -> dict[str, str]:
    """The UI offers Cancel only on a run that has a deployment."""
    ask = partial(server.channel.request, priority=Priority.START, expect=range(400, 500))
    found = await ask("GET", f"/deployments/name/{_FLOW.name}/{_DEPLOYMENT['name']}")
    if found.status_code == HTTPStatus.NOT_FOUND:
        found = await ask("POST", "/deployments/", _DEPLOYMENT | {"flow_id": flow_id})
    if not found.is_success:
        liveness.logger.warning(
            "The Prefect UI will offer no Cancel and mark no run Crashed: the server said %s to "
            "the deployment toolsched/ad-hoc.",
            found.status_code,
        )
        return {}
    await liveness.ensure_automation(server.channel, found.json()["id"])
    return {"deployment_id": found.json()["id"]}


class Steering:
    """With a `prefix`, the run gets the name of its calls after that."""

    def __init__(
        self, server: Server, run: FlowRun, prefix: str | None, warn: Callable[[str], None]
    ) -> None:
        self.cancelled: Future[None] = new_future()
        self.pause = Pause()
        self._server = server
        self._run = run
        self._path = f"/flow_runs/{run.id}"
        self._prefix = prefix
        self._warn = warn
        self._lock = threading.Lock()
        self._tools: Counter[str | None] = Counter()
        self._closed: Future[None] = new_future()
        deployment_id = str(run.deployment_id) if run.deployment_id else None
        server.watch.add(str(run.id), deployment_id, self._follow)

    def expect(self, tool: str | None) -> None:
        if self._prefix is None:
            return
        with self._lock:
            if not self._tools:
                self._server.start(self._name_soon())
            if tool in self._tools or len(self._tools) < _MOST_TOOLS:
                self._tools[tool] += 1

    def close(self, state: dict[str, Any] | None) -> None:
        self._server.watch.remove(str(self._run.id))
        self._name()
        with self._lock:
            self._closed.set_result(None)
            if state:
                self._set(state)

    async def _name_soon(self) -> None:
        await wait_done(self._closed, _NAME_AFTER_SECONDS)
        self._name()

    def _name(self) -> None:
        with self._lock:
            if self._prefix is not None and self._tools:
                self._run.name, self._prefix = self._prefix + name_for(self._tools), None
                self._server.outbox.post(self._path, {"name": self._run.name}, method="PATCH")

    def _follow(self, state: dict[str, Any] | None) -> None:
        kind = state["type"] if state else "CANCELLED"
        if self.cancelled.done():
            return
        if kind == "CRASHED":
            self._warn("The run was marked Crashed, but its process is alive, and goes on.")
            self._correct({"type": "PAUSED" if self.pause.is_on else "RUNNING"})
        elif kind == "SCHEDULED":  # resumed or retried, for a worker that must not get it
            self.pause.set(False)
            self._correct({"type": "RUNNING"})
        elif kind in ("RUNNING", "PAUSED"):
            self.pause.set(kind == "PAUSED")
            if state and (kept := internals.as_pause_in_process(state)):
                self._correct(kept)
        elif kind != "PENDING":
            self.cancelled.set_result(None)

    def _correct(self, state: dict[str, Any]) -> None:
        with self._lock:
            if not self._closed.done():
                self._set(state)
                self._server.outbox.flush()

    def _set(self, state: dict[str, Any]) -> None:
        self._server.outbox.post(f"{self._path}/set_state", {"state": state, "force": True})

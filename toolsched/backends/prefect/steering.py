"""A flow run that is ours to steer: it is named for its calls, and follows what operators do.

That is an ad-hoc run, or a run of one of our deployable flows. A user's own flow is Prefect's.
"""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from typing import Any

from toolsched.backends.prefect.outbox import RunRecords
from toolsched.backends.prefect.server import Server
from toolsched.runlog.labels import name_for
from toolsched.runlog.log import now
from toolsched.runtime.pause import Pause
from toolsched.threads import new_future, wait_done

_NAME_AFTER_SECONDS = 2  # a stream's calls arrive one by one, and a run is renamed only once
_CORRECTION_SECONDS = 1  # for the server to have our form of a pause before that is ended
_MOST_TOOLS = 100


class Steering:
    """With a `prefix`, the run gets the name of its calls after that."""

    def __init__(
        self, server: Server, records: RunRecords, prefix: str | None, warn: Callable[[str], None]
    ) -> None:
        self.cancelled: Future[None] = new_future()
        self.pause = Pause()
        self._server = server
        self._records = records
        self._prefix = prefix
        self._warn = warn
        self._lock = threading.Lock()
        self._tools: Counter[str | None] = Counter()
        self._closed: Future[None] = new_future()
        self._followed: Future[None] = new_future()  # done at the next change of state
        records.made.add_done_callback(self._watch)

    def expect(self, tool: str | None) -> None:
        if self._prefix is None:
            return
        with self._lock:
            if not self._tools:
                self._server.start(self._name_soon())
            if tool in self._tools or len(self._tools) < _MOST_TOOLS:
                self._tools[tool] += 1

    def close(self) -> None:
        self._name()
        with self._lock:
            self._closed.set_result(None)
            self._end_timeout()
            if run := self._records.flow_run:
                self._server.watch.remove(run["id"])

    def _watch(self, made: Future[dict[str, Any]]) -> None:
        run = made.result()
        with self._lock:
            if not self._closed.done():
                self._server.watch.add(run["id"], run["deployment_id"], self._follow)

    async def _name_soon(self) -> None:
        await wait_done(self._closed, _NAME_AFTER_SECONDS)
        self._name()

    def _name(self) -> None:
        with self._lock:
            if self._prefix is not None and self._tools:
                self._records.rename(self._prefix + name_for(self._tools))
                self._prefix = None

    def _follow(self, state: dict[str, Any] | None) -> None:
        kind = state["type"] if state else "CANCELLED"
        if self.cancelled.done():
            return
        if kind != "CRASHED":
            with self._lock:
                self._end_timeout()
        if kind == "CRASHED":
            self._warn("The run was marked Crashed, but its process is alive, and goes on.")
            self._correct({"type": "PAUSED" if self.pause.is_on else "RUNNING"})
        elif kind == "SCHEDULED":  # resumed or retried, for a worker that must not get it
            self.pause.set(False)
            self._correct({"type": "RUNNING"})
        elif kind in ("RUNNING", "PAUSED"):
            self.pause.set(kind == "PAUSED")
            if state and kind == "PAUSED":
                self._take_over_pause(state["state_details"])
        elif kind != "PENDING":
            self.cancelled.set_result(None)

    def _take_over_pause(self, details: dict[str, Any]) -> None:
        """Keep the promise of the UI's dialog, that the run resumes by itself after its timeout.

        Left as it is, the pause would fail the run then, and Resume would call for a worker.
        """
        if timeout := details.get("pause_timeout"):
            until = datetime.fromisoformat(timeout)
            message = f"It resumes by itself on {until:%Y-%m-%d at %H:%M:%S %Z}."
            self._correct({"type": "PAUSED", "message": message})
            self._server.start(self._resume_at(until, self._followed))
        elif details.get("pause_reschedule"):
            self._correct({"type": "PAUSED"})

    async def _resume_at(self, until: datetime, changed: Future[None]) -> None:
        """The server resumes only a run that is still paused, so this undoes no Cancel."""
        seconds = max((until - now()).total_seconds(), _CORRECTION_SECONDS)
        if not await wait_done(changed, seconds) and (run := self._records.flow_run):
            self._records.request("POST", f"/flow_runs/{run['id']}/resume", {})

    def _end_timeout(self) -> None:
        followed, self._followed = self._followed, new_future()
        followed.set_result(None)

    def _correct(self, state: dict[str, Any]) -> None:
        with self._lock:
            if not self._closed.done():
                self._server.outbox.correct(self._records, state)

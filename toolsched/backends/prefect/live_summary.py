"""`LiveSummary`: keeps the summary on the server up to date while its run is open.

A failure or a large value shows within seconds, and other calls within a minute. A run that ends
before then costs only its last summary.
"""

import threading
import time
from concurrent.futures import Future

from toolsched.backends.prefect.outbox import RunRecords
from toolsched.backends.prefect.server import Server
from toolsched.backends.prefect.summary import Summary
from toolsched.backends.prefect.tags import HAS_FAILURES
from toolsched.runlog.log import now
from toolsched.threads import new_future, supervised, wait_done
from toolsched.values.text import tally

_KEY = "toolsched-summary"
_LOOK_SECONDS = 2
_NOTABLE_SECONDS, _PLAIN_SECONDS = 10, 60  # the least since the last summary


class LiveSummary:
    """Its methods return at once, from any thread."""

    def __init__(self, server: Server, records: RunRecords, summary: Summary, run_id: str) -> None:
        self._server = server
        self._records = records
        self._summary = summary
        self._run_id = run_id
        self._lock = threading.Lock()
        self._closed: Future[None] = new_future()
        self._due: float | None = None
        self._published_at: float | None = None
        self._is_tagged = False

    def changed(self, *, is_notable: bool) -> None:
        last = self._published_at
        if is_notable:
            due = last + _NOTABLE_SECONDS if last else 0
        else:
            due = time.monotonic() + _PLAIN_SECONDS
        with self._lock:
            if self._due is None and not self._closed.done():
                self._server.start(supervised("Updating a run's summary", self._publish_when_due))
            self._due = due if self._due is None else min(due, self._due)

    def close(self) -> None:
        with self._lock:
            self._closed.set_result(None)
            self._publish("")

    async def _publish_when_due(self) -> None:
        while not await wait_done(self._closed, _LOOK_SECONDS):
            with self._lock:
                if self._closed.done() or self._due is None:
                    return
                is_ready = self._records.flow_run and not self._records.outbox.is_away
                if is_ready and time.monotonic() >= self._due and self._server.summaries.take():
                    self._due = None
                    self._publish(f". Still running at {now():%H:%M:%S} UTC")
                    self._tag()
                    return

    def _publish(self, remark: str) -> None:
        if markdown := self._summary.markdown():
            about = tally(self._summary.counts) + remark
            artifact = {"key": _KEY, "type": "markdown", "description": about, "data": markdown}
            marks = {"metadata_": {"run": self._run_id}, "replaces": bool(self._published_at)}
            self._records.attach(artifact | marks)
            self._published_at = time.monotonic()

    def _tag(self) -> None:
        """A new name for the state Running might undo an operator's Pause, so it is a tag."""
        run, tags = self._records.flow_run, self._records.fields.get("tags")
        if run and tags is not None and self._summary.has_failures and not self._is_tagged:
            self._is_tagged = True
            body = {"tags": [*tags, HAS_FAILURES]}
            self._records.request("PATCH", f"/flow_runs/{run['id']}", body)

"""The back end that records nothing beyond the run's log, and needs no server."""

import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from uuid import uuid4

from toolsched.core.calls import Outcome, Status
from toolsched.runlog.durable import Part
from toolsched.runlog.entry import Cause, LogEntry
from toolsched.runlog.labels import RunLabels
from toolsched.runtime.pause import Pause
from toolsched.runtime.protocols import Ending, Leases, NoLeases, Recorder, Task
from toolsched.spill.spiller import Bounded, Saved
from toolsched.spill.store import Store
from toolsched.threads import new_future
from toolsched.values.text import printable

logger = logging.getLogger("toolsched")


class InProcess:
    """A `Backend`."""

    forms = registry = None

    async def record(
        self, labels: RunLabels, scope: str | None, inherited: Recorder | None, *, wants_url: bool
    ) -> Recorder:
        return _Unrecorded()

    def lease(self, scope: str | None) -> Leases:
        return NoLeases()

    def rate_limit(self, tool: str, per_second: float) -> None:
        pass


class _Unrecorded:
    flow_run_id = url = None

    def __init__(self) -> None:
        self.run_id = str(uuid4())
        self.cancelled: Future[None] = new_future()
        self.pause = Pause()

    def expect(self, entry: LogEntry, *, is_known: bool) -> None:
        pass

    def waiting(self, task: Task, cause: Cause) -> bool:
        return False

    def viewer_url(self, store: Store) -> None:
        pass

    async def run(self, task: Task, body: Callable[[], Awaitable[Outcome]]) -> None:
        await body()

    def count_another_attempt(self) -> None:
        pass

    async def show(self, task: Task, outcome: Outcome, is_worthwhile: Callable[[], bool]) -> None:
        pass

    def warn(self, message: str) -> None:
        logger.warning("%s", printable(message))

    def started(self, entry: LogEntry) -> None:
        pass

    def spilled(self, entry: LogEntry, part: Part, saved: Saved, preview: str) -> None:
        pass

    def settled(self, entry: LogEntry, status: Status, result: Bounded, data: list[Saved]) -> None:
        pass

    def close(self, ending: Ending, message: str) -> None:
        pass

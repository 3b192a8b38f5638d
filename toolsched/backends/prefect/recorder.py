"""Records a run as a flow run: one of our own, or the one that we were called in.

Prefect's flow engine is not used: it wants a function where an open run is a block, and it loses a
flow's value when the server goes away.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from enum import Enum, auto

from prefect.context import FlowRunContext

from toolsched.backends.prefect import internals, lines
from toolsched.backends.prefect.artifacts import Report
from toolsched.backends.prefect.deployments import is_deployed
from toolsched.backends.prefect.forms import PausedRuns
from toolsched.backends.prefect.liveness import WITH_FAILURES, ensure_automation
from toolsched.backends.prefect.rates import ServerRate, rate_limit_name
from toolsched.backends.prefect.server import Server
from toolsched.backends.prefect.steering import Steering, new_flow_run
from toolsched.backends.prefect.tasks import Tasks
from toolsched.core.calls import Outcome, Status
from toolsched.localserver import control
from toolsched.runlog.entry import Cause
from toolsched.runlog.labels import RunLabels
from toolsched.runtime.pause import Pause
from toolsched.runtime.protocols import Ending, Leases, NoLeases, Recorder, Task
from toolsched.settings import Settings
from toolsched.spill.store import Store
from toolsched.threads import new_future, wait_done
from toolsched.values.text import to_json


class _Role(Enum):
    """A run's part in its flow run."""

    OWNER = auto()
    DEPLOYED = auto()  # a worker runs one of our flows, which is this run
    GUEST = auto()


class OnPrefect:
    """A `Backend`."""

    def __init__(self, server: Server, settings: Settings) -> None:
        self._server = server
        self._settings = settings
        self.forms = PausedRuns(server)

    async def record(self, labels: RunLabels, inherited: Recorder | None) -> Recorder:
        context = inherited.context if isinstance(inherited, FlowRecorder) else FlowRunContext.get()
        if not (context and context.flow_run):
            context = await new_flow_run(self._server, labels)
            recorder = FlowRecorder(self._server, self._settings, context, labels, _Role.OWNER)
            await recorder.tasks.prepare()
            return recorder
        role = _Role.DEPLOYED if not inherited and is_deployed(context) else _Role.GUEST
        if role is _Role.DEPLOYED:
            internals.ignore_suspension(context)
            deployment_id = str(context.flow_run.deployment_id)
            await wait_done(
                self._server.start(ensure_automation(self._server.channel, deployment_id))
            )
        return FlowRecorder(self._server, self._settings, context, labels, role)

    def lease(self, scope: str | None) -> Leases:
        if scope is None or not self._settings.leases:
            return NoLeases()
        keeper = self._server.keeper(scope)
        keeper.open()
        return keeper

    def rate_limit(self, tool: str, per_second: float) -> ServerRate | None:
        is_shared = self._settings.leases
        return ServerRate(self._server, rate_limit_name(tool), per_second) if is_shared else None


class FlowRecorder:
    """A `Recorder`. Whatever it sends goes through the server's outbox."""

    def __init__(
        self,
        server: Server,
        settings: Settings,
        context: FlowRunContext,
        labels: RunLabels,
        role: _Role,
    ) -> None:
        run = context.flow_run
        assert run
        self.context = context
        self.flow_run_id = str(run.id)
        # One flow run may be joined by many runs, each with a log of its own.
        self.run_id = self.flow_run_id + ("" if role is _Role.OWNER else f"-{secrets.token_hex(3)}")
        self.url = server.run_url(self.flow_run_id)
        self._server = server
        self._settings = settings
        self._role = role
        self.tasks = Tasks(server, context)
        report = self._report = Report(server, self.flow_run_id, settings.ui_preview_bytes)
        self.warn, self.spilled = report.warn, report.spilled
        self.started, self.settled = report.started, report.settled

        self._steering = None
        if role is _Role.OWNER:
            self._steering = Steering(server, run, None if labels.name else "", self.warn)
        elif role is _Role.DEPLOYED:  # its name may be an operator's, or be that of a first attempt
            prefix = None if ": " in run.name else f"{run.name}: "
            self._steering = Steering(server, run, prefix, self.warn)
        elif labels.tags or labels.metadata:
            report.log(logging.INFO, f"A toolsched run begins: {to_json(vars(labels))}")
        self.cancelled: Future[None] = self._steering.cancelled if self._steering else new_future()
        self.pause = self._steering.pause if self._steering else Pause()

    def expect(self, tool: str | None) -> None:
        if self._steering:
            self._steering.expect(tool)

    def waiting(self, task: Task, cause: Cause) -> bool:
        if is_shown := self._server.waits_shown.take():
            why, entry = lines.told(cause, self._settings.ui_preview_bytes), task.entry
            self.tasks.waiting(task, why)
            line = f"{lines.call_name(entry)}: waiting, as {why}"
            self._report.log(logging.INFO, line, entry.task_run_id)
        return is_shown

    def viewer_url(self, store: Store) -> str | None:
        return control.viewer_url(self._settings.home, self._server.api_url, store)

    async def has_room(self) -> None:
        await self._server.outbox.has_room()

    async def run(self, task: Task, body: Callable[[], Awaitable[Outcome]]) -> None:
        await self.tasks.run(task, body)

    def count_another_attempt(self) -> None:
        internals.count_another_attempt()

    async def show(self, task: Task, outcome: Outcome, is_worthwhile: Callable[[], bool]) -> None:
        await self.tasks.show(task, outcome, is_worthwhile)

    def close(self, ending: Ending, message: str, counts: Counter[Status]) -> Future[None]:
        self._report.summarise(counts)
        has_failures = ending == "Completed" and self._report.summary.has_failures
        name = WITH_FAILURES if has_failures else ending
        state = {"type": ending.upper(), "name": name, "message": message}
        if self._steering:
            # A worker ends a deployed run, but would know nothing of a cancelled one's calls.
            is_cancel = ending == "Cancelled" and (
                self.cancelled.done() or internals.worker_has_cancelled()
            )
            if is_cancel and self._role is _Role.DEPLOYED:  # it may yet replace the message
                self._report.log(logging.WARNING, f"Cancelled after {message}")
            self._steering.close(state if self._role is _Role.OWNER or is_cancel else None)
        return self._server.outbox.flush()

"""Records a run as a flow run: one of our own, or the one that we were called in.

Prefect's flow engine is not used: it wants a function where an open run is a block, it makes its
flow run before any work starts, and it loses a flow's value when the server goes away.
"""

import asyncio
import logging
import secrets
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any
from uuid import UUID, uuid4

from cachetools import TTLCache
from prefect.context import FlowRunContext, TagsContext

from toolsched.backends.prefect import ad_hoc, lines, scopes, tags
from toolsched.backends.prefect.artifacts import Report
from toolsched.backends.prefect.deployments import is_deployed
from toolsched.backends.prefect.forms import PausedRuns
from toolsched.backends.prefect.internals import engine, flows
from toolsched.backends.prefect.liveness import DEFERRED, MARK_CRASHED, WITH_FAILURES
from toolsched.backends.prefect.outbox import RunRecords
from toolsched.backends.prefect.parcel import Json
from toolsched.backends.prefect.rates import ServerRate, rate_limit_name
from toolsched.backends.prefect.registry import TurnRegistry
from toolsched.backends.prefect.server import Server
from toolsched.backends.prefect.steering import Steering
from toolsched.backends.prefect.tasks import Tasks
from toolsched.core.calls import Outcome, Status
from toolsched.core.errors import ServerError
from toolsched.localserver import control
from toolsched.runlog.entry import Cause, LogEntry
from toolsched.runlog.labels import RunLabels, name_prefix
from toolsched.runlog.log import log_name
from toolsched.runtime.pause import Pause
from toolsched.runtime.protocols import Ending, Leases, NoLeases, Recorder, Task
from toolsched.settings import Settings
from toolsched.spill.spiller import Bounded, Saved
from toolsched.spill.store import Store
from toolsched.threads import new_future, wait_done
from toolsched.values.text import label, to_json

_PREPARE_SECONDS = 10
_HOLDERS_SECONDS = 10
_MOST_NAMED = 3
_MOST_PENDING = 1000
_AFTER_APPROVAL = (
    "A call waits for approval, and this run will not go on. Answer it at the link in this log. "
    "The call runs when its program sends the turn again, in a new run with the same "
    "`batch:` tag. Retry does nothing here."
)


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
        self.forms = PausedRuns(server, settings.ui_preview_bytes > 0, settings)
        self.registry = TurnRegistry(server, waits_for_server=settings.leases)

    async def prepare(self) -> None:
        """Do now what the first turn would have to."""
        await self._server.prepare()
        if not self._server.channel.fault:
            await wait_done(self._server.start(self.registry.flow_run_id()), _PREPARE_SECONDS)

    async def record(
        self, labels: RunLabels, scope: str | None, inherited: Recorder | None, *, wants_url: bool
    ) -> Recorder:
        server = self._server
        context = inherited.context if isinstance(inherited, FlowRecorder) else FlowRunContext.get()
        if not (context and context.flow_run):
            role, records = _Role.OWNER, _new_run(server, labels, scope)
            if wants_url:
                await server.outbox.wait_for_flow_run(records)
            context = _context(server, records)
        elif isinstance(context, flows.OwnFlowContext):
            host: RunRecords = context.owner
            role, records = _Role.GUEST, host.guest(server.outbox)
            if host.outbox is not server.outbox:  # as in a forked child
                context = _context(server, records)
        else:
            role = _Role.DEPLOYED if not inherited and is_deployed(context) else _Role.GUEST
            records = _of_flow(server, context)
        if role is _Role.DEPLOYED:
            assert records.flow_run
            flows.ignore_suspension(context)
            deployment_id = records.flow_run["deployment_id"]
            ensuring = MARK_CRASHED.ensure(server.channel, "deployment", deployment_id)
            await wait_done(server.start(ensuring))
        return FlowRecorder(server, self._settings, context, records, labels, scope, role)

    def lease(self, scope: str | None) -> Leases:
        if scope is None or not self._settings.leases:
            return NoLeases()
        return self._server.keeper(scope)

    def rate_limit(self, tool: str, per_second: float) -> ServerRate | None:
        is_shared = self._settings.leases
        return ServerRate(self._server, rate_limit_name(tool), per_second) if is_shared else None


def _new_run(server: Server, labels: RunLabels, scope: str | None) -> RunRecords:
    fields = {
        "name": labels.name or "no calls yet",
        "tags": sorted({*TagsContext.get().current_tags, *labels.tags, *tags.of_scope(scope)}),
        "parameters": labels.metadata,
    }
    server.outbox.begin(records := RunRecords(server.outbox, str(uuid4()), fields))
    return records


def _of_flow(server: Server, context: FlowRunContext) -> RunRecords:
    """For a flow run that Prefect's engine has made."""
    assert context.flow_run
    run = context.flow_run.model_dump(
        mode="json", include={"id", "name", "flow_id", "deployment_id"}
    )
    made = run | {"flow_name": context.flow.name if context.flow else None}
    return RunRecords(server.outbox, run["id"], made=made)


def _context(server: Server, records: RunRecords) -> FlowRunContext:
    fields = records.fields | {"id": UUID(records.key), "idempotency_key": records.key}
    return flows.flow_context(
        ad_hoc.FLOW, fields, records.fetch_flow_run, server.sync_client, records
    )


class FlowRecorder:
    """A `Recorder`. Whatever it sends goes through the server's outbox."""

    def __init__(
        self,
        server: Server,
        settings: Settings,
        context: FlowRunContext,
        records: RunRecords,
        labels: RunLabels,
        scope: str | None,
        role: _Role,
    ) -> None:
        self.context = context
        self._server = server
        self._settings = settings
        self._records = records
        self._role = role
        self._last_turn = 0
        self._pending: set[str] = set()  # the batch ids of turns that have come back pending
        self._holders: TTLCache[str, Future[str]] = TTLCache(8, _HOLDERS_SECONDS)  # by scope
        # One flow run may be joined by many runs, each with a log of its own.
        suffix, made = "" if role is _Role.OWNER else f"-{secrets.token_hex(3)}", self.flow_run_id
        self.run_id = (made or records.key) + suffix
        if not made:
            records.run_logs.append(str(settings.home / log_name(self.run_id)))
        self.tasks = Tasks(server, context, records.state)
        report = self._report = Report(server, records, self.run_id, settings.ui_preview_bytes)
        self.warn, self.spilled = report.warn, report.spilled
        self.started = report.started

        self._steering = None
        if role is _Role.OWNER:
            prefix = None if labels.name else name_prefix(scope, settings.scope)
            self._steering = Steering(server, records, prefix, self.warn)
        elif role is _Role.DEPLOYED:  # its name may be an operator's, or be that of a first attempt
            assert context.flow_run
            prefix = None if ": " in (name := context.flow_run.name) else f"{name}: "
            self._steering = Steering(server, records, prefix, self.warn)
        elif labels.tags or labels.metadata:
            report.log(logging.INFO, f"A toolsched run begins: {to_json(vars(labels))}")
        self.cancelled: Future[None] = self._steering.cancelled if self._steering else new_future()
        self.pause = self._steering.pause if self._steering else Pause()

    @property
    def flow_run_id(self) -> str | None:
        return str(run["id"]) if (run := self._records.flow_run) else None

    @property
    def url(self) -> str | None:
        return self._server.run_url(id_) if (id_ := self.flow_run_id) else None

    def expect(self, entry: LogEntry, *, is_known: bool) -> None:
        if self._steering:
            self._steering.expect(entry.tool if is_known else None)
        if (turn := entry.turn).number > self._last_turn:
            self._last_turn = turn.number
            self._pending.discard(turn.batch_id or "")
            if turn.is_whole_run and self._role is _Role.OWNER:
                self._records.tag(tags.of_batch(turn.batch_id))
            elif not turn.is_whole_run and (turn.labels.tags or turn.labels.metadata):
                self._report.log(logging.INFO, lines.of_turn(turn))

    def settled(self, entry: LogEntry, status: Status, result: Bounded, data: list[Saved]) -> None:
        if status == "pending" and len(self._pending) < _MOST_PENDING:
            self._pending.add(entry.turn.batch_id or "")
        self._report.settled(entry, status, result, data)

    def waiting(self, task: Task, cause: Cause) -> bool:
        if is_shown := self._server.waits_shown.take():
            entry = task.entry
            why = lines.told(cause, entry.holder_behind(cause), self._settings.ui_preview_bytes)
            self.tasks.waiting(task, why)
            line = f"{lines.about(entry, 'waiting')}, as {why}"
            self._report.log(logging.INFO, line, entry.task_run_id)
            if cause.is_elsewhere and task.scope:
                self._server.start(self._name_holders(entry, task.scope))
        return is_shown

    async def _name_holders(self, entry: LogEntry, scope: str) -> None:
        """Tell which runs hold the scope. The calls that wait together share one search."""
        if scope not in self._holders and self._server.holders_shown.take():
            self._holders[scope] = self._server.start(self._find_holders(scope))
        search = self._holders.get(scope)
        holder = await asyncio.wrap_future(search) if search else "`toolsched limits`"
        if holder and not (entry.started or entry.ended):
            entry.holder = holder
            line = f"{lines.about(entry, 'waiting')}. See {holder}"
            self._report.log(logging.INFO, line, entry.task_run_id)

    async def _find_holders(self, scope: str) -> str:
        with suppress(ServerError, ValueError):  # or an answer that is no JSON
            runs = (await scopes.holders(self._server, scope)).runs
            others = [run for run in runs if run.id != self.flow_run_id][:_MOST_NAMED]
            return " and ".join(map(_describe, others))
        return ""

    def viewer_url(self, store: Store) -> str | None:
        return control.viewer_url(self._settings.home, self._server.api_url, store)

    async def run(self, task: Task, body: Callable[[], Awaitable[Outcome]]) -> None:
        await self.tasks.run(task, body)

    def count_another_attempt(self) -> None:
        engine.count_another_attempt()

    async def show(self, task: Task, outcome: Outcome, is_worthwhile: Callable[[], bool]) -> None:
        await self.tasks.show(task, outcome, is_worthwhile)

    def close(self, ending: Ending, message: str) -> None:
        self._report.queue.when_idle(partial(self._end, ending, message))

    def _end(self, ending: Ending, message: str) -> None:
        self._report.live_summary.close()
        name: str = ending
        if ending == "Completed" and self._pending and self._role is _Role.OWNER:
            name, message = DEFERRED, f"{message}. It waits for approval: see its log"
            self._report.log(logging.WARNING, _AFTER_APPROVAL)
        if ending == "Completed" and self._report.summary.has_failures:
            name = WITH_FAILURES
        state = {"type": ending.upper(), "name": name, "message": message}
        # A worker ends a deployed run, but would know nothing of a cancelled one's calls.
        has_worker = self._role is _Role.DEPLOYED
        is_cancel = ending == "Cancelled" and (
            self.cancelled.done() or flows.worker_has_cancelled()
        )
        if has_worker and is_cancel:  # it may yet replace the message
            self._report.log(logging.WARNING, f"Cancelled after {message}")
        writes = self._report.still_running.copy()
        if self._role is _Role.OWNER and ending == "Cancelled" and writes:
            self._end_after(writes, state)
        else:
            is_ours_to_end = self._role is _Role.OWNER or (has_worker and is_cancel)
            self._send_end(state if is_ours_to_end else None)

    def _end_after(self, writes: dict[Future[Any], LogEntry], state: Json) -> None:
        """A run is Cancelling until its writes have stopped, or its process has."""
        names = ", ".join(map(lines.call_name, list(writes.values())[:_MOST_NAMED]))
        waiting = {"type": "CANCELLING", "message": f"{state['message']}. Still running: {names}"}
        self._server.outbox.correct(self._records, waiting)
        ended: Future[None] = new_future()
        first = threading.Lock()

        def end() -> None:
            if first.acquire(blocking=False):
                self._send_end(state)
                ended.set_result(None)

        def end_if_last(_: object) -> None:
            if all(write.done() for write in writes):
                end()

        self._server.stopping.add(ended, end)
        for write in writes:
            write.add_done_callback(end_if_last)

    def _send_end(self, state: Json | None) -> None:
        if self._steering:
            self._steering.close()
        self._records.end(state)


def _describe(run: scopes.Holder) -> str:
    calls = f"{label(', '.join(run.calls), 200)} of " if run.calls else ""
    return f"{calls}run '{label(run.name, 200)}' {run.url}"

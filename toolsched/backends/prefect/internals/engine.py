"""Prefect's task engine, without the parts that toolsched does itself."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from prefect import Task
from prefect._flow_run_suspension import FlowRunSuspensionRequest
from prefect._internal.uuid7 import uuid7
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.objects import FlowRun, State, TaskRun, TaskRunPolicy, TaskRunResult
from prefect.concurrency.context import ConcurrencyContext
from prefect.context import FlowRunContext, TagsContext, TaskRunContext
from prefect.futures import PrefectFuture
from prefect.states import Pending, Running
from prefect.task_engine import AsyncTaskRunEngine
from prefect.telemetry.run_telemetry import RunTelemetry
from pydantic import BaseModel, PrivateAttr

from toolsched.backends.prefect.internals.events import state_event
from toolsched.backends.prefect.parcel import Json

Emit = Callable[[UUID, Callable[[], Json]], None]
"""Takes a task run's id, and what makes the event of its latest state."""


class _CallRun(TaskRun):
    """A task run that asks for its flow run's id only if a tool wants it, since that may wait."""

    _flow_run: FlowRun = PrivateAttr()


_CallRun.flow_run_id = property(lambda run: run._flow_run.id)  # type: ignore[assignment]

_NO_SPAN = RunTelemetry(_enabled=False)  # a call has one of its own, on every back end
_NEVER_SUSPENDED = FlowRunSuspensionRequest()
_RUNNING: State[Any] = Running()
_BLANK_RUN = _CallRun(
    task_key="",
    dynamic_key="",
    state=Pending(),
    empirical_policy=TaskRunPolicy(retries=0, retry_delay=0),
)


class _FaultsOnly(logging.Logger):
    """The engine's lines cost a log record each, and would say what the states say.

    It also logs, and swallows, what a task raises. That would be a fault of ours, and must be seen.
    """

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.ERROR

    def handle(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            logging.getLogger("toolsched").handle(record)


_ENGINE_LOGGER = _FaultsOnly("toolsched.backends.prefect")


class _Engine(AsyncTaskRunEngine[..., Any]):
    flow: FlowRunContext
    late_tags: list[str]
    emit: Emit

    @asynccontextmanager
    async def setup_run_context(self, client: PrefectClient | None = None) -> AsyncIterator[None]:
        """Prefect's own also makes a result store and a logger, for which it needs the flow run."""
        assert self.task_run
        context = TaskRunContext(
            task=self.task,
            task_run=self.task_run,
            parameters=self.parameters or {},
            client=client or self.client,
            log_prints=self.flow.log_prints,
            result_store=self.flow.result_store,
            persist_result=False,
        )
        with context, ConcurrencyContext():
            yield

    async def begin_run(self) -> None:
        """The engine has just taken slots for the run's tags. These are shown, and take none."""
        assert self.task_run and self.flow.flow_run
        state = new_state(_RUNNING)
        vars(self.task_run).update(
            tags=[*self.task_run.tags, *self.late_tags],
            start_time=state.timestamp,
            flow_run_run_count=self.flow.flow_run.run_count,
        )
        await self.set_state(state)

    async def set_state(self, state: State[Any], force: bool = False) -> State[Any]:
        """As Prefect does it, except that the event goes to `emit`."""
        run, last = self.task_run, self.state
        assert run
        if state.timestamp <= last.timestamp:  # the server keeps whichever is the latest
            state.timestamp = last.timestamp + timedelta(microseconds=1)
        changes: dict[str, Any] = {"state": state}
        if state.is_running():
            changes["run_count"] = run.run_count + 1
        elif last.is_running():
            seconds = state.timestamp.timestamp() - last.timestamp.timestamp()
            changes |= {"end_time": state.timestamp, "total_run_time": timedelta(seconds=seconds)}
        changes |= {"state_id": state.id, "state_type": state.type, "state_name": state.name}
        vars(run).update(changes)
        if not state.is_crashed():  # cancelled while it waited for its tags, and shown as skipped
            self.emit(run.id, partial(state_event, run.model_copy(), last, state))
        return state

    def _resolve_parameters(self) -> None:
        """They hold no futures, and may hold a million items that Prefect would walk."""

    def _wait_for_dependencies(self) -> None:
        """Admission has waited. `wait_for` only draws edges, whatever states it holds."""

    async def run_to_end(self) -> None:
        """The function returns its final state, so there is no result to store or roll back."""
        async with self.start():
            try:
                await self.set_state(await self.task.fn(**(self.parameters or {})))
            except Exception as error:
                await self.handle_exception(error)


async def run_task(
    task: Task[..., Any],
    parameters: dict[str, Any],
    wait_for: list[PrefectFuture[Any]],
    *,
    flow: FlowRunContext,
    task_run_id: UUID,
    name: str,
    late_tags: list[str],
    emit: Emit,
) -> State[Any]:
    """`run_task_async` on our engine, within `flow`.

    The run is made beforehand, which gives it a name that is no format string, and saves the
    server an event for a Pending state that would last no time.
    """
    run = _new_run(task, flow, task_run_id, name)
    inputs = {"wait_for": [future.task_run_id for future in wait_for]}
    if (parent := TaskRunContext.get()) and _is_in(parent.task_run, run._flow_run):
        inputs["__parents__"] = [parent.task_run.id]
    run.task_inputs.update(
        {k: [TaskRunResult(id=i) for i in ids] for k, ids in inputs.items() if ids}
    )
    engine = _Engine(task, _ENGINE_LOGGER, parameters, run, _telemetry=_NO_SPAN)
    engine.flow, engine.late_tags, engine.emit = flow, late_tags, emit
    # Or a suspension would raise through the engine, and leave the call without a result.
    with flow.model_copy(update={"flow_run_suspension_request": _NEVER_SUSPENDED}):
        await engine.run_to_end()
    return engine.state


def waiting_event(
    task: Task[..., Any], flow: FlowRunContext, id_: UUID, name: str, tags: list[str], why: str
) -> Callable[[], Json]:
    """Shows a task run before its engine exists. The server knows it later by its id alone."""
    state: State[Any] = Pending(name="Waiting", message=why)
    run = _new_run(task, flow, id_, name)
    vars(run).update(tags=tags)
    return partial(state_event, run, state, state)


def new_state(like: State[Any]) -> State[Any]:
    """A state of this moment. To copy one costs a fifth of making one."""
    return BaseModel.model_copy(like, update={"id": uuid7(), "timestamp": datetime.now(UTC)})


def count_another_attempt() -> None:
    """The task run's last event carries its run count to the UI."""
    if context := TaskRunContext.get():
        context.task_run.run_count += 1


def _new_run(task: Task[..., Any], flow: FlowRunContext, id_: UUID, name: str) -> _CallRun:
    """What `Task.create_local_run` makes, at a fraction of its cost."""
    assert flow.flow_run
    fields = {
        "id": id_,
        "name": name,
        "task_key": task.task_key,
        "dynamic_key": str(id_),
        "tags": list({*task.tags, *TagsContext.get().current_tags}),
        "task_inputs": {},
        "labels": {},
        "expected_start_time": datetime.now(UTC),
    }
    run = _BLANK_RUN.model_copy(update=fields)
    run._flow_run = flow.flow_run
    return run


def _is_in(run: TaskRun, flow_run: FlowRun) -> bool:
    if isinstance(run, _CallRun):
        return run._flow_run is flow_run
    return run.flow_run_id is not None and run.flow_run_id == flow_run.id

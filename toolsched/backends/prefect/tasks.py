"""Calls as Prefect tasks. The engine is told how a call ended, and never sees its value.

A task runs on the call's own event loop. Prefect's runners would give each a thread, a loop and an
HTTP client: about 40 ms of CPU.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, NamedTuple

import prefect
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.futures import PrefectConcurrentFuture
from prefect.states import Cancelled, Completed, Failed

from toolsched.backends.prefect.internals import clients, engine, flows
from toolsched.backends.prefect.limits import tag
from toolsched.backends.prefect.lines import call_name
from toolsched.backends.prefect.server import Server
from toolsched.backends.prefect.tags import of_turn
from toolsched.core.calls import Outcome
from toolsched.runlog.entry import LogEntry
from toolsched.runtime.job import Refused
from toolsched.runtime.protocols import Task
from toolsched.values.text import label

_MOST_EDGES = 500  # they travel in one event, whose size is limited
_STORED = "(stored by an earlier attempt)"

_COMPLETED: State[Any] = Completed()

_Body = Callable[[], Awaitable[Outcome]]


class _Locks(NamedTuple):
    """The tasks of one run on one event loop set themselves up one at a time."""

    starts: asyncio.Lock
    skips: asyncio.Lock


class Tasks:
    """The tasks of one run. `emit` takes their states."""

    def __init__(self, server: Server, context: FlowRunContext, emit: engine.Emit) -> None:
        self._server = server
        self._context = context
        self._emit = emit
        self._locks: dict[asyncio.AbstractEventLoop, _Locks] = {}

    async def run(self, task: Task, body: _Body) -> None:
        async with self._of_this_loop().starts:
            await asyncio.sleep(0)  # one a turn, or the first tool would wait for every set-up
        if flows.is_suspended(self._context):
            raise Refused(Outcome.skipped("the flow run was suspended"))
        await self._as_task(task, body, task.tags, ())

    def waiting(self, task: Task, why: str) -> None:
        id_, name = task.entry.task_run_id, call_name(task.entry)
        tags = [*task.tags, *_late_tags(task)]
        prefect_task = _task(task.entry.tool if task.is_known else None, task.tags)
        event = engine.waiting_event(prefect_task, self._context, id_, name, tags, why)
        self._emit(id_, event)

    async def show(self, task: Task, outcome: Outcome, is_worthwhile: Callable[[], bool]) -> None:
        """One at a time, so that a flood of skips cannot crowd out the calls that run."""

        async def body() -> Outcome:
            return outcome

        if _future(task.entry).wrapped_future.done():  # its task began, and found it skipped
            return
        async with self._of_this_loop().skips:
            if task.entry.is_shown or is_worthwhile():
                await self._as_task(task, body, (), task.tags)  # it needs no slot of its tags
                await asyncio.sleep(0)

    async def _as_task(
        self, task: Task, body: _Body, tags: tuple[str, ...], shown_tags: Iterable[str]
    ) -> None:
        entry = task.entry
        ids = task.outside_upstream[:_MOST_EDGES]
        outside = [PrefectConcurrentFuture[Any](each, Future()) for each in ids]
        client = await self._server.task_client()
        with self._server.as_current(), clients.using(client):
            state = await engine.run_task(
                _task(entry.tool if task.is_known else None, tags),
                {"body": body, "is_resumed": entry.is_resumed},
                [*outside, *(_future(each) for each in task.upstream[-_MOST_EDGES:])],
                flow=self._context,
                task_run_id=entry.task_run_id,
                name=call_name(entry),
                late_tags=[*_late_tags(task), *shown_tags],
                emit=self._emit,
            )
        _future(entry).wrapped_future.set_result(state)

    def _of_this_loop(self) -> _Locks:
        if not (found := self._locks.get(loop := asyncio.get_running_loop())):
            found = _Locks(asyncio.Lock(), asyncio.Lock())
            live = {each: kept for each, kept in self._locks.items() if not each.is_closed()}
            self._locks = live | {loop: found}
        return found


def _late_tags(task: Task) -> list[str]:
    """The tags that tell a call's scope and turn. They take no slot of any limit."""
    return [tag(task.scope, exclusive=task.exclusive), *of_turn(task.entry.turn)]


def _future(entry: LogEntry) -> PrefectConcurrentFuture[Any]:
    entry.future = entry.future or PrefectConcurrentFuture(entry.task_run_id, Future())
    future: PrefectConcurrentFuture[Any] = entry.future
    return future


@lru_cache(maxsize=4096)
def _task(tool: str | None, tags: tuple[str, ...]) -> prefect.Task[..., Any]:
    name = label(tool or "unknown tool", 100)
    task = prefect.Task(
        fn=_call, name=name, tags=tags, cache_policy=NO_CACHE, persist_result=False, retries=0
    )
    task.task_key = f"toolsched.{task.name}"
    return task


async def _call(body: _Body, is_resumed: bool) -> State[Any]:
    outcome = await body()
    match outcome.status:
        case "ok":
            return Completed(name="Resumed") if is_resumed else engine.new_state(_COMPLETED)
        case "skipped":
            return Completed(name="Skipped", message=label(outcome.kind, 300))
        case "pending":
            return Completed(name="Deferred", message=outcome.kind)
        case "error" if is_resumed:
            return Failed(name="ResumedError", message=f"{label(outcome.kind)} {_STORED}".strip())
        case "interrupted" if is_resumed:
            return Cancelled(name="Interrupted", message=f"It may have taken effect. {_STORED}")
        case "error":
            return Failed(message=label(outcome.kind))
        case "interrupted":
            return Cancelled(name="Interrupted", message="It may have taken effect.")

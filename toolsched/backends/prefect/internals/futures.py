"""What a task runner gets from Prefect's engines, for futures that come from no task runner."""

import sys
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from prefect._internal.result_records import ResultRecord, ResultRecordMetadata
from prefect.client.schemas.objects import State, TaskRunResult
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.utilities.engine import collect_task_run_inputs_sync, resolve_to_final_result

from toolsched.threads.unfinished import Unfinished


def as_state_data(value: Any) -> ResultRecord[Any]:
    """A state takes a bare `None` for a result that has been lost."""
    return ResultRecord(result=value, metadata=ResultRecordMetadata())


def value_in(state: State[Any]) -> Any:
    """Prefect would return a coroutine wherever the current flow or task is async."""
    return state.result(raise_on_failure=False, _sync=True)  # type: ignore[call-overload]


def upstream_ids(given: Any) -> list[UUID]:
    """The task runs whose futures, states or very results are found in a value."""
    inputs = collect_task_run_inputs_sync(given)
    return sorted(each.id for each in inputs if isinstance(each, TaskRunResult))


def upstream_value(upstream: object, annotation: object) -> Any:
    """Block until a future or a state has its value. Raises where a task would be NotReady."""
    return resolve_to_final_result(upstream, {"annotation": annotation})


def unfinished_in(context: FlowRunContext) -> Unfinished:
    """The flow waits for this work as it ends, and cancels it if it is itself cut short.

    A flow's hooks would not do: they do not run between its retries, and a worker runs those for a
    cancellation in another process. But each attempt has a task runner of its own. Its `cancel_all`
    comes first, if it has one, and waits for tasks that may be waiting for this work. Any runner
    resets `_started` as it stops.
    """
    runner: Any = context.task_runner
    new, handled = Unfinished(), sys.exception()
    unfinished: Unfinished = vars(runner).setdefault("_unfinished", new)
    if unfinished is not new:
        return unfinished

    def end() -> None:
        error = sys.exception()
        is_stopped = error is not handled and not isinstance(error, Exception | Pause | None)
        unfinished.finish(cancel=is_stopped or _has_timed_out(context))

    class Runner(type(runner)):  # type: ignore[misc]
        """Its `__exit__` has been looked up already, so to override that would do nothing."""

        def cancel_all(self) -> None:
            try:
                end()
            finally:
                getattr(super(), "cancel_all", lambda: None)()

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_started" and not value:
                end()

    runner.__class__ = Runner
    return unfinished


def _has_timed_out(context: FlowRunContext) -> bool:
    seconds = context.flow and context.flow.timeout_seconds
    return bool(seconds and datetime.now(UTC) - context.start_time >= timedelta(seconds=seconds))

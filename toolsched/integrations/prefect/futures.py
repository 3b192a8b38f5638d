"""A call's place among the tasks of a flow: its future, and what it waits for."""

from collections.abc import Sequence
from operator import getitem
from typing import Any
from uuid import UUID, uuid4

from prefect.client.schemas.objects import State, StateDetails
from prefect.futures import PrefectConcurrentFuture
from prefect.states import Completed, Failed, Pending

from toolsched.backends.prefect.internals.futures import as_state_data
from toolsched.core.calls import Call, Outcome, Result
from toolsched.core.errors import CallError
from toolsched.integrations.prefect.upstream import UpstreamFuture, with_values
from toolsched.runtime.job import CANCELLED
from toolsched.threads import new_future

_CANCELLED = Outcome.skipped(CANCELLED)


class CallFuture(PrefectConcurrentFuture[Any]):
    """Ends Completed with a call's value, or else Failed, which is what `allow_failure` passes."""

    @property
    def state(self) -> State[Any]:
        """Pending until the call ends. The server, which may hear of it late, is never asked."""
        if self.wrapped_future.done():
            return super().state
        return Pending(state_details=StateDetails(task_run_id=self.task_run_id))

    def __reduce__(self) -> tuple[Any, ...]:
        """A task in another process gets the final state, which serves Prefect as well."""
        return getitem, ([self.wrapped_future.result()], 0)


class FlowCall:
    """Ties a call to its flow, as the runtime's `Outside`: its future, and those it waits for.

    The call takes the values of `sources`, and only follows `wait_for`.
    """

    def __init__(
        self,
        call: Call,
        sources: list[UpstreamFuture],
        wait_for: list[UpstreamFuture],
        upstream_ids: Sequence[UUID],
    ) -> None:
        self.task_run_id = uuid4()
        self.upstream_ids = upstream_ids
        self.takes_values = bool(sources)
        self.future = CallFuture(self.task_run_id, new_future())
        self._sources, self._wait_for = sources, wait_for
        self._if_cancelled = _CANCELLED.as_result(call.id, call.name, _CANCELLED.text)

    async def wait(self) -> list[Any] | Outcome:
        values = []
        for at, upstream in enumerate([*self._sources, *self._wait_for]):
            if isinstance(resolved := await upstream.resolved(), Outcome):
                return resolved
            if at < len(self._sources):
                values.append(resolved.pick(None))
        return values

    def fill(self, arguments: dict[str, Any], values: list[Any]) -> dict[str, Any]:
        return dict(with_values(arguments, values)) if values else arguments

    def answer(self, result: Result, outcome: Outcome) -> None:
        if result.status == "ok":
            self._resolve(Completed(data=as_state_data(result.value)))
        elif outcome.kind != CANCELLED:  # or else the batch's end may yet say why
            self._fail(CallError(result))

    def close(self, error: Exception | None) -> None:
        """The batch is over, with this error if any. Resolve the future, unless it has been."""
        if not self.future.wrapped_future.done():
            self._fail(error or CallError(self._if_cancelled))

    def _fail(self, error: Exception) -> None:
        self._resolve(Failed(data=error))

    def _resolve(self, state: State[Any]) -> None:
        state.state_details.task_run_id = self.task_run_id
        self.future.wrapped_future.set_result(state)

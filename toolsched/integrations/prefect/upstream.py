"""The Prefect futures that stand in a call's arguments or in `wait_for`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prefect import allow_failure
from prefect.client.schemas.objects import State
from prefect.exceptions import UpstreamTaskError
from prefect.futures import PrefectConcurrentFuture, PrefectFuture
from prefect.utilities.annotations import quote
from prefect.utilities.collections import StopVisiting, visit_collection

from toolsched.backends.prefect.internals.futures import upstream_value
from toolsched.core.calls import Outcome
from toolsched.threads import new_future, run_in_thread, wait_done
from toolsched.values.references import Source
from toolsched.values.text import label


class UpstreamFuture:
    """A future or a state, which is resolved once however many calls need it."""

    def __init__(self, given: PrefectFuture[Any] | State[Any], annotation: object) -> None:
        self._given, self._annotation = given, annotation
        self._resolving: asyncio.Task[Source | Outcome] | None = None

    async def resolved(self) -> Source | Outcome:
        """Its value, or else how a call that needs it is skipped."""
        self._resolving = self._resolving or asyncio.create_task(self._resolve())
        return await asyncio.shield(self._resolving)

    def abandon(self) -> None:
        if self._resolving:
            self._resolving.cancel()

    async def _resolve(self) -> Source | Outcome:
        if isinstance(self._given, PrefectConcurrentFuture):  # which takes no thread to wait for
            ended = new_future()
            self._given.add_done_callback(ended.set_result)
            await wait_done(ended)
        return await run_in_thread(self._fetch)

    def _fetch(self) -> Source | Outcome:
        try:
            return Source(upstream_value(self._given, self._annotation))
        except UpstreamTaskError:
            state = self._given if isinstance(self._given, State) else self._given.state
            run = state.state_details.task_run_id or state.state_details.flow_run_id
            return Outcome.skipped(f"its upstream run {run} ended {label(state.name or '')}")
        except BaseException as error:  # only its type is told, as a task run's state shows this
            return Outcome.skipped(f"an upstream run has no result ({type(error).__name__})")


@dataclass(frozen=True, slots=True)
class _Placeholder:
    """Stands for a future. Unlike one it is the same in each attempt, as a `batch_id` requires."""

    upstream: int


class Upstreams:
    """The futures that the calls of one batch wait for, each known once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool], UpstreamFuture] = {}

    def take_from(self, given: Any) -> tuple[Any, list[UpstreamFuture]]:
        """A value with a placeholder for each future in it, and those futures in that order."""
        found: list[UpstreamFuture] = []

        def take(part: Any, annotation: object) -> Any:
            if not isinstance(part, PrefectFuture | State):
                return part
            key = id(part), isinstance(annotation, allow_failure)
            found.append(self._known.setdefault(key, UpstreamFuture(part, annotation)))
            return _Placeholder(len(found) - 1)

        return _replace(given, take), found

    def abandon(self) -> None:
        """Stop waiting for those that have not ended."""
        for upstream in self._known.values():
            upstream.abandon()


def with_values(given: Any, values: list[Any]) -> Any:
    """Undo `take_from`. The values are quoted, as it is slow and needless to search them."""

    def put(part: Any, _: object) -> Any:
        return quote(values[part.upstream]) if isinstance(part, _Placeholder) else part

    return _replace(given, put)


def _replace(given: Any, replacement: Callable[[Any, object], Any]) -> Any:
    """Walk a value as Prefect walks a task's parameters, and drop its annotations."""

    def visit(part: Any, context: dict[str, Any]) -> Any:
        if isinstance(annotation := context.get("annotation"), quote):
            raise StopVisiting
        return replacement(part, annotation)

    return visit_collection(given, visit, return_data=True, context={}, remove_annotations=True)

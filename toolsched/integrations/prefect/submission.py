"""`submit`: runs a batch beside a flow, which gets a Prefect future for each call."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Unpack

from prefect.context import FlowRunContext
from prefect.futures import PrefectFutureList

from toolsched import backends
from toolsched.backends.prefect.internals import futures as internals
from toolsched.backends.prefect.internals.flows import OwnFlowContext
from toolsched.core.calls import Request
from toolsched.core.errors import ToolschedError
from toolsched.integrations.prefect.futures import FlowCall
from toolsched.integrations.prefect.upstream import Upstreams
from toolsched.run import Run, current_run, perform
from toolsched.runlog.labels import RunLabels
from toolsched.runtime.options import BatchOptions, Default, Options
from toolsched.runtime.work import Calls, Work
from toolsched.scheduler import Scheduler
from toolsched.threads import block_on, start_thread, task_canceller
from toolsched.turns.turn import checked_batch_id
from toolsched.values.references import resolve
from toolsched.values.text import describe, printable

logger = logging.getLogger("toolsched")


def submit(
    scheduler: Scheduler, calls: Calls, wait_for: Any = None, **options: Unpack[BatchOptions]
) -> PrefectFutureList[Any]:
    """Start a batch in the current flow, and return at once with a future for each call.

    A future's `result()` is its call's value. It raises `CallError` if the call is not `ok`, or
    the error that kept the whole batch from running. The other options are those of `execute`.

    Args:
        scheduler: Has the tools.
        calls: As for `execute`. A Prefect future may stand anywhere in their arguments.
        wait_for: Futures that every call follows.

    Raises:
        PlanError: A call is malformed, or the graph is bad.
    """
    flow = FlowRunContext.get()
    if not flow or isinstance(flow, OwnFlowContext):
        raise ToolschedError("submit works inside a Prefect flow; elsewhere, use execute")
    given = Options.of(options, BatchOptions)
    if given.batch_id is not None:
        checked_batch_id(given.batch_id)
    # A run of its own, since leaving an open one would cancel the calls.
    around = current_run(scheduler._config)
    scope = around._scope if around and given.scope is Default.SETTING else given.scope
    run = scheduler._new_run(scope, around._context if around else None, given.labels)

    submission = _Submission(Work.of_calls(calls), wait_for)
    if submission.calls:
        ended = start_thread(submission.run, run, replace(given, labels=RunLabels()))
        for owner in (internals.unfinished_in(flow), scheduler._submitted):
            owner.add(ended, submission.cancel)
    return PrefectFutureList(each.future for each in submission.calls)  # type: ignore[abstract]


class _Submission:
    """One batch. It has an event loop of its own, as a future blocks the one that waits for it."""

    def __init__(self, work: Work, wait_for: Any) -> None:
        self.calls: list[FlowCall] = []
        self._upstreams = Upstreams()
        self._cancelled: Future[None] = Future()
        wait_for = list(wait_for) if isinstance(wait_for, Iterator) else wait_for
        _, followed = self._upstreams.take_from(wait_for)
        followed_ids = internals.upstream_ids(wait_for)

        def tied(request: Request) -> Request:
            given = request.call.arguments
            arguments, sources = self._upstreams.take_from(given)
            # A copy, since the flow goes on and may change what it gave.
            call = request.call.model_copy(update={"arguments": resolve(arguments, None)})
            ids = list(dict.fromkeys([*internals.upstream_ids(given), *followed_ids]))
            self.calls.append(outside := FlowCall(call, sources, followed, ids))
            return replace(request, call=call, outside=outside)

        self._work = replace(work, requests=[tied(each) for each in work.requests])

    def cancel(self) -> None:
        self._cancelled.cancel()

    def run(self, run: Run, options: Options) -> None:
        """Block until every future is resolved."""
        failure = None
        try:
            block_on(self._perform(run, options))
        except asyncio.CancelledError:
            backends.flush()  # the flow's process may be about to die of its signal
        except Exception as error:
            failure = error
            logger.error("A submitted batch failed: %s", printable(describe(error)))
        finally:
            for call in self.calls:
                call.close(failure)

    async def _perform(self, run: Run, options: Options) -> None:
        cancel = task_canceller()
        self._cancelled.add_done_callback(lambda _: cancel())
        try:
            async with run:
                await perform(run, self._work, options)
        finally:
            self._upstreams.abandon()

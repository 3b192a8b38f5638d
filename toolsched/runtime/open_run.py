"""The inside of an open run: its recorder, log and lane, and the batches that share them."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from toolsched.core.calls import Reply, Request, Result
from toolsched.core.errors import RunCancelled, ToolschedError
from toolsched.core.graph import Graph
from toolsched.runlog.labels import RunLabels
from toolsched.runlog.log import LogWriter
from toolsched.runlog.results import ResultWriter
from toolsched.runlog.resume import Journal
from toolsched.runtime.batch import Batch, Setup
from toolsched.runtime.config import ENDED, Config, Default, Options
from toolsched.runtime.feeder import StreamFeeder
from toolsched.runtime.job import Job, link_jobs, resume
from toolsched.runtime.protocols import Backend, Ending, Leases, Recorder
from toolsched.runtime.queue import Queue
from toolsched.runtime.scope import scope_named
from toolsched.runtime.stages import carry
from toolsched.runtime.stream import Events, MessageStream
from toolsched.runtime.wait_budget import WaitBudget
from toolsched.spill.spiller import Spiller
from toolsched.threads import run_in_thread, shielded, wait_done
from toolsched.values.text import tally

_POLL_SECONDS = 0.02


class OpenRun:
    """Batches may come from any thread and any event loop. A session has no thread of its own."""

    def __init__(
        self,
        config: Config,
        scope: str | None,
        backend: Backend,
        recorder: Recorder,
        labels: RunLabels,
    ) -> None:
        self.recorder = recorder
        self._config = config
        self._scope_name = scope
        self._backend = backend
        self._leases = backend.lease(scope)
        self._lock = threading.Lock()
        self._is_closing = False
        self._batches: set[Batch] = set()
        self._queue: Batch | None = None

        run_id, warn = recorder.run_id, recorder.warn
        log = LogWriter(config.settings.home, run_id, warn)
        where = {"flow_run_id": recorder.flow_run_id, "url": recorder.url}
        about = {"name": labels.name, "tags": labels.tags, "metadata": labels.metadata}
        log.begin(id=run_id, scope=scope, **where, **about)

        def viewer_url() -> str | None:
            return config.settings.spill.viewer_url or recorder.viewer_url(config.store)

        spiller = Spiller(config.store, run_id, viewer_url, warn)
        self._writer = ResultWriter(run_id, log, spiller, config.shapers, recorder)
        recorder.cancelled.add_done_callback(lambda _: self._cancel_batches())

    @property
    def is_busy(self) -> bool:
        with self._lock:
            return any(each is not self._queue or not each.idle.done() for each in self._batches)

    async def close(self, ending: Ending, why: str = "") -> None:
        """Cancel whatever is still going, give back the slots, drain the lane, and end the run."""
        with self._lock:
            self._is_closing = True
        for batch in self._cancel_batches():
            await wait_done(batch.closed if batch is not self._queue else batch.idle)
        self._batches.clear()
        self._queue = None
        released = self._leases.close()
        if self.recorder.cancelled.done():
            ending, why = "Cancelled", ""
        await self._writer.close(ending)
        await wait_done(
            self.recorder.close(ending, why + tally(self._writer.counts), self._writer.counts)
        )
        await wait_done(released)

    async def run(
        self, requests: Sequence[Request], graph: Graph, options: Options, *, references: bool
    ) -> tuple[list[Result], bool]:
        """The results in input order, and whether a call stopped the turn."""
        async with self._batch(options) as batch:
            jobs = [batch.job(request, options.context) for request in requests]
            in_order = link_jobs(jobs, graph, references=references)
            if (journal := self._journal(batch, options)) and jobs:
                await resume(jobs, journal)
            batch.add(*in_order)
        return await self._results(jobs), batch.stopper is not None

    async def run_stream(self, events: Events, options: Options, *, references: bool) -> Reply:
        stream = MessageStream(events, self._config.toolbox)
        async with self._batch(options) as batch:
            feeder = StreamFeeder(batch, options.context, self._journal(batch, options), references)
            message, jobs = await feeder.feed(stream)
        reply = message.reply(await self._results(jobs), batch.stopper is not None)
        if not (stream.is_whole or feeder.was_cut):
            raise stream.error(reply)
        return reply

    def submit(self, request: Request, context: Any) -> asyncio.Future[Result]:
        """Place a call in the run's own queue."""
        self._raise_if_cancelled()
        with self._lock:
            if self._is_closing:
                raise ToolschedError(ENDED)
            if not self._queue:
                self._queue = Batch(self._setup(self._scope_name, self._leases), is_open_ended=True)
                self._batches.add(self._queue)
            return _submit(self._queue, request, context)

    @asynccontextmanager
    async def queue(self, options: Options) -> AsyncIterator[Queue]:
        """A batch for a message whose calls come one at a time."""
        async with self._batch(options) as batch:
            yield Queue(batch, options.context, self._raise_if_cancelled)

    @asynccontextmanager
    async def _batch(self, options: Options) -> AsyncIterator[Batch]:
        """On the way out, whatever the reason, every job has its result."""
        scope = self._scope_name if options.scope is Default.SETTING else options.scope
        with self._lock:
            if self._is_closing:
                raise ToolschedError(ENDED)
            is_visit = scope != self._scope_name
            leases = self._backend.lease(scope) if is_visit else self._leases
            patience = WaitBudget(self._config.settings.approval_wait)
            batch = Batch(self._setup(scope, leases, cancel=options.cancel, patience=patience))
            self._batches.add(batch)
        if self.recorder.cancelled.done():
            batch.cancel()
        watcher = options.cancel and asyncio.create_task(_watch(options.cancel, batch))
        try:
            yield batch
        except BaseException:
            batch.cancel()
            raise
        finally:
            try:
                await batch.finish()
            finally:
                if watcher:
                    watcher.cancel()
                self._batches.discard(batch)
                batch.closed.set_result(None)
                if is_visit:
                    await shielded(leases.close())
        self._raise_if_cancelled()

    def _setup(self, name: str | None, leases: Leases, **own: Any) -> Setup:
        scope = scope_named(name)
        return Setup(
            self._config, self._writer, self.recorder, self._backend, scope, leases, carry, **own
        )

    def _cancel_batches(self) -> list[Batch]:
        with self._lock:
            batches = list(self._batches)
        for batch in batches:
            batch.cancel()
        return batches

    def _raise_if_cancelled(self) -> None:
        if self.recorder.cancelled.done():
            counts = tally(self._writer.counts)
            raise RunCancelled(f"the flow run was cancelled: {self.recorder.url} ({counts})")

    def _journal(self, batch: Batch, options: Options) -> Journal | None:
        if options.batch_id is None:
            return None
        scope = batch.setup.scope.name
        return Journal(self._config.store, options.batch_id, scope, self.recorder.warn)

    async def _results(self, jobs: list[Job]) -> list[Result]:
        results = [job.result for job in jobs if job.result]
        outcomes = [job.outcome for job in jobs if job.outcome]
        for job in jobs:
            job.forget()
        if self._writer.needs_fitting():
            return await run_in_thread(self._writer.fit, results, outcomes)
        return results


def _submit(queue: Batch, request: Request, context: Any) -> asyncio.Future[Result]:
    """Add a call to an open-ended batch. Cancelling the future cancels that call alone."""
    answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

    def watch(job: Job) -> None:
        if job.result and not answer.done():
            answer.set_result(job.result)

    job = queue.add_one(request, context, watch)
    answer.add_done_callback(lambda _: queue.cancel_alone(job) if answer.cancelled() else None)
    return answer


async def _watch(event: threading.Event, batch: Batch) -> None:
    """A `threading.Event` wakes only a thread that blocks on it, so this one is polled."""
    while not event.is_set():
        await asyncio.sleep(_POLL_SECONDS)
    batch.cancel()

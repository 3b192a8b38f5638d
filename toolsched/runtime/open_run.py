"""The inside of an open run: its recorder and its log, and the batches that share them."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

from toolsched.core.calls import Reply, Request, Result
from toolsched.core.errors import RunCancelled, ToolschedError
from toolsched.localserver.control import token_for
from toolsched.runlog.entry import TurnEntry
from toolsched.runlog.labels import RunLabels
from toolsched.runlog.log import LogWriter
from toolsched.runlog.pins import Pins
from toolsched.runlog.replay import short_id
from toolsched.runlog.results import ResultWriter
from toolsched.runtime.batch import Batch, Setup, SubmittedCall
from toolsched.runtime.config import ENDED, Config
from toolsched.runtime.feeder import StreamFeeder
from toolsched.runtime.job import Job, link_jobs
from toolsched.runtime.options import Default, Options
from toolsched.runtime.protocols import Backend, Ending, Recorder
from toolsched.runtime.resume import join_turn, open_turn
from toolsched.runtime.scope import scope_named
from toolsched.runtime.stages import carry
from toolsched.runtime.stream import Events, MessageStream
from toolsched.runtime.wait_budget import WaitBudget
from toolsched.runtime.work import Work
from toolsched.spill.links import Viewer
from toolsched.spill.spiller import Spiller
from toolsched.threads import run_in_thread, run_shielded, wait_done
from toolsched.tools.caller import current_caller
from toolsched.turns.turn import Turn
from toolsched.values.text import tally

_POLL_SECONDS = 0.02


class OpenRun:
    """Batches may come from any thread and any event loop. An open run has no thread of its own."""

    def __init__(
        self,
        config: Config,
        scope: str | None,
        backend: Backend,
        recorder: Recorder,
        labels: RunLabels,
        *,
        outlasts_turns: bool,
    ) -> None:
        self.recorder = recorder
        self._outlasts_turns = outlasts_turns
        self._config = config
        self._scope_name = scope
        self._backend = backend
        self._leases = backend.lease(scope)
        self._lock = threading.Lock()
        self._is_closing = False
        self._batches: set[Batch] = set()
        self._queues: dict[object, Batch] = {}  # of submitted calls, while they have any
        self._turn_numbers = count(1)
        self._describe = partial(_describe, labels.name, recorder)

        run_id, warn = recorder.run_id, recorder.warn
        log = LogWriter(config.settings.home, run_id, warn)
        where = {"flow_run_id": recorder.flow_run_id, "url": recorder.url}
        about = {"name": labels.name, "tags": labels.tags, "metadata": labels.metadata}
        log.begin(id=run_id, scope=scope, **where, **about)

        def viewer() -> Viewer | None:
            url = config.settings.spill.viewer_url or recorder.viewer_url(config.store)
            return Viewer(url, token_for(config.settings.home, url)) if url else None

        self._pins = Pins(config.store, run_id)
        spiller = Spiller(config.store, run_id, viewer, warn, pin=self._pins.add)
        self._writer = ResultWriter(run_id, log, spiller, config.shapers, recorder)
        recorder.cancelled.add_done_callback(lambda _: self._cancel_batches())

    @property
    def is_busy(self) -> bool:
        with self._lock:
            return bool(self._batches)

    async def close(self, ending: Ending, why: str = "") -> None:
        """Cancel whatever is still going, finish the log, and end the run."""
        with self._lock:
            self._is_closing = True
        for batch in self._cancel_batches():
            await wait_done(batch.closed)
        if self.recorder.cancelled.done():
            ending, why = "Cancelled", ""
        await self._writer.close(ending)
        await self._pins.clear()
        self.recorder.close(ending, why + tally(self._writer.counts))

    async def run(self, work: Work, options: Options) -> tuple[list[Result], bool]:
        """The results in input order, and whether a call stopped the turn."""
        async with self.batch(options, is_message=work.is_message) as batch:
            jobs = [batch.job(request, options.context) for request in work.requests]
            in_order = link_jobs(jobs, work.graph, references=work.references)
            if batch.turn and jobs:
                await join_turn(batch, batch.turn, jobs, await open_turn(batch, batch.turn, jobs))
            batch.add(*in_order)
        return await self._results(batch, jobs), batch.stopper is not None

    async def run_stream(self, events: Events, options: Options) -> Reply:
        toolbox = self._config.toolbox_for(options.context)
        stream = MessageStream(events, toolbox)
        async with self.batch(options, is_message=True) as batch:
            references = self._config.follows_references(options)
            feeder = StreamFeeder(batch, toolbox, options.context, references)
            message, jobs = await feeder.feed(stream)
        reply = message.reply(await self._results(batch, jobs), batch.stopper is not None)
        if not (stream.is_whole or feeder.was_cut):
            raise stream.error(reply)
        return reply

    def submit(self, request: Request, options: Options) -> SubmittedCall:
        """Place a call in the run's queue. A tool has its own, as the run's waits for the tool."""
        self.raise_if_cancelled()
        key = current_caller.get()
        with self._lock:
            if self._is_closing:
                raise ToolschedError(ENDED)
            if key not in self._queues:
                self._queues[key] = self._new_batch(self._setup(options), is_open_ended=True)
            queue = self._queues[key]
            was_idle, submitted = queue.is_idle, queue.submit(request, options.context)
            idle = queue.idle
        if was_idle:
            idle.add_done_callback(lambda _: self._end_queue(key, queue))
        return submitted

    @asynccontextmanager
    async def batch(self, options: Options, *, is_message: bool) -> AsyncIterator[Batch]:
        """A batch to add calls to. On the way out, whatever the reason, each has its result."""
        turn = self._turn(options)
        own = {
            "toolbox": self._config.toolbox_for(options.context),
            "cancel": options.cancel,
            "approval_wait": WaitBudget(self._config.settings.approval_wait),
        }
        with self._lock:
            batch = self._new_batch(self._setup(options, turn, **own), turn, is_message=is_message)
        if self.recorder.cancelled.done():
            batch.cancel()
        if turn:
            turn.failure.add_done_callback(lambda _: batch.cancel())
            if self._outlasts_turns:  # `prune` leaves any turn alone while it runs
                self._pins.add(turn.key)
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
                await run_shielded(self._end(batch))
        self.raise_if_cancelled()
        if turn and turn.failure.done():
            raise turn.failure.result()

    def _scope_of(self, options: Options) -> str | None:
        return self._scope_name if options.scope is Default.SETTING else options.scope

    def _turn(self, options: Options) -> Turn | None:
        if options.batch_id is None:
            return None
        caller, scope = current_caller.get(), self._scope_of(options)
        within = caller.turns if caller else frozenset()
        return Turn(self._config.store, scope, options.batch_id, within, self.recorder.warn)

    def _setup(self, options: Options, turn: Turn | None = None, **own: Any) -> Setup:
        if self._is_closing:
            raise ToolschedError(ENDED)
        name, caller = self._scope_of(options), current_caller.get()
        return Setup(
            self._config,
            self._writer,
            self.recorder,
            self._backend,
            scope_named(name),
            self._leases if name == self._scope_name else self._backend.lease(name),
            replace(self._writer.spiller, scope=name, turn_key=turn.key if turn else None),
            carry,
            caller,
            frozenset([*(caller.turns if caller else ()), *([turn.key] if turn else ())]),
            cache(partial(self._turn_entry, options.batch_id, options.labels)),
            **own,
        )

    def _turn_entry(self, batch_id: str | None, labels: RunLabels) -> TurnEntry:
        number = next(self._turn_numbers)
        is_whole_run = number == 1 and not self._outlasts_turns
        return TurnEntry(number, batch_id, labels, is_whole_run, self._describe)

    def _new_batch(self, setup: Setup, turn: Turn | None = None, **kind: bool) -> Batch:
        self._batches.add(batch := Batch(setup, turn, **kind))
        return batch

    async def _end(self, batch: Batch) -> None:
        try:
            if batch.turn:
                await batch.turn.close()
        finally:
            self._forget(batch)

    def _end_queue(self, key: object, queue: Batch) -> None:
        with self._lock:
            if not queue.is_idle or self._queues.get(key) is not queue:
                return
            del self._queues[key]
        self._forget(queue)

    def _forget(self, batch: Batch) -> None:
        self._batches.discard(batch)
        batch.closed.set_result(None)

    def _cancel_batches(self) -> list[Batch]:
        with self._lock:
            batches = list(self._batches)
        for batch in batches:
            batch.cancel()
        return batches

    def raise_if_cancelled(self) -> None:
        if self.recorder.cancelled.done():
            counts = tally(self._writer.counts)
            raise RunCancelled(f"the flow run was cancelled: {self.recorder.url} ({counts})")

    async def _results(self, batch: Batch, jobs: list[Job]) -> list[Result]:
        answers = [(job.result, job.outcome) for job in jobs if job.result and job.outcome]
        capped = [at for at, job in enumerate(jobs) if not job.is_for_code]
        for job in jobs:
            job.forget()
        results = [result for result, _ in answers]
        if self._writer.needs_fitting():
            fit = partial(self._writer.fit, batch.setup.spiller, [answers[at] for at in capped])
            for at, result in zip(capped, await run_in_thread(fit), strict=True):
                results[at] = result
        return results


def _describe(name: str | None, recorder: Recorder) -> str:
    title = f"run '{name}'" if name else "run"
    return f"{title} {recorder.url or short_id(recorder.run_id)}"


async def _watch(event: threading.Event, batch: Batch) -> None:
    """A `threading.Event` wakes only a thread that blocks on it, so this one is polled."""
    while not event.is_set():
        await asyncio.sleep(_POLL_SECONDS)
    batch.cancel()

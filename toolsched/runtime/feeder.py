"""Feeds a streamed message to a batch: its first reads at once, and the rest when it is whole."""

import asyncio
from concurrent.futures import Future
from typing import Any

from toolsched.core.calls import Outcome, Request
from toolsched.core.graph import link
from toolsched.formats.message import Message
from toolsched.runtime.batch import Batch
from toolsched.runtime.job import Job, link_jobs
from toolsched.runtime.resume import join_turn, open_turn
from toolsched.runtime.stream import MessageStream
from toolsched.threads import new_future, set_done
from toolsched.tools.toolbox import Toolbox, Traits


class StreamFeeder:
    """`was_cut` is set if the batch was cancelled before the stream had ended."""

    def __init__(self, batch: Batch, toolbox: Toolbox, context: Any, references: bool) -> None:
        self.was_cut = False
        self._batch = batch
        self._toolbox = toolbox
        self._context = context
        self._references = references
        self._early: list[Job] = []
        self._confirmed: Future[set[int]] = new_future()

    async def feed(self, stream: MessageStream) -> tuple[Message, list[Job]]:
        """The checked message, and a job for each of its requests."""
        reading = asyncio.create_task(self._read(stream))
        is_over: asyncio.Future[None] = reading.get_loop().create_future()
        reading.add_done_callback(lambda _: set_done(is_over))
        self._batch.cancelled.add_done_callback(lambda _: set_done(is_over))
        try:
            await is_over
        finally:  # a cancelled task too leaves every call that has arrived answered in the log
            self.was_cut = reading.cancel()
            try:
                message, jobs = await self._add_the_rest(stream)
            finally:
                if not self._confirmed.done():
                    self._confirmed.set_result(set())
        if not self.was_cut:
            reading.result()
        return message, jobs

    async def _read(self, stream: MessageStream) -> None:
        # A batch that resumes has its reads' results, from before the writes that followed them.
        is_held = bool(self._batch.turn and await self._batch.turn.has_come_before())
        async for request in stream:
            # A read behind a held call must see what that call does.
            traits = None if is_held else self._traits_if_early(request)
            is_held = traits is None
            if traits:
                job = self._batch.job(request, self._context)
                job.traits, job.entry.why = traits, traits.why
                job.sources = [] if self._references else None
                job.position, job.confirmed = len(self._early), self._confirmed
                self._early.append(job)
                self._batch.add(job)

    def _traits_if_early(self, request: Request) -> Traits | None:
        """Only what is harmless if the message never arrives whole, and needs no other call."""
        graph = link([request.call], references=self._references)
        if graph.faults or graph.needs[0] or request.sequence or request.skip:
            return None
        if (
            self._batch.setup.config.before_call
        ):  # which may yet change the arguments that its hints rest on
            traits = self._toolbox.traits(request.call)
        else:
            traits = self._toolbox.foreseen(request.call, references=self._references)
        is_harmless = traits.read_only and (traits.repeatable or not self._batch.turn)
        return traits if is_harmless and not traits.is_provisional else None

    async def _add_the_rest(self, stream: MessageStream) -> tuple[Message, list[Job]]:
        message, standing = stream.finish()
        begun = {at: job for at, job in enumerate(self._early) if at in standing}
        jobs = [
            begun.get(at) or self._batch.job(request, self._context)
            for at, request in enumerate(message.requests)
        ]
        graph = link([request.call for request in message.requests], references=self._references)
        held = link_jobs(jobs, graph, references=self._references, begun=begun)
        is_whole, turn = stream.is_whole and not self.was_cut, self._batch.turn
        if not is_whole:
            for job in held:
                job.preset = Outcome.skipped("the message did not arrive whole")
        elif turn and jobs:
            recalled = await open_turn(self._batch, turn, jobs)
            for at in (
                begun.keys() & recalled
            ):  # another delivery was quicker, and its result stands
                jobs[at] = self._batch.job(message.requests[at], self._context)
                del begun[at]
            held = link_jobs(jobs, graph, references=self._references, begun=begun)
            await join_turn(self._batch, turn, jobs, recalled)
        self._batch.add(*held)
        self._confirmed.set_result({job.entry.number for job in begun.values() if is_whole})
        return message, jobs

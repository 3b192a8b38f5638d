"""`Run`: one flow run and one log for any number of batches."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, Unpack

from toolsched import formats
from toolsched.core.calls import Call, Reply, Request, Result
from toolsched.core.errors import PlanError, ToolschedError
from toolsched.core.graph import as_calls
from toolsched.events.event import Event
from toolsched.events.stream import events_of
from toolsched.formats.message import Message
from toolsched.localserver.control import sign_in_link
from toolsched.runlog.labels import RunLabels
from toolsched.runtime.config import ENDED, Config
from toolsched.runtime.options import BatchOptions, Default, MessageOptions, Options
from toolsched.runtime.stream import Events, is_stream
from toolsched.runtime.work import Calls, Work
from toolsched.threads import (
    ShieldedTask,
    block_on,
    on_sigterm,
    run_shielded,
    shielded,
    start_thread,
    task_canceller,
)
from toolsched.tools.caller import current_caller

if TYPE_CHECKING:
    from toolsched.runtime.batch import Batch
    from toolsched.runtime.open_run import OpenRun
    from toolsched.runtime.protocols import Backend, Recorder

_open_runs: ContextVar[tuple["Run", ...]] = ContextVar("toolsched runs", default=())


class Run:
    """An open run, from `Scheduler.open`. Enter it with `async with`, or `with` in sync code.

    Within the block, the scheduler's own `execute` and `respond` use this run too.
    """

    def __init__(
        self, config: Config, scope: str | None, context: Any, labels: RunLabels, names_scope: bool
    ) -> None:
        self._config = config
        self._scope = scope
        self._names_scope = names_scope  # or else a tool's batches are in that tool's scope
        self._context = context
        self._labels = labels
        self._inherited: Recorder | None = None
        self._is_attended = True
        self._opened: OpenRun | None = None
        self._opener: int | None = None  # the id of its process
        self._is_closed = False
        self._closing: asyncio.Task[None] | None = None
        self._signals = ExitStack()

    @property
    def id(self) -> str:
        """Names the run's log and spills. It is its flow run's id, if that existed first."""
        return self._open_run.recorder.run_id

    @property
    def url(self) -> str | None:
        """The flow run's page in the Prefect UI, once it exists. In process there is none.

        On the local server, the link holds the token that signs a browser in.
        """
        url = self._open_run.recorder.url
        return url and sign_in_link(self._config.settings.home, url)

    async def execute(self, calls: Calls, **options: Unpack[BatchOptions]) -> list[Result]:
        """Run a batch in this run, as `Scheduler.execute` does."""
        results, _ = await perform(self, Work.of_calls(calls), Options.of(options, BatchOptions))
        return results

    async def respond(self, message: Any, **options: Unpack[MessageOptions]) -> Reply:
        """Answer a provider's message in this run, as `Scheduler.respond` does."""
        checked = Options.of(options)
        read, work = read_message(self._config, self, message, checked)
        return read.reply(*await perform(self, work, checked))

    async def respond_stream(self, events: Events, **options: Unpack[MessageOptions]) -> Reply:
        """Answer a message as it streams. Read-only calls start as soon as they are complete.

        Under a `batch_id`, it is the same turn as the same message whole.

        Raises:
            StreamError: The stream broke. Its `reply` answers the calls that had arrived.
        """
        return await perform_stream(self, events, Options.of(options))

    def stream(self, message: Any, **options: Unpack[MessageOptions]) -> AsyncIterator[Event]:
        """Answer a message in this run, event by event, as `Scheduler.stream` does."""
        respond = self.respond_stream if is_stream(message) else self.respond
        return events_of(partial(respond, message, **options))

    def submit(self, call: Call | Mapping[str, Any], *, context: Any = None) -> Awaitable[Result]:
        """Place one call in the run's queue, now, and return its result to await.

        Submitted calls keep their order as those of one batch do, and share its cap. Each runs on
        the event loop that submitted it. Cancelling the awaitable cancels that call alone.

        Raises:
            PlanError: The call is malformed, or depends on another.
            RunCancelled: The flow run has been cancelled.
        """
        (valid,) = as_calls([call])
        if valid.depends_on:
            raise PlanError("a submitted call takes no depends_on; await the other call first")
        if not asyncio._get_running_loop():
            raise ToolschedError("submit needs a running event loop; in sync code, use execute")
        options = self._complete(Options(context))
        if self._is_inherited:
            return asyncio.create_task(self._submit_from_child(Request(valid), options))
        return self._open_run.submit(Request(valid), options)

    def __enter__(self) -> Self:
        block_on(self._open())
        self._signals.enter_context(on_sigterm(sys.exit))
        make_current(self)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._signals:
            if asyncio._get_running_loop() and not self._is_inherited and self._open_run.is_busy:
                # What is still going may need this very loop in order to end.
                self._is_closed, self._closing = True, ShieldedTask(self._close(error))
            else:
                block_on(self._close(error))

    async def __aenter__(self) -> Self:
        with ExitStack() as signals:
            signals.enter_context(on_sigterm(task_canceller()))
            await self._open()
            self._signals = signals.pop_all()
        make_current(self)
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._signals:
            await self._close(error)

    @property
    def _open_run(self) -> "OpenRun":
        if not self._opened:
            raise ToolschedError("the run is not open; use `async with scheduler.open() as run`")
        return self._opened

    @property
    def _is_inherited(self) -> bool:
        """In a forked child the run is its parent's, to add to and never to end."""
        return self._opener not in (None, os.getpid())

    async def _open(self) -> None:
        from toolsched import backends

        if self._opened:
            raise ToolschedError("a run opens once; call scheduler.open() for another")
        backend = await backends.connect(self._config.settings)
        try:
            await run_shielded(self._begin(backend))
        except asyncio.CancelledError as error:
            await self._close(error)
            raise

    async def _begin(self, backend: "Backend") -> None:
        from toolsched.runtime.open_run import OpenRun

        recorder = await backend.record(
            self._labels, self._scope, self._inherited, wants_url=self._is_attended
        )
        self._opened, self._opener = (
            OpenRun(
                self._config,
                self._scope,
                backend,
                recorder,
                self._labels,
                outlasts_turns=self._is_attended,
            ),
            os.getpid(),
        )

    async def _close(self, error: BaseException | None) -> None:
        self._is_closed = True
        if not self._opened or self._is_inherited:
            return
        if isinstance(error, Exception):
            await run_shielded(self._opened.close("Failed", f"{type(error).__name__} after "))
        else:
            await run_shielded(self._opened.close("Cancelled" if error else "Completed"))

    async def _submit_from_child(self, request: Request, options: Options) -> Result:
        async with open_run_of(self) as open_run:
            return await open_run.submit(request, options)

    def _complete(self, options: Options) -> Options:
        if self._is_closed:
            raise ToolschedError(ENDED)
        caller = current_caller.get()
        is_inside = caller and (caller.run_id == self.id or not self._names_scope)
        if caller and is_inside and options.scope is Default.SETTING:
            options = replace(options, scope=caller.scope)
        return replace(options, context=self._context) if options.context is None else options


@asynccontextmanager
async def open_run_of(run: Run) -> AsyncIterator["OpenRun"]:
    """A forked child may end without notice, so there each batch has an open run of its own."""
    if not run._is_inherited:
        yield run._open_run
        return
    from toolsched import backends

    own = Run(run._config, run._scope, run._context, run._labels, run._names_scope)
    own._inherited = run._open_run.recorder
    try:
        async with own:
            yield own._open_run
    finally:
        await shielded(start_thread(backends.flush))


def unattended(run: Run) -> Run:
    """For a run that no caller gets to see, and that so need not wait for its flow run."""
    run._is_attended = False
    return run


async def perform(run: Run, work: Work, options: Options) -> tuple[list[Result], bool]:
    options = run._complete(options)
    async with open_run_of(run) as open_run:
        return await open_run.run(work, options)


@asynccontextmanager
async def message_batch_of(run: Run, context: Any) -> AsyncIterator[tuple["OpenRun", "Batch", Any]]:
    """A batch for a message whose calls come one by one, with its run and its context."""
    options = run._complete(Options(context))
    async with open_run_of(run) as open_run, open_run.batch(options, is_message=True) as batch:
        yield open_run, batch, options.context


async def perform_stream(run: Run, events: Events, options: Options) -> Reply:
    options = run._complete(options)
    async with open_run_of(run) as open_run:
        return await open_run.run_stream(events, options)


def read_message(
    config: Config, run: Run | None, message: Any, options: Options
) -> tuple[Message, Work]:
    """Check a message against the tools that are offered to its context, or else its run's."""
    context = run._context if run and options.context is None else options.context
    read = formats.read(message, config.toolbox_for(context))
    return read, Work.of_message(read, config.follows_references(options))


def make_current(run: Run) -> None:
    _open_runs.set((*(each for each in _open_runs.get() if not each._is_closed), run))


def current_run(config: Config) -> Run | None:
    """The scheduler's innermost run that is open in this context."""
    runs = (
        run for run in reversed(_open_runs.get()) if run._config is config and not run._is_closed
    )
    return next(runs, None)

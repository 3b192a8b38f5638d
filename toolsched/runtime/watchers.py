"""Tells the host's `on_start` and `on_progress` of a call. Neither can hold it up or fail it."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from toolsched.runtime.batch import Setup
from toolsched.runtime.job import Job
from toolsched.threads import call_on_loop
from toolsched.tools.code.program import Program
from toolsched.tools.progress import listening
from toolsched.tools.view import json_form
from toolsched.values.masking import masked

_UNWATCHED = nullcontext()


def watching(setup: Setup, job: Job) -> AbstractContextManager[None]:
    """The block runs the call's tool."""
    is_watched = setup.config.on_start or setup.config.on_progress
    return _Watchers(setup, job).watching() if is_watched else _UNWATCHED


class _Watchers:
    """The hooks are called in order on the call's loop, with its arguments in JSON form."""

    def __init__(self, setup: Setup, job: Job) -> None:
        shown = {"name": job.entry.tool, "arguments": json_form(job.keywords or {})}
        self._call = job.call.model_copy(update=shown)
        self._secrets = job.entry.secrets
        self._is_program = isinstance(job.traits.tool, Program)
        self._setup = setup
        self._loop = asyncio.get_running_loop()
        self._unfinished: set[asyncio.Future[Any]] = set()
        self._failed: set[str] = set()
        self._is_over = False
        job.hooks = self._unfinished

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._tell("on_start", self._setup.config.on_start)
        try:
            with nullcontext() if self._is_program else listening(self._hear):  # sub-calls tell
                yield
        finally:
            self._is_over = True  # to what an abandoned thread reports

    def _hear(self, done: float, total: float | None, message: str) -> None:
        if hook := self._setup.config.on_progress:
            text = masked(str(message or ""), self._secrets)
            call_on_loop(self._loop, partial(self._tell, "on_progress", hook, done, total, text))

    def _tell(self, name: str, hook: Callable[..., object] | None, *told: object) -> None:
        if self._is_over or not hook:
            return
        try:
            if inspect.isawaitable(returned := hook(self._call, *told)):
                self._unfinished.add(work := asyncio.ensure_future(returned))
                work.add_done_callback(partial(self._finished, name))
        except BaseException as error:
            self._ignore(name, error)

    def _finished(self, name: str, work: asyncio.Future[Any]) -> None:
        self._unfinished.discard(work)
        if not work.cancelled() and (error := work.exception()):
            self._ignore(name, error)

    def _ignore(self, name: str, error: BaseException) -> None:
        if name not in self._failed:
            self._failed.add(name)
            self._setup.recorder.warn(f"{name} raised {type(error).__name__}, which was ignored.")

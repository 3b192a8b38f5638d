"""Readies a call: fills in references, checks the arguments, asks the host.

Each step either leaves the job nearer to running or raises `Refused`.
"""

import asyncio
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any

from toolsched.core.approvals import Ask
from toolsched.core.calls import Call, Outcome
from toolsched.runtime.config import Config
from toolsched.runtime.job import Job, Refused
from toolsched.threads import is_async, run_in_thread
from toolsched.tools.secrets import revealed
from toolsched.tools.tool import checked_arguments, declared_arguments
from toolsched.tools.view import is_same, json_form, with_edits
from toolsched.values.references import BadArguments, Source, resolve
from toolsched.values.text import describe, label, to_json


def resolve_references(job: Job, upstream_values: list[Any]) -> None:
    """Leave `job.call` with arguments of its own, in which no reference is left."""
    values: dict[str, Source] = {}
    for source in job.sources or ():
        assert source.outcome
        if source.outcome.status != "ok":
            status = source.outcome.status
            reason = f"it needs the value of '{label(source.entry.id)}', which has none ({status})"
            raise Refused(Outcome.skipped(reason))
        source.as_source = source.as_source or Source(source.outcome.value)
        values[source.entry.id] = source.as_source
    with _blaming_the_call(job):
        arguments = resolve(job.call.arguments, None if job.sources is None else values)
        if job.outside:  # last, so that nothing in those values is taken for a reference
            arguments = job.outside.fill(arguments, upstream_values)
        job.call = job.call.model_copy(update={"arguments": arguments})


async def check(job: Job, config: Config) -> None:
    """Leave `job.keywords` with what the tool will get, once the host has had its say."""
    if not config.before_call:
        _check_arguments(job)
        return
    with suppress(Refused):  # the host may yet mend them
        _check_arguments(job)
    checked, job.keywords = job.keywords, None
    if checked is None:
        arguments = await _ask_the_host(job, config, job.call.arguments)
    else:
        shown = json_form(checked)
        edited = await _ask_the_host(job, config, deepcopy(shown))
        if is_same(shown, edited):
            job.keywords = checked
            return
        assert job.traits.tool
        with _blaming_the_call(job):
            written = declared_arguments(job.traits.tool, job.call.arguments)
            arguments = with_edits(written, checked, shown, edited)
    job.call = job.call.model_copy(update={"arguments": arguments})
    _check_arguments(job)


async def _ask_the_host(job: Job, config: Config, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as `before_call` leaves them. A hook that fails denies the call."""
    assert config.before_call
    asked = job.call.model_copy(update={"name": job.entry.tool, "arguments": arguments})
    hook = partial(
        config.before_call, asked, **dict.fromkeys(config.context_parameters, job.context)
    )
    try:
        answer: Any = hook() if is_async(config.before_call) else await run_in_thread(hook)
        answer = await answer if inspect.isawaitable(answer) else answer
    except asyncio.CancelledError:
        raise
    except BaseException as error:
        answer = f"before_call raised {describe(error)}"
    if isinstance(answer, Ask):
        job.ask, answer = answer, None
    if answer is None or answer is True:
        answer = asked  # it may have edited the call in place
    if answer is False or isinstance(answer, str):
        reason = answer or "the host denied the call"
        raise Refused(Outcome("skipped", f"Skipped: {reason}", kind="before_call denied it"))
    if not isinstance(answer, Call):
        what = f"before_call returned a {type(answer).__name__}, not a Call, Ask, bool or reason"
        raise Refused(Outcome.skipped(what))
    if _changes_its_place(answer, job):
        what = "before_call may change a call's arguments only."
        raise Refused(Outcome.error(what, "BadRewrite"))
    return answer.arguments


def _check_arguments(job: Job) -> None:
    tool = job.traits.tool
    assert tool
    with _blaming_the_call(job):
        _without_secrets(job)  # so that they are known, should the check quote one
        job.keywords = checked_arguments(tool, job.call.arguments)
        if job.secrets:
            job.entry.secrets |= frozenset(revealed(job.keywords))


def logged_arguments(job: Job) -> str:
    """The call's arguments as they stand, in JSON, with the secrets masked."""
    try:
        return to_json(_without_secrets(job))
    except Exception as error:  # a cycle, or nesting without end
        return to_json({"$unloggable": type(error).__name__})


def _without_secrets(job: Job) -> Any:
    """The entry learns the secrets, so that no text of the call quotes them."""
    if not job.secrets:
        return job.call.arguments
    found: set[str] = set()
    arguments = job.secrets.mask(job.call.arguments, found)
    job.entry.secrets |= found
    return arguments


def _changes_its_place(answer: Call, job: Job) -> bool:
    """The call's place in the schedule was decided from these fields."""
    fixed = {"name": job.entry.tool, "hints": job.call.hints, "stop_after": job.call.stop_after}
    return any(getattr(answer, key) != fixed[key] for key in answer.model_fields_set & set(fixed))


@contextmanager
def _blaming_the_call(job: Job) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # a tool's own validators may raise anything
        what = str(error) if isinstance(error, BadArguments) else describe(error)
        text = f"bad arguments for {label(job.entry.tool)}: {what}. Mend them and call it again."
        raise Refused(Outcome.error(text, "BadArguments")) from None

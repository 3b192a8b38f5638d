"""Puts the jobs of a batch on its turn's record."""

from collections.abc import Sequence
from functools import partial

from toolsched.core.calls import Outcome
from toolsched.runtime.batch import Batch
from toolsched.runtime.job import Job
from toolsched.turns.turn import Turn

# A tool waits no longer for a turn's other delivery, whose writes may wait for that very tool.
_NESTED_SECONDS = 2.0


async def open_turn(batch: Batch, turn: Turn, jobs: Sequence[Job]) -> dict[int, Outcome]:
    """Wait until the turn is this batch's, and return the outcomes that its record has."""
    setup = batch.setup
    calls, repeatable = [job.asked for job in jobs], [_is_repeatable(job) for job in jobs]
    # A model's calls must end as if in its order. A program sends a batch again to mend it.
    ordered_writes = [at for at, job in enumerate(jobs) if batch.is_message and job.may_write]
    timeout = setup.config.settings.wait_timeout
    if setup.caller and setup.caller.scope == setup.scope.name and any(j.may_write for j in jobs):
        timeout = min(timeout, _NESTED_SECONDS)
    recalled = await turn.open(calls, repeatable, ordered_writes, timeout, batch.cancelled)
    has_writes = any(job.may_write for at, job in enumerate(jobs) if at not in recalled)
    if has_writes and (registry := setup.backend.registry):
        # A call that needs no lease runs while the server is away.
        needs_server = setup.config.settings.leases and setup.scope.name is not None
        turn.register(registry, needs_server=needs_server)
    return recalled


async def join_turn(
    batch: Batch, turn: Turn, jobs: Sequence[Job], recalled: dict[int, Outcome]
) -> None:
    """Give the jobs their outcomes, and store those of a stream's reads that have ended."""
    ended = [(job, job.outcome) for job in jobs if job.outcome]
    for position, job in enumerate(jobs):
        job.turn, job.position = turn, position
        if position in recalled:
            job.preset, job.entry.is_resumed = recalled[position], True
    for job, outcome in ended:
        await turn.finish(job.position, outcome, partial(batch.setup.writer.spill, job.entry))


def _is_repeatable(job: Job) -> bool | None:
    """`None` if it rests on arguments that are not final yet."""
    is_said = job.call.hints and job.call.hints.repeatable is not None
    is_open = job.traits.is_provisional and not (job.takes_values or is_said)
    return None if is_open else job.traits.repeatable

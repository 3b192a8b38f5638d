"""Has a call wait for the tasks outside its batch that it follows or takes values from."""

from typing import Any

from toolsched.core.calls import Outcome
from toolsched.runlog.entry import Cause
from toolsched.runtime.batch import Batch
from toolsched.runtime.job import Job, Refused
from toolsched.tools.arguments import canonical
from toolsched.values.text import digest, jsonable

_UPSTREAM = Cause("it depends on a task outside its batch")
_STALE = Outcome.error(
    "this call succeeded in an earlier run of its batch, with other values from its upstream "
    "tasks. It has not run again; to run it with the new values, use a new batch_id.",
    "UpstreamChanged",
)


async def wait_for_values(batch: Batch, job: Job) -> list[Any]:
    """The values of a call's upstream tasks. Raises `Refused` if one of them did not complete."""
    values = await _wait(batch, job)
    if isinstance(values, Outcome):
        raise Refused(values)
    if values and job.turn:
        job.turn.note_inputs(job.position, _digest(values))
    return values


async def unless_stale(batch: Batch, job: Job, stored: Outcome) -> Outcome:
    """A turn's record knows a call by its placeholders, which may stand for other values by now."""
    if not (job.outside and job.turn and stored.status == "ok"):
        return stored
    values, earlier = await _wait(batch, job), job.turn.inputs(job.position)
    if isinstance(values, Outcome) or not values or _digest(values) == earlier:
        return stored
    job.entry.is_resumed = False
    return _STALE


async def _wait(batch: Batch, job: Job) -> list[Any] | Outcome:
    if not job.outside:
        return []
    with batch.waiting(job, lambda: _UPSTREAM):
        return await job.outside.wait()


def _digest(values: list[Any]) -> str:
    return digest(canonical(jsonable(values)))

"""What deployments need of Prefect: flows that a worker can run, and work pools."""

import functools
import os
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Literal, NamedTuple, ParamSpec
from urllib.parse import quote

from prefect import Flow
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed
from prefect.utilities.templating import apply_values

from toolsched.backends.prefect.internals.flows import quiet_exit, worker_has_cancelled
from toolsched.backends.prefect.server import Server
from toolsched.core.errors import RunCancelled, ToolschedError
from toolsched.values.text import label

P = ParamSpec("P")

_ours: set[Callable[..., Any]] = set()


class FlowEnding(NamedTuple):
    message: str
    state: Literal["Completed", "CompletedWithFailures", "Failed", "Cancelled"] = "Completed"


def deployable(fn: Callable[P, FlowEnding]) -> Flow[P, Any]:
    """A flow that ends as its function says, and on bad input with a message for a traceback.

    The function checks its own parameters. Prefect would first replace each `{"$ref": ...}` in a
    call's arguments with the block that it names, a secret perhaps.
    """

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> State[Any]:
        try:
            message, name = fn(*args, **kwargs)
        except RunCancelled as error:
            message, name = str(error), "Cancelled"
        except ToolschedError as error:
            message, name = str(error), "Failed"
        except TerminationSignal as error:
            if worker_has_cancelled():  # then Prefect exits in the ordinary way
                raise
            # Prefect would die of the signal, with slots held and task states unsent.
            raise SystemExit(128 + error.signal) from None
        message = label(message, 2000)
        if name not in ("Failed", "Cancelled"):
            return Completed(name=name, message=message)
        data = quiet_exit(message) if is_deployed(FlowRunContext.get()) else None
        return (Failed if name == "Failed" else Cancelled)(message=message, data=data)

    _ours.add(run)
    return Flow(run, validate_parameters=False, persist_result=False)


def is_deployed(context: FlowRunContext | None) -> bool:
    """Whether this is a deployment's run of one of our own flows."""
    if not (context and context.flow and context.flow_run):
        return False
    return bool(context.flow_run.deployment_id) and context.flow.fn in _ours


def flow_run_id() -> str:
    return str(flow_run.id)


def expand(template: str) -> str:
    """Fill in `{{ $VARIABLE }}`, as `prefect deploy` does."""
    return str(apply_values(template, dict(os.environ), remove_notset=False))


def ensure_pool(server: Server, name: str) -> str:
    """The type of a work pool. One that is missing is made as a process pool."""
    from prefect.workers.process import ProcessWorker

    pool = server.ask("GET", f"/work_pools/{quote(name)}", expect=[HTTPStatus.NOT_FOUND])
    if not pool.is_success:
        template = ProcessWorker.get_default_base_job_template()
        body = {"name": name, "type": ProcessWorker.type, "base_job_template": template}
        pool = server.ask("POST", "/work_pools/", body)
    return str(pool.json()["type"])

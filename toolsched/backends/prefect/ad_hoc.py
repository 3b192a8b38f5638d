"""The flow and the deployment under which the runs that programs start by themselves are filed."""

import logging
from functools import partial
from http import HTTPStatus

from prefect import Flow

from toolsched.backends.prefect.automations import Automation
from toolsched.backends.prefect.channel import Channel
from toolsched.backends.prefect.liveness import MARK_CRASHED
from toolsched.backends.prefect.request_queue import Priority

logger = logging.getLogger("toolsched")

_DEPLOYMENT = {
    "name": "ad-hoc",
    "description": (
        "Runs that programs start by themselves. They are filed here so that the UI offers Cancel "
        "and Pause. No worker serves this deployment, so do not start or retry a run of it."
    ),
}
# With Cancel the UI also offers Retry, after which a run would wait for ever for a worker.
_REFUSE_RETRIES = Automation(
    name="toolsched: end a retry that no worker will take",
    trigger={"posture": "Reactive", "expect": ["prefect.flow-run.AwaitingRetry"]},
    change={
        "state": "CANCELLED",
        "name": "NotRetried",
        "message": "Nothing ran again. Only the program that made these calls can send them again.",
    },
    without_it="A run that is retried in the Prefect UI will stay AwaitingRetry",
)


async def _tool_calls() -> None:
    """Tool calls from a language model, run as fast as is safe."""


FLOW = Flow(_tool_calls, name="toolsched", retries=0, persist_result=False)


async def ensure_deployment(channel: Channel, flow_id: str) -> dict[str, str]:
    """The fields that file a flow run under it. The UI offers Cancel only on such a run."""
    ask = partial(channel.request, priority=Priority.START, expect=range(400, 500))
    found = await ask("GET", f"/deployments/name/{FLOW.name}/{_DEPLOYMENT['name']}")
    if found.status_code == HTTPStatus.NOT_FOUND:
        found = await ask("POST", "/deployments/", _DEPLOYMENT | {"flow_id": flow_id})
    if not found.is_success:
        logger.warning(
            "The Prefect UI will offer no Cancel and mark no run Crashed: the server said %s to "
            "the deployment toolsched/ad-hoc.",
            found.status_code,
        )
        return {}
    await MARK_CRASHED.ensure(channel, "deployment", found.json()["id"])
    await _REFUSE_RETRIES.ensure(channel, "flow", flow_id)
    return {"deployment_id": found.json()["id"]}

"""How a server learns that a run's process has died: an automation misses the run's heartbeat.

The clock starts with the server's own Running event, so a short run sends no heartbeat at all.
"""

import logging
from functools import partial
from http import HTTPStatus
from typing import Any
from uuid import uuid4

from toolsched.backends.prefect.channel import Channel
from toolsched.backends.prefect.delivery import past_refusal
from toolsched.backends.prefect.request_queue import Priority
from toolsched.runlog.log import now

logger = logging.getLogger("toolsched")

BEAT_SECONDS = 100
SILENCE_SECONDS = 240  # one heartbeat may be lost
WITH_FAILURES = "CompletedWithFailures"
DEFERRED = "Deferred"

_BEAT = "toolsched.heartbeat"
_NAME = "toolsched: mark a run Crashed when its process is gone"
_ENDS = (
    *("Completed", WITH_FAILURES, DEFERRED),
    *("Failed", "Cancelled", "Crashed", "TimedOut", "AwaitingRetry"),
)


def heartbeat(flow_run_id: str, deployment_id: str) -> dict[str, Any]:
    return {
        "id": str(uuid4()),
        "occurred": now().isoformat(),
        "event": _BEAT,
        "resource": {"prefect.resource.id": f"prefect.flow-run.{flow_run_id}"},
        "related": [_deployment(deployment_id)],
    }


async def ensure_automation(channel: Channel, deployment_id: str) -> None:
    """Give a deployment its automation."""
    owner = _deployment(deployment_id)["prefect.resource.id"]
    warning = "A run whose process dies will stay Running in the Prefect UI"
    await automate(channel, owner, _automation(deployment_id), warning)


async def automate(channel: Channel, owner: str, automation: dict[str, Any], warning: str) -> None:
    """Make an automation, or log `warning` if the server refuses it.

    One of that name which the owner has is left as it is, also if it is switched off.
    """

    async def ask(method: str, path: str, body: Any = None, **options: Any) -> Any:
        path = f"/automations/{path}"
        return await channel.request(method, path, body, priority=Priority.START, **options)

    async def existing() -> list[str]:
        found = (await ask("GET", f"related-to/{owner}")).json()
        return sorted(each["id"] for each in found if each["name"] == automation["name"])

    with past_refusal(partial(logger.warning, "%s: %s", warning)):
        if not await existing():
            await ask("POST", "", automation | {"owner_resource": owner})
            for twin in (await existing())[1:]:  # of a process that started at the same moment
                await ask("DELETE", twin, expect=[HTTPStatus.NOT_FOUND])


def _automation(deployment_id: str) -> dict[str, Any]:
    trigger = {
        "type": "event",
        "posture": "Proactive",
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "match_related": _deployment(deployment_id),
        "for_each": ["prefect.resource.id"],
        "after": ["prefect.flow-run.Running", _BEAT],
        "expect": [_BEAT, *(f"prefect.flow-run.{name}" for name in _ENDS)],
        "threshold": 1,
        "within": SILENCE_SECONDS,
    }
    why = f"Its process has sent no heartbeat for {SILENCE_SECONDS} seconds."
    return {
        "name": _NAME,
        "description": f"A live run sends a heartbeat every {BEAT_SECONDS} seconds.",
        "trigger": trigger,
        "actions": [{"type": "change-flow-run-state", "state": "CRASHED", "message": why}],
    }


def _deployment(id_: str) -> dict[str, str]:
    return {
        "prefect.resource.id": f"prefect.deployment.{id_}",
        "prefect.resource.role": "deployment",
    }

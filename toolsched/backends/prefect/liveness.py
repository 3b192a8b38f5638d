"""How a server learns that a run's process has died: an automation misses the run's heartbeat.

The clock starts with the server's own Running event, so a short run sends no heartbeat at all.
"""

from typing import Any
from uuid import uuid4

from toolsched.backends.prefect.automations import Automation
from toolsched.backends.prefect.internals.events import related
from toolsched.runlog.log import now

BEAT_SECONDS = 100
SILENCE_SECONDS = 240  # one heartbeat may be lost
WITH_FAILURES = "CompletedWithFailures"
DEFERRED = "Deferred"

_BEAT = "toolsched.heartbeat"
_ENDS = (
    *("Completed", WITH_FAILURES, DEFERRED),
    *("Failed", "Cancelled", "Crashed", "TimedOut", "AwaitingRetry"),
)

MARK_CRASHED = Automation(
    name="toolsched: mark a run Crashed when its process is gone",
    description=f"A live run sends a heartbeat every {BEAT_SECONDS} seconds.",
    trigger={
        "posture": "Proactive",
        "after": ["prefect.flow-run.Running", _BEAT],
        "expect": [_BEAT, *(f"prefect.flow-run.{name}" for name in _ENDS)],
        "threshold": 1,
        "within": SILENCE_SECONDS,
    },
    change={
        "state": "CRASHED",
        "message": f"Its process has sent no heartbeat for {SILENCE_SECONDS} seconds.",
    },
    without_it="A run whose process dies will stay Running in the Prefect UI",
)


def heartbeat(flow_run_id: str, deployment_id: str) -> dict[str, Any]:
    return {
        "id": str(uuid4()),
        "occurred": now().isoformat(),
        "event": _BEAT,
        "resource": {"prefect.resource.id": f"prefect.flow-run.{flow_run_id}"},
        "related": [related("deployment", deployment_id)],
    }

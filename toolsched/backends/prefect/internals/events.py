"""The events by which the server learns of task runs."""

from typing import Any

from prefect.client.schemas.objects import State, TaskRun

from toolsched.backends.prefect.parcel import Json

QUEUE_LENGTH = 10_000
"""The server answers at once and records later. It drops the events that do not fit its queue."""

_NOT_IN_EVENTS = {
    *("id", "created", "updated", "flow_run_id", "estimated_start_time_delta"),
    *("state", "state_id", "state_type", "state_name", "estimated_run_time"),
}


def state_event(run: TaskRun, last: State[Any], state: State[Any]) -> Json:
    """It names no flow run yet; see `in_flow_run`. A task run's latest event counts."""
    occurred = state.timestamp.isoformat()
    return {
        "id": str(state.id),
        "occurred": occurred,
        "event": f"prefect.task-run.{state.name}",
        "resource": {
            "prefect.resource.id": f"prefect.task-run.{run.id}",
            "prefect.resource.name": run.name,
            "prefect.run-count": str(run.run_count),
            "prefect.state-message": state.message or "",
            "prefect.state-name": state.name,
            "prefect.state-timestamp": occurred,
            "prefect.state-type": state.type.value,
            "prefect.orchestration": "client",
        },
        "related": [related("tag", tag) for tag in sorted(run.tags)],
        "payload": {
            "intended": {"from": last.type.value, "to": state.type.value},
            "initial_state": _gist(last),
            "validated_state": _gist(state) | {"data": None},
            "task_run": run.model_dump(mode="json", exclude_none=True, exclude=_NOT_IN_EVENTS),
        },
    }


def in_flow_run(event: Json, flow_run: Json) -> Json:
    """The server drops an event whose flow run it does not have."""
    owners = [
        related("flow-run", flow_run["id"], flow_run["name"]),
        related("flow", flow_run["flow_id"], flow_run["flow_name"]),
    ]
    if flow_run["deployment_id"]:
        owners.append(related("deployment", flow_run["deployment_id"]))
    return event | {"related": [*event["related"], *owners]}


def related(kind: str, id_: str, name: str | None = None) -> dict[str, str]:
    """A flow, a deployment or the like, as the events of its runs name it."""
    resource = {"prefect.resource.id": f"prefect.{kind}.{id_}", "prefect.resource.role": kind}
    return resource | ({"prefect.resource.name": name} if name else {})


def _gist(state: State[Any]) -> Json:
    about = {"type": state.type.value, "name": state.name, "message": state.message or ""}
    return about | {"state_details": {}}

"""What the server's REST API does beyond its reference.

- The limit of a tag is an ordinary limit under a prefixed name. Only the routes for tags can list
  its leases or give one back by its holder. A limit that is missing grants any lease.
- A flow run may be created already paused for input. The server then takes only the first resume,
  and keeps its input. Any input of a flow run is created only if it is absent.
- The event of a limit's creation has the limit's rate.
"""

import re
from datetime import datetime
from http import HTTPStatus
from urllib.parse import quote
from uuid import UUID

import httpx
from pydantic import BaseModel, TypeAdapter

from toolsched.backends.prefect.parcel import Json

MAINTENANCE_HEADER = "prefect-maintenance"

_NO_SUCH_SUBJECT = re.compile(
    r'\{\s*"(detail|exception_message)":\s*'
    r'"(flow|task|artifact|deployment|concurrency|variable|automation|work)[^"]* not found',
    re.IGNORECASE,
)


class _TagLimit(BaseModel):
    active_slots: list[UUID]  # the holder of each lease


TAG_LIMIT = TypeAdapter(_TagLimit)


def limit_of_tag(tag: str) -> str:
    return f"tag:{tag}"


def tag_path(tag: str) -> str:
    """A GET of it gives a `TAG_LIMIT`. A POST to its `/reset` ends all the limit's leases."""
    return f"/concurrency_limits/tag/{quote(tag)}"


def holder(id_: UUID) -> Json:
    """The routes for tags know a lease only if a task run holds it. That run need not exist."""
    return {"type": "task_run", "id": str(id_)}


def revocation(tag: str, holder_id: UUID) -> tuple[str, Json]:
    """The path and the body of a POST that gives back a holder's lease, if it has one."""
    return "/concurrency_limits/decrement", {"names": [tag], "task_run_id": str(holder_id)}


def input_keys(prefix: str) -> dict[str, str]:
    """The keys of a flow run's inputs from which the UI draws a form, and that of its answer."""
    return {part: f"{prefix}-{part}" for part in ("description", "schema", "response")}


def paused_for_input(keys: dict[str, str], until: datetime | None) -> Json:
    details = {"run_input_keyset": keys, "pause_timeout": until and until.isoformat()}
    return {"type": "PAUSED", "state_details": details}


def is_missing(response: httpx.Response) -> bool:
    """Whether Prefect itself says that it does not have what the request is about."""
    is_404 = response.status_code == HTTPStatus.NOT_FOUND
    return is_404 and bool(_NO_SUCH_SUBJECT.match(response.text))


def is_stale_token(response: httpx.Response) -> bool:
    return response.status_code == HTTPStatus.FORBIDDEN and "Invalid CSRF token" in response.text

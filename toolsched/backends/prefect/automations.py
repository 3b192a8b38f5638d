"""Automations by which the server ends a flow run that no process is left to end."""

import logging
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, Literal

from toolsched.backends.prefect.channel import Channel
from toolsched.backends.prefect.delivery import past_refusal
from toolsched.backends.prefect.internals.events import related
from toolsched.backends.prefect.parcel import Json
from toolsched.backends.prefect.request_queue import Priority

logger = logging.getLogger("toolsched")


@dataclass(frozen=True)
class Automation:
    """Changes the state of each run of one flow or deployment that meets its trigger."""

    name: str
    trigger: Json  # the events to look for, in the fields of Prefect's event trigger
    change: Json  # the `state`, and its `name` and `message`
    without_it: str  # the warning, should the server refuse it
    description: str = ""

    async def ensure(self, channel: Channel, kind: Literal["flow", "deployment"], id_: str) -> None:
        """Make it, unless the flow or deployment has one of its name, even a switched-off one."""
        owner = related(kind, id_)
        resource = owner["prefect.resource.id"]

        async def ask(method: str, path: str, body: Any = None, **options: Any) -> Any:
            path = f"/automations/{path}"
            return await channel.request(method, path, body, priority=Priority.START, **options)

        async def existing() -> list[str]:
            found = (await ask("GET", f"related-to/{resource}")).json()
            return sorted(each["id"] for each in found if each["name"] == self.name)

        with past_refusal(partial(logger.warning, "%s: %s", self.without_it)):
            if not await existing():
                await ask("POST", "", self._for_runs_of(owner) | {"owner_resource": resource})
                for twin in (await existing())[1:]:  # of a process that started at the same moment
                    await ask("DELETE", twin, expect=[HTTPStatus.NOT_FOUND])

    def _for_runs_of(self, owner: dict[str, str]) -> Json:
        each_run = {
            "type": "event",
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": owner,
            "for_each": ["prefect.resource.id"],
        }
        return {
            "name": self.name,
            "description": self.description,
            "trigger": each_run | self.trigger,
            "actions": [{"type": "change-flow-run-state", **self.change}],
        }

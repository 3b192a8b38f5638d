"""Every scope that has limits on a server, and the runs that hold its slots."""

import asyncio
from collections import defaultdict
from typing import Any

from pydantic import BaseModel

from toolsched.backends.prefect.limits import TAGGED, ServerLimit, parse_name, tag_of
from toolsched.backends.prefect.server import Server
from toolsched.core.leases import Kind

_RECORDING_SECONDS = 2  # a task run reaches the server some time after its lease
_RUNNING: dict[str, Any] = {"state": {"type": {"any_": ["RUNNING"]}}}
_OPEN = {"state": {"type": {"any_": ["RUNNING", "PAUSED", "CANCELLING"]}}}


class Holder(BaseModel):
    """A flow run, and the names of its calls that are running in the scope."""

    id: str
    name: str
    url: str
    calls: list[str]


class Holders(BaseModel):
    leases: int = 0
    runs: list[Holder] = []


Scopes = dict[str, dict[Kind, ServerLimit]]


async def all_scopes(server: Server) -> Scopes:
    scopes: Scopes = defaultdict(dict)
    for each in await server.list_all("/v2/concurrency_limits/filter", {}):
        if parsed := parse_name(each["name"]):
            scopes[parsed[0]][parsed[1]] = ServerLimit.model_validate(each)
    return dict(sorted(scopes.items()))


async def holders(server: Server, scope: str) -> Holders:
    """Who is in a scope whose slots are held."""
    found = await _look(server, scope)
    if found.leases and not found.runs:
        await asyncio.sleep(_RECORDING_SECONDS)
        return await _look(server, scope)
    return found


async def _look(server: Server, scope: str) -> Holders:
    """A lease names only the call that asked for it, and serves every run of that process.

    So the runs are those with calls running in the scope, and only failing that those that asked.
    """
    askers: list[str] = []
    calls = defaultdict[str, list[str]](list)
    for kind in TAGGED:
        askers += map(str, await server.limits.holders(scope, kind))
        each = tag_of(scope, kind)
        running = {"task_runs": _RUNNING | {"tags": {"all_": [each]}}, "flow_runs": _OPEN}
        for task in await server.list_all("/task_runs/filter", running):
            calls[task["flow_run_id"]].append(task["name"])
    if not askers:
        return Holders()

    which = (
        {"flow_runs": {"id": {"any_": list(calls)}}}
        if calls
        else {"task_runs": {"id": {"any_": askers}}}
    )
    runs = [
        Holder(
            id=run["id"],
            name=run["name"],
            url=server.run_url(run["id"]),
            calls=sorted(calls[run["id"]]),
        )
        for run in await server.list_all("/flow_runs/filter", which)
    ]
    return Holders(leases=len(askers), runs=runs)

"""Removes from the server the limits of idle scopes, and pruned turns.

A scope that is used again makes its limits anew. Deleting a limit forgets its holders, and the next
process would then overlap them. So a limit is deleted only under a lease of all its slots. Whoever
comes meanwhile waits, finds the limit gone, and makes another.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from typing import Any

from toolsched.backends.prefect.limits import LIMITS_PATH, ServerLimit, limit_name
from toolsched.backends.prefect.registry import TurnRegistry
from toolsched.backends.prefect.request_queue import Priority
from toolsched.backends.prefect.scopes import all_scopes
from toolsched.backends.prefect.server import Server, configured_url, connect
from toolsched.core.errors import ServerError
from toolsched.core.leases import DEFAULT_SIZES, LEASE_SECONDS, Kind
from toolsched.localserver import control
from toolsched.processes import signed_id
from toolsched.settings import Settings
from toolsched.spill.store import Store
from toolsched.turns.registry import store_id
from toolsched.turns.retention import keys_among


def prune_limits(settings: Settings, age: timedelta, *, dry_run: bool = False) -> list[str]:
    """The names of the limits removed."""
    removed: list[str] = []

    async def prune(server: Server) -> None:
        cutoff = datetime.now(UTC) - age
        for scope, limits in (await all_scopes(server)).items():
            for kind in expendable(limits, cutoff):
                if dry_run or await remove(server, scope, kind):
                    removed.append(limit_name(scope, kind))

    _on_server(settings, prune, "Idle scopes keep their limits")
    return removed


def forget_turns(settings: Settings, removed_files: list[str]) -> None:
    """Take the turns whose records were among these files off the server's list."""
    if keys := keys_among(removed_files):
        store = store_id(Store(settings.spill))
        _on_server(
            settings,
            lambda server: TurnRegistry(server).forget(keys, store),
            "The server goes on listing the pruned turns",
        )


def _on_server(
    settings: Settings, work: Callable[[Server], Coroutine[Any, Any, None]], otherwise: str
) -> None:
    """This starts no server, and one that fails is a warning."""
    try:
        if configured_url() or control.running(settings.home):
            server = connect(settings.model_copy(update={"autostart": False}))
            server.start(work(server)).result()
    except ServerError as error:
        logging.getLogger("toolsched").warning("%s: %s", otherwise, error)


def expendable(limits: dict[Kind, ServerLimit], cutoff: datetime) -> list[Kind]:
    """Of one scope. The server moves `updated` whenever a slot is taken or given back."""
    if any(each.active_slots or each.updated >= cutoff for each in limits.values()):
        return []
    return [kind for kind, each in limits.items() if _is_as_made(each, kind)]


async def remove(server: Server, scope: str, kind: Kind) -> bool:
    """Delete a limit, unless it has come into use or been edited."""
    ask = partial(server.channel.request, priority=Priority.LEASE, expect=[HTTPStatus.NOT_FOUND])
    deadline = asyncio.get_running_loop().time() + LEASE_SECONDS / 2
    if not (grant := await server.limits.take(scope, kind, DEFAULT_SIZES[kind], signed_id())):
        return False
    try:
        async with asyncio.timeout_at(deadline):  # a retry must not outlast the lease
            limit = await server.limits.find(limit_name(scope, kind), Priority.LEASE)
            if not (limit and _is_as_made(limit, kind)):
                return False
            # By id, as a second try by name could hit its successor.
            await ask("DELETE", f"{LIMITS_PATH}/{limit.id}")
            return True
    except TimeoutError:
        raise ServerError(f"the Prefect server at {server.address} is too busy") from None
    finally:
        await server.limits.give_back(grant.lease_id)


def _is_as_made(limit: ServerLimit, kind: Kind) -> bool:
    return limit.limit == DEFAULT_SIZES[kind] and limit.active and not limit.slot_decay_per_second

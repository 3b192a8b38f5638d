"""What the local server's process takes from Prefect's server code."""

import sys
from collections import Counter
from typing import Any
from uuid import UUID


def server_app() -> Any:
    """Prefect's API and UI, for the local server's process."""
    from prefect.server.api.server import create_app

    return create_app()


async def recount_slots() -> None:
    """Within a server that is starting, make each of toolsched's limits hold what its leases say.

    Prefect counts a slot in its database and files the lease in a second step. A server that dies
    between the two would keep the slot for ever, or give it back twice.
    """
    from prefect.server.concurrency.lease_storage import get_concurrency_lease_storage
    from prefect.server.database import provide_database_interface
    from prefect.server.models.concurrency_limits_v2 import read_all_concurrency_limits

    storage, held = get_concurrency_lease_storage(), Counter[UUID]()
    # The write lock keeps the service that revokes expired leases out until this is done.
    database = provide_database_interface()
    async with database.session_context(begin_transaction=True, with_for_update=True) as session:
        limits = await read_all_concurrency_limits(session, sys.maxsize, 0)  # type: ignore[attr-defined]
        active = await storage.read_active_lease_ids(limit=sys.maxsize)
        for id_ in {*active, *await storage.read_expired_lease_ids(limit=sys.maxsize)}:
            if (lease := await storage.read_lease(id_)) and lease.metadata:
                held.update(dict.fromkeys(lease.resource_ids, lease.metadata.slots))
        for limit in limits:
            if limit.name.startswith(("toolsched.", "tag:toolsched.")):
                limit.active_slots = held[limit.id]

"""Where calls are recorded and scopes are leased. Prefect's back end loads on first use."""

import importlib
import logging
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from toolsched.backends.inprocess import InProcess
from toolsched.core.errors import ServerError
from toolsched.runtime.protocols import Backend
from toolsched.spill.store import Store
from toolsched.threads import block_on, single_flight, wait_done
from toolsched.turns.approvals import Approvals

if TYPE_CHECKING:
    from toolsched.backends.prefect.server import Server
    from toolsched.settings import Settings

_PREFECT = "toolsched.backends.prefect.recorder"
_loaded: set[str] = set()


async def connect(settings: "Settings") -> Backend:
    """Make the back end ready. That may take long, and leaves nothing behind if it is cancelled."""
    if settings.backend == "inprocess":
        return InProcess()
    server = await _find_server(settings)
    from toolsched.backends.prefect.recorder import OnPrefect

    return OnPrefect(server, settings)


async def prepare(settings: "Settings") -> None:
    """Pay now for what the first run would have to. That run reports whatever is wrong."""
    if settings.backend != "inprocess":
        with suppress(ServerError):
            await (await _find_server(settings)).prepare()


async def _find_server(settings: "Settings") -> "Server":
    if _PREFECT not in _loaded:  # it takes over a second, which no event loop should wait out
        await wait_done(loading := single_flight(_PREFECT, importlib.import_module, _PREFECT))
        _loaded.add(loading.result().__name__)
    from toolsched.backends.prefect.server import find

    return await find(settings)


def wait_for_records() -> None:
    """Block until the servers have what this process has recorded, for a bounded time."""
    if server := sys.modules.get("toolsched.backends.prefect.server"):
        server.wait_for_records()


def approvals(settings: "Settings", store: Store) -> Approvals:
    """Where a person's answers go. The store is enough for that, should the server be down."""
    try:
        return Approvals.of(store, block_on(connect(settings)).forms)
    except ServerError as error:
        logging.getLogger("toolsched").warning("Only the store is asked for approvals: %s", error)
        return Approvals.of(store, None)

"""Where calls are recorded and scopes are leased. Prefect's back end loads on first use."""

import importlib
import logging
from contextlib import suppress
from typing import TYPE_CHECKING
from uuid import UUID

from toolsched.backends.inprocess import InProcess
from toolsched.core.errors import ServerError
from toolsched.runlog.replay import LoggedRun, find_run
from toolsched.runtime.protocols import Backend
from toolsched.spill.store import Store
from toolsched.threads import block_on, single_flight, wait_done
from toolsched.turns.approvals import Approvals

if TYPE_CHECKING:
    from toolsched.backends.prefect.recorder import OnPrefect
    from toolsched.settings import Settings

_PREFECT = "toolsched.backends.prefect.recorder"
_loaded: set[str] = set()


async def connect(settings: "Settings") -> Backend:
    """Make the back end ready. That may take long, and leaves nothing behind if it is cancelled."""
    if settings.backend == "inprocess":
        return InProcess()
    return await _on_prefect(settings)


async def prepare(settings: "Settings") -> None:
    """Pay now for what the first turn would have to. That turn reports whatever is wrong."""
    if settings.backend != "inprocess":
        with suppress(ServerError):
            await (await _on_prefect(settings)).prepare()


async def _on_prefect(settings: "Settings") -> "OnPrefect":
    if _PREFECT not in _loaded:  # it takes over a second, which no event loop should wait out
        await wait_done(loading := single_flight(_PREFECT, importlib.import_module, _PREFECT))
        _loaded.add(loading.result().__name__)
    from toolsched.backends.prefect.recorder import OnPrefect
    from toolsched.backends.prefect.server import find

    return OnPrefect(await find(settings), settings)


def flush() -> None:
    """Block, for a bounded time, until the servers have this process's records and idle leases."""
    if _PREFECT in _loaded:
        from toolsched.backends.prefect import server

        server.flush_all()


def find_log(settings: "Settings", run: str | None) -> LoggedRun:
    """`find_run`, which also takes the id of a flow run whose log another machine has stored."""

    def run_id_of(flow_run_id: UUID) -> str | None:
        if settings.backend == "inprocess":
            return None
        from toolsched.backends.prefect import server

        return server.run_id_of(settings, flow_run_id)

    return find_run(run, settings.home, settings.spill, run_id_of)


def approvals(settings: "Settings", store: Store) -> Approvals:
    """Where a person's answers go. The store is enough for that, should the server be down."""
    try:
        return Approvals.of(store, block_on(connect(settings)).forms)
    except ServerError as error:
        logging.getLogger("toolsched").warning("Only the store is asked for approvals: %s", error)
        return Approvals.of(store, None)

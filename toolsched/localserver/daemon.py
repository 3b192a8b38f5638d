"""The local server's process: Prefect's API and UI, and the spill viewer, on one loopback port."""

import asyncio
import gc
import os
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import uvicorn
from filelock import FileLock, Timeout
from starlette.routing import Mount
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolsched.localserver import control, credentials, proxies
from toolsched.localserver.guard import SPILLS, Guard
from toolsched.processes import ProcessIdentity
from toolsched.spill.store import Store
from toolsched.spill.viewer import viewer

_OUR_WRITES = ("-with-lease", "/flows/", "/flow_runs/", "/set_state", "/artifacts/", "/logs/")


class OneWriteAtATime:
    """Queues requests that write. Of two at once, SQLite would fail one with a 503."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turn = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").endswith(_OUR_WRITES):
            return await self._app(scope, receive, send)
        # Read first, so that a client that stalls holds up no other.
        early = [await receive()]
        while early[-1].get("more_body"):
            early.append(await receive())

        async def replay() -> Message:
            return early.pop(0) if early else await receive()

        async with self._turn:
            return await self._app(scope, replay, send)


def prefect_environment(launch: control.Launch, port: int, token: str) -> dict[str, str]:
    folder, url = control.folder(launch.home), f"http://127.0.0.1:{port}"
    return {
        "PREFECT_HOME": str(folder),
        "PREFECT_API_URL": f"{url}/api",
        "PREFECT_API_AUTH_STRING": credentials.auth_string(token),
        "PREFECT_SERVER_API_AUTH_STRING": credentials.auth_string(token),
        "PREFECT_UI_API_URL": "/api",
        "PREFECT_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url,
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "DO_NOT_TRACK": "1",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        # Leases kept in memory would be forgotten in a restart, and their slots never returned.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
            "prefect.server.concurrency.lease_storage.filesystem"
        ),
        "PREFECT_SERVER_SERVICES_REPOSSESSOR_LOOP_SECONDS": "5",
        # Fewer, larger writes leave SQLite free for leases.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
    }


def _bind(launch: control.Launch) -> socket.socket:
    """Not yet listening: a request that queued up while the server starts would run stale."""
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    last = control.last_known(launch.home)
    try:
        listener.bind(("127.0.0.1", launch.port or (last.port if last else 0)))
    except OSError as error:
        credentials.discard(launch.home)  # whoever has the port may have been sent the token
        if launch.port:
            sys.exit(f"cannot listen on port {launch.port}: {error.strerror}; change server_port")
        listener.bind(("127.0.0.1", 0))
    return listener


def _app(launch: control.Launch, port: int, token: str) -> ASGIApp:
    os.environ.update(prefect_environment(launch, port, token))  # Prefect reads it on import
    proxies.bypass(os.environ["PREFECT_API_URL"])
    from toolsched.backends.prefect.internals.server_process import recount_slots, server_app

    app, own_store = server_app(), Store(launch.spill)
    services = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: ASGIApp) -> AsyncIterator[None]:
        async with services(app):
            await recount_slots()
            yield

    app.router.lifespan_context = lifespan
    spills = viewer(lambda: [*control.local_stores(launch.home), own_store])
    app.router.routes.insert(0, Mount(SPILLS, spills))
    return OneWriteAtATime(app)


async def _serve(launch: control.Launch) -> None:
    listener = _bind(launch)
    port = listener.getsockname()[1]
    token = credentials.read_or_create(launch.home)
    guard = Guard(_app(launch, port, token), token, port)
    config = uvicorn.Config(
        guard, log_level="warning", timeout_graceful_shutdown=2, timeout_keep_alive=60
    )
    server = uvicorn.Server(config)
    async with asyncio.TaskGroup() as tasks:  # if the watch fails, the server ends with its error
        watch = tasks.create_task(_watch(server, guard, launch, port))
        await server.serve([listener])
        watch.cancel()


async def _watch(server: uvicorn.Server, guard: Guard, launch: control.Launch, port: int) -> None:
    """Announce the server once it answers, and end it when it is idle or its owner is gone."""
    while not server.started:
        await asyncio.sleep(0.05)
    gc.freeze()  # or each full collection would stall requests while it walks all of Prefect
    state = control.LocalServer(
        **dict(ProcessIdentity.of(os.getpid())), port=port, store=launch.spill.url
    )
    draft = control.folder(launch.home) / "state.new"
    draft.write_text(state.model_dump_json())
    draft.replace(draft.with_suffix(".json"))

    guard.last_request = time.monotonic()
    # An owner is the parent, and an orphan is given another.
    while launch.owner in (None, os.getppid()):
        if time.monotonic() - guard.last_request > launch.idle_seconds:
            break
        await asyncio.sleep(0.5)
    server.should_exit = True


def main() -> None:
    launch = control.Launch.model_validate_json(sys.stdin.buffer.read())
    # A starter that was killed gave up its lock while its daemon went on starting.
    while not control.running(launch.home):
        with suppress(Timeout), FileLock(control.folder(launch.home) / "server.lock", timeout=1):
            return asyncio.run(_serve(launch))
    return None


if __name__ == "__main__":
    main()

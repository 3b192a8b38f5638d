"""`Server`: all that a process keeps for one Prefect API, and how it is found."""

import asyncio
import atexit
import contextvars
import hashlib
import math
import multiprocessing.util
import re
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID
from weakref import WeakValueDictionary

import httpx
from prefect.client.orchestration import PrefectClient, SyncPrefectClient
from prefect.context import FlowRunContext, SettingsContext, get_settings_context
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_CLIENT_CSRF_SUPPORT_ENABLED,
    PREFECT_CLIENT_MAX_RETRIES,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    PREFECT_UI_URL,
    get_current_settings,
)

from toolsched.backends.prefect import ad_hoc, spool
from toolsched.backends.prefect.channel import TIMEOUT, Channel, Unreachable, drop_failed_connection
from toolsched.backends.prefect.delivery import Delivery
from toolsched.backends.prefect.internals import clients
from toolsched.backends.prefect.keeper import LeaseKeeper
from toolsched.backends.prefect.limits import ScopeLimits
from toolsched.backends.prefect.outbox import Outbox
from toolsched.backends.prefect.parcel import Json
from toolsched.backends.prefect.poller import LimitPoller
from toolsched.backends.prefect.quota import Quota
from toolsched.backends.prefect.request_queue import Priority
from toolsched.backends.prefect.watch import Watch
from toolsched.core.errors import ServerError
from toolsched.localserver import control, credentials, proxies
from toolsched.settings import Settings
from toolsched.threads import (
    block_on,
    clear_after_fork,
    run_in_background,
    single_flight,
    wait_done,
)
from toolsched.threads.abandoned import threads_delay_exit
from toolsched.threads.unfinished import Unfinished

T = TypeVar("T")

# How long `close` and the end of the process wait for records: in all, for the server to take the
# next one, and for a server that was away to show that it is back.
_RECORDS_SECONDS, _STALLED_SECONDS, _AWAY_SECONDS = 60, 10, 1
_EXIT_SECONDS = 10
# How long runs wait for a server's first answer, with leases and without.
_GREETING_SECONDS = {True: 20, False: 3}
_ADVICE = "Check PREFECT_API_URL, or unset it to use a local server"
_REGISTER_SECONDS = 600  # an operator may delete what was registered
_OLDEST = "3.9.8"
_WITHOUT_V1 = (3, 10)  # until then, the current UI is under /v2

_Prepare = Callable[[str], Awaitable[Json]]


class Server:
    """Shared by every scheduler, thread and event loop of the process."""

    def __init__(
        self, api_url: str, home: Path, *, is_local: bool, token: str | None = None
    ) -> None:
        self.api_url = api_url
        self.address = _public(api_url)
        self._is_local = is_local
        is_ours = bool(token) or control.was_at(home, api_url)
        self._is_running = partial(control.is_at, home, api_url) if is_ours else None
        if is_ours:
            proxies.bypass(api_url)
        self._profile = get_settings_context().profile
        self._task_settings = get_current_settings()
        self._auth_string = token and credentials.auth_string(token)
        if token:
            self._task_settings = self._task_settings.copy_with_update(
                {PREFECT_API_AUTH_STRING: self._auth_string}
            )
        if self._task_settings.api.url != api_url:
            self._task_settings = self._task_settings.copy_with_update(
                {
                    PREFECT_API_URL: api_url,
                    PREFECT_UI_URL: api_url.removesuffix("/api") + "/v2" * is_local,
                    PREFECT_CLIENT_CSRF_SUPPORT_ENABLED: not is_local,
                    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False,
                }
            )
        self.ui_url = _public(self._task_settings.ui_url or api_url.removesuffix("/api"))

        # The stock client would sleep for seconds on the 503s that SQLite gives under load.
        settings = self._task_settings.copy_with_update({PREFECT_CLIENT_MAX_RETRIES: 0})
        self._context = contextvars.Context()
        self._context.run(SettingsContext(profile=self._profile, settings=settings).__enter__)
        hooks = {"response": [drop_failed_connection]}
        new_client = partial(clients.new_client, PrefectClient, api_url, self._is_running)
        client = self._context.run(new_client, timeout=TIMEOUT, event_hooks=hooks)
        self.channel = Channel(client, self.address)
        delivery = Delivery(self.channel, self._create_own_flow_run, self.run_url)
        # The local server keeps its database when its port changes.
        which = "local" if is_ours else hashlib.sha256(self.address.encode()).hexdigest()[:16]
        unsent = spool.Spool(home / "outbox" / spool.VERSION / which)
        self.outbox = Outbox(self.address, delivery, unsent, self.check, self.start)
        self.watch = Watch(self.channel, self.start)
        self.waits_shown = Quota(per_second=5, at_once=25)  # waits are most when it is busiest
        self.holders_shown = Quota(per_second=0.1, at_once=3)  # a search takes several requests
        self.summaries = Quota(per_second=0.5, at_once=10)  # of runs that are still open
        self.storing: set[Future[None]] = set()  # records that wait for the store
        self.stopping = Unfinished()  # cancelled runs, whose writes have yet to end
        self.limits = ScopeLimits(self.channel)
        self._poller = LimitPoller(self.limits)
        self._lock = threading.Lock()
        self._keepers: WeakValueDictionary[str, LeaseKeeper] = WeakValueDictionary()
        self._flows: dict[str, tuple[float, asyncio.Task[Json]]] = {}
        self._task_clients: dict[asyncio.AbstractEventLoop, PrefectClient] = {}
        self._greeting: tuple[float, Future[None]] | None = None
        self._checking = asyncio.Lock()
        self._gave_up_at = -math.inf  # waiting for records
        self.is_supported = False

    @property
    def environment(self) -> dict[str, str]:
        """What points another process at this server, if Prefect's own settings do not."""
        local_only = {
            "PREFECT_API_URL": self.api_url,
            "PREFECT_UI_URL": self.ui_url,
            "PREFECT_WORKER_QUERY_SECONDS": "2",
            "DO_NOT_TRACK": "1",
        }
        secret = {"PREFECT_API_AUTH_STRING": self._auth_string} if self._auth_string else {}
        return secret | (local_only if self._is_local else {})

    @cached_property
    def sync_client(self) -> SyncPrefectClient:
        """For tools that use Prefect themselves."""
        with self.as_current():
            return clients.new_client(SyncPrefectClient, self.api_url, self._is_running)

    async def task_client(self) -> PrefectClient:
        """The one that all tasks on this event loop share."""
        if not (client := self._task_clients.get(loop := asyncio.get_running_loop())):
            with self.as_current():
                client = await clients.open_task_client(self.api_url, self._is_running)
            live = {each: kept for each, kept in self._task_clients.items() if not each.is_closed()}
            self._task_clients = live | {loop: client}
        return client

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run work that uses the channel, on the channel's loop. The outbox warns of outages."""
        return run_in_background(work, self._context, expected=(Unreachable,))

    def ask(self, method: str, path: str, body: Any = None, **options: Any) -> httpx.Response:
        """One request from sync code, as `Channel.request` makes it."""
        request = self.channel.request(method, path, body, priority=Priority.START, **options)
        return self.start(request).result()

    async def list_all(self, path: str, body: Json) -> list[Json]:
        """On the channel's loop. All that a filter finds, in pages of the server's own size."""
        found: list[Json] = []
        ask = partial(self.channel.request, "POST", path, priority=Priority.START)
        while page := (await ask(body | {"offset": len(found)})).json():
            found += page
        return found

    def keeper(self, scope: str) -> LeaseKeeper:
        with self._lock:
            keeper = self._keepers.get(scope) or LeaseKeeper(
                scope, self.limits, self._poller, self.start
            )
            self._keepers[scope] = keeper
        return keeper

    def as_current(self) -> SettingsContext:
        """Points Prefect at this server. Settings that already do are left as they are."""
        current = get_current_settings()
        has_credentials = current.api.auth_string == self._task_settings.api.auth_string
        is_set = current.api.url == self.api_url and (has_credentials or not self._auth_string)
        settings = current if is_set else self._task_settings
        return SettingsContext.model_construct(profile=self._profile, settings=settings)

    def run_url(self, flow_run_id: object) -> str:
        return f"{self.ui_url}/runs/flow-run/{flow_run_id}"

    def task_url(self, task_run_id: object) -> str:
        return f"{self.ui_url}/runs/task-run/{task_run_id}"

    async def greet(self, patience: float) -> None:
        """Raise `ServerError` for a server that is wrong, but not for one that is away.

        Only the runs within `patience` seconds of the first wait to learn which it is.
        """
        if self.is_supported:
            return
        since, checking = self._greeting = self._greeting or (
            time.monotonic(),
            self.start(self.check()),
        )
        if await wait_done(checking, max(0, since + patience - time.monotonic())):
            try:
                checking.result()
            except Unreachable as error:
                self.outbox.failed(error)
            except ServerError:
                self._greeting = None
                raise

    async def prepare(self) -> None:
        """Do now what the first run would have to."""
        _ = self.sync_client
        await self.task_client()
        if self.is_supported:
            prepare = partial(ad_hoc.ensure_deployment, self.channel)
            await wait_done(self.start(self._register(ad_hoc.FLOW.name, prepare)), _STALLED_SECONDS)

    async def check(self) -> None:
        """On the channel's loop. Raise `ServerError` unless a server that will do is there."""
        try:
            await self.channel.check()
        except Unreachable as error:
            # An address that has never answered and names no API is a mistake, and no outage.
            is_away = self.is_supported or "/api" in httpx.URL(self.address).path
            raise (Unreachable if is_away else ServerError)(f"{error}. {_ADVICE}") from None
        await self._check_version()

    async def _check_version(self) -> None:
        """Prefect Cloud, or a server that keeps it to itself, names none."""
        async with self._checking:
            if self.is_supported:
                return
            answer = await self.channel.request(
                "GET", "/admin/version", priority=Priority.START, expect=range(400, 500)
            )
            if answer.status_code == HTTPStatus.UNAUTHORIZED:
                raise ServerError(
                    f"the Prefect server at {self.address} said 401 Unauthorized. "
                    "Check PREFECT_API_KEY or PREFECT_API_AUTH_STRING"
                )
            version = _numbers(answer.text) if answer.is_success else ()
            if version and version < _numbers(_OLDEST):
                raise ServerError(
                    f"the Prefect server at {self.address} is version "
                    f"{'.'.join(map(str, version))}, and toolsched needs {_OLDEST} or later. "
                    "Upgrade the server; for a local one, run `toolsched down`"
                )
            if version and version < _WITHOUT_V1:
                self.ui_url = self.ui_url.removesuffix("/v2") + "/v2"
            self.is_supported = True
        self.outbox.resume()

    async def create_flow_run(
        self,
        flow: str,
        fields: Json,
        prepare: _Prepare | None = None,
        priority: Priority = Priority.START,
    ) -> Json:
        """On the channel's loop. `fields` needs an `idempotency_key`, as this may ask twice.

        Whenever the flow is registered, `prepare` gets its id and gives more fields for its runs.
        """
        ask = partial(self.channel.request, "POST", "/flow_runs/", priority=priority)
        answer = await ask(
            fields | await self._register(flow, prepare), expect=[HTTPStatus.CONFLICT]
        )
        if not answer.is_success:  # an operator has deleted the flow since it was registered
            self._flows.pop(flow, None)
            answer = await ask(fields | await self._register(flow, prepare))
        return dict(answer.json())

    async def _create_own_flow_run(self, fields: Json, priority: Priority) -> Json:
        flow, prepare = ad_hoc.FLOW.name, partial(ad_hoc.ensure_deployment, self.channel)
        return await self.create_flow_run(flow, fields, prepare, priority) | {"flow_name": flow}

    async def _register(self, flow: str, prepare: _Prepare | None) -> Json:
        """The fields that every run of the flow has. Those who ask together share the requests."""

        async def register() -> Json:
            try:
                made = await self.channel.request(
                    "POST", "/flows/", {"name": flow}, priority=Priority.START
                )
                flow_id = made.json()["id"]
                return {"flow_id": flow_id} | (await prepare(flow_id) if prepare else {})
            except BaseException:
                self._flows.pop(flow, None)
                raise

        known = self._flows.get(flow)
        if not known or time.monotonic() - known[0] > _REGISTER_SECONDS:
            known = self._flows[flow] = time.monotonic(), asyncio.create_task(register())
        return await known[1]

    def wait_for_records(self) -> None:
        """Block while the server is taking this home's records, for a bounded time."""
        wait(self.storing.copy(), _STALLED_SECONDS)
        flushed, deadline = self.outbox.flush(), time.monotonic() + _RECORDS_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            before = self.outbox.progress
            patience = _AWAY_SECONDS if self.outbox.is_away else _STALLED_SECONDS
            if wait([flushed], min(left, patience)).done:
                return
            if self.outbox.progress == before:
                break
        self._gave_up_at = time.monotonic()
        self.outbox.timed_out()

    def release_leases(self) -> None:
        """Give back the leases that only linger, and wait for that for a bounded time."""
        with self._lock:
            keepers = [] if self.channel.fault else list(self._keepers.values())
        wait([keeper.release() for keeper in keepers], _EXIT_SECONDS)

    def wind_up(self) -> None:
        """The process is ending. Slots go last, as a tool's thread may write until the end.

        A child of `multiprocessing` gets here before it waits for its threads. Slots that are in
        use then stay held, and are reclaimed like those of any process that has died.
        """
        wait(self.storing.copy(), _STALLED_SECONDS)
        self.stopping.cancel()
        if time.monotonic() - self._gave_up_at > _STALLED_SECONDS:  # as `close` may just have
            self.wait_for_records()
        with self._lock:
            keepers = [] if self.channel.fault else list(self._keepers.values())
        give_back = LeaseKeeper.release if threads_delay_exit() else LeaseKeeper.abandon
        wait([self.outbox.stop(), *map(give_back, keepers)], _EXIT_SECONDS)


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(r'"?(\d{1,9})\.(\d{1,9})\.(\d{1,9})', version)
    return tuple(map(int, found.groups())) if found else ()


def _public(url: str) -> str:
    return str(httpx.URL(url).copy_with(userinfo=b"")).rstrip("/")


_servers: dict[tuple[str, str | None], Server] = {}  # by address and the local server's token
clear_after_fork(_servers)  # on a shared connection, one would get the other's answers


def flush_all() -> None:
    for server in list(_servers.values()):
        server.release_leases()  # first, as another process may be waiting
        server.wait_for_records()


@atexit.register
def _wind_up() -> None:
    while _servers:
        _servers.popitem()[1].wind_up()


def configured_url() -> str | None:
    if url := get_current_settings().api.url:
        return url
    context = FlowRunContext.get()  # a user's flow may be on Prefect's ephemeral server
    return str(context.client.api_url).rstrip("/") if context else None


async def find(settings: Settings) -> Server:
    """The server that Prefect is configured for, or else the local one, started if need be.

    It may be away.
    """
    url = configured_url()
    is_ours = not url or control.is_at(settings.home, url)
    local = control.running(settings.home) if is_ours else None
    if is_ours and not local:
        await wait_done(starting := single_flight(settings.home, control.ensure, settings))
        local = starting.result()
    api_url, token = (local.api_url, credentials.read(settings.home)) if local else (str(url), None)
    if not (server := _servers.get((api_url, token))):
        try:
            server = Server(api_url, settings.home, is_local=not url, token=token)
        except httpx.InvalidURL as error:
            raise ServerError(f"{error}. {_ADVICE}") from None
        server = _servers.setdefault((api_url, token), server)
        if multiprocessing.parent_process():  # such a child ends without running `atexit`
            multiprocessing.util.Finalize(None, _wind_up, exitpriority=0)
    if not url and settings.autostart:
        key = "revive", settings.home
        server.channel.revive = partial(single_flight, key, control.revive, settings)
    await server.greet(_GREETING_SECONDS[settings.leases])
    return server


def run_id_of(settings: Settings, flow_run_id: UUID) -> str | None:
    """The id of the run that began before this flow run existed. It starts no server."""
    if not (configured_url() or control.running(settings.home)):
        return None
    found = connect(settings).ask("GET", f"/flow_runs/{flow_run_id}", expect=[HTTPStatus.NOT_FOUND])
    return found.json()["idempotency_key"] if found.is_success else None


def connect(settings: Settings) -> Server:
    """`find`, from sync code that has no use for a server that is away."""
    server = block_on(find(settings))
    server.start(server.check()).result()
    return server

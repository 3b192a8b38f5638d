"""`Server`: all that a process keeps for one Prefect API, and how it is found."""

import asyncio
import atexit
import contextvars
import re
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any, TypeVar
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

from toolsched.backends.prefect import internals
from toolsched.backends.prefect.allowance import Allowance
from toolsched.backends.prefect.channel import TIMEOUT, Channel
from toolsched.backends.prefect.keeper import LeaseKeeper
from toolsched.backends.prefect.limits import Limits
from toolsched.backends.prefect.outbox import Outbox
from toolsched.backends.prefect.request_queue import Priority
from toolsched.backends.prefect.watch import Watch
from toolsched.core.errors import ServerError
from toolsched.localserver import control, credentials
from toolsched.settings import Settings
from toolsched.threads import (
    block_on,
    clear_after_fork,
    run_in_background,
    single_flight,
    wait_done,
)

T = TypeVar("T")

_EXIT_SECONDS = 10
_REGISTER_SECONDS = 600  # an operator may delete what was registered
_OLDEST = "3.9.8"
_WITHOUT_V1 = (3, 10)  # until then, the current UI is under /v2

_Fields = dict[str, Any]


class Server:
    """Shared by every scheduler, thread and event loop of the process."""

    def __init__(self, api_url: str, *, is_local: bool, token: str | None = None) -> None:
        self.api_url = api_url
        self.address = _public(api_url)
        self._is_local = is_local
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
        client = self._context.run(internals.new_client, PrefectClient, api_url, timeout=TIMEOUT)
        self.channel = Channel(client, self.address)
        self.outbox = Outbox(self.channel, self.start)
        self.watch = Watch(self.channel, self.start)
        self.waits_shown = Allowance()
        self.limits = Limits(self.channel, self.outbox)
        self._lock = threading.Lock()
        self._keepers: WeakValueDictionary[str, LeaseKeeper] = WeakValueDictionary()
        self._flows: dict[str, tuple[float, asyncio.Task[_Fields]]] = {}
        self._checking = asyncio.Lock()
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
            return internals.new_client(SyncPrefectClient, self.api_url)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run work that uses the channel, on the channel's loop."""
        return run_in_background(work, self._context)

    def ask(self, method: str, path: str, body: Any = None, **options: Any) -> httpx.Response:
        """One request from sync code, as `Channel.request` makes it."""
        request = self.channel.request(method, path, body, priority=Priority.START, **options)
        return self.start(request).result()

    def keeper(self, scope: str) -> LeaseKeeper:
        with self._lock:
            keeper = self._keepers.get(scope) or LeaseKeeper(scope, self.limits, self.start)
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

    async def check_version(self) -> None:
        """On the channel's loop. Prefect Cloud, or a server that keeps it to itself, names none."""
        async with self._checking:
            if self.is_supported:
                return
            answer = await self.channel.request(
                "GET", "/admin/version", priority=Priority.START, expect=range(400, 500)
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

    async def create_flow_run(
        self, flow: str, fields: _Fields, prepare: Callable[[str], Awaitable[_Fields]] | None = None
    ) -> _Fields:
        """On the channel's loop. `fields` needs an `idempotency_key`, as this may ask twice.

        Whenever the flow is registered, `prepare` gets its id and gives more fields for its runs.
        """
        ask = partial(self.channel.request, "POST", priority=Priority.START)

        async def register() -> _Fields:
            flow_id = (await ask("/flows/", {"name": flow})).json()["id"]
            return {"flow_id": flow_id} | (await prepare(flow_id) if prepare else {})

        # The first try is on the flow as it was known, which an operator may since have deleted.
        for statuses in ([HTTPStatus.CONFLICT], []):
            known = self._flows.get(flow)
            if not known or time.monotonic() - known[0] > _REGISTER_SECONDS:
                known = self._flows[flow] = time.monotonic(), asyncio.create_task(register())
            answer = None
            try:
                answer = await ask("/flow_runs/", fields | await known[1], expect=statuses)
            finally:
                if not (answer and answer.is_success) and self._flows.get(flow) is known:
                    del self._flows[flow]
            if answer.is_success:
                break
        assert answer
        return dict(answer.json())

    def wind_up(self) -> list[Future[None]]:
        """The process is ending: give back every slot, and send every record."""
        with self._lock:
            keepers = list(self._keepers.values())
        return [*(keeper.abandon() for keeper in keepers), self.outbox.flush()]


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(r'"?(\d{1,9})\.(\d{1,9})\.(\d{1,9})', version)
    return tuple(map(int, found.groups())) if found else ()


def _public(url: str) -> str:
    return str(httpx.URL(url).copy_with(userinfo=b"")).rstrip("/")


_servers: dict[tuple[str, str | None], Server] = {}  # by address and the local server's token
clear_after_fork(_servers)  # on a shared connection, one would get the other's answers


@atexit.register
def _wind_up() -> None:
    servers = [each for each in _servers.values() if not each.channel.fault]
    wait([future for server in servers for future in server.wind_up()], _EXIT_SECONDS)


def configured_url() -> str | None:
    if url := get_current_settings().api.url:
        return url
    context = FlowRunContext.get()  # a user's flow may be on Prefect's ephemeral server
    return str(context.client.api_url).rstrip("/") if context else None


async def find(settings: Settings) -> Server:
    """The server that Prefect is configured for, or else the local one, started if need be."""
    url = configured_url()
    is_ours = not url or control.is_at(settings.home, url)
    local = control.running(settings.home) if is_ours else None
    if is_ours and not local:
        await wait_done(starting := single_flight(settings.home, control.ensure, settings))
        local = starting.result()
    api_url, token = (local.api_url, credentials.read(settings.home)) if local else (str(url), None)
    try:
        server = _servers.get((api_url, token)) or Server(api_url, is_local=not url, token=token)
        server = _servers.setdefault((api_url, token), server)
        if not url and settings.autostart:
            key = "revive", settings.home
            server.channel.revive = partial(single_flight, key, control.revive, settings)
        if server.channel.fault:
            await wait_done(checking := server.start(server.channel.check()))
            checking.result()
    except (ServerError, httpx.InvalidURL) as error:
        advice = "Check PREFECT_API_URL, or unset it to use a local server"
        raise ServerError(f"{error}. {advice}") from None
    if not server.is_supported:
        await wait_done(checking := server.start(server.check_version()))
        checking.result()
    return server


def connect(settings: Settings) -> Server:
    """`find`, from sync code."""
    return block_on(find(settings))

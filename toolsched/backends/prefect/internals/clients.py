"""Prefect's API clients, made cheaply and shared where Prefect would make one for each task."""

import ssl
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import httpx
from prefect.client.orchestration import PrefectClient, SyncPrefectClient
from prefect.context import AsyncClientContext
from prefect.settings import get_current_settings

_Client = TypeVar("_Client", PrefectClient, SyncPrefectClient)

IsRunning = Callable[[], bool]


def new_client(
    kind: type[_Client], api_url: str, is_running: IsRunning | None, **httpx_settings: Any
) -> _Client:
    """As `get_client` makes it, but sharing the SSL context, which saves 40 ms of CPU.

    `is_running` is given for the local server. Its client uses no proxy, and sends nothing while
    the server is stopped, as any program may have the port then.
    """
    if is_running:
        hook = _refuse_if_stopped if kind is SyncPrefectClient else _arefuse_if_stopped
        hooks = httpx_settings.get("event_hooks", {}) | {"request": [partial(hook, is_running)]}
        httpx_settings |= {"trust_env": False, "event_hooks": hooks}
    api = get_current_settings().api
    verify = _ssl_context(api.tls_insecure_skip_verify, api.ssl_cert_file)
    return kind(
        api_url,
        auth_string=api.auth_string.get_secret_value() if api.auth_string else None,
        api_key=api.key.get_secret_value() if api.key else None,
        httpx_settings={"verify": verify, **httpx_settings},
    )


async def open_task_client(api_url: str, is_running: IsRunning | None) -> PrefectClient:
    """A client for this loop's tasks. It keeps no connection, and so needs no closing."""
    limits = httpx.Limits(max_keepalive_connections=0)
    return await new_client(PrefectClient, api_url, is_running, limits=limits).__aenter__()


def using(client: PrefectClient) -> AsyncClientContext:
    """Within this, the engine and tools get `client`, where each would otherwise make one."""
    return AsyncClientContext.model_construct(client=client)


def _refuse_if_stopped(is_running: IsRunning, request: httpx.Request) -> None:
    if not is_running():
        why = "toolsched's local server had this address, and has stopped"
        raise httpx.ConnectError(why, request=request)


async def _arefuse_if_stopped(is_running: IsRunning, request: httpx.Request) -> None:
    _refuse_if_stopped(is_running, request)


@cache
def _ssl_context(skip_verify: bool, cert_file: str | None) -> ssl.SSLContext:
    if cert_file and not skip_verify:
        return ssl.create_default_context(cafile=cert_file)
    return httpx.create_ssl_context(verify=not skip_verify)

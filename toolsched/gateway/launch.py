"""Runs a gateway from the settings, until its client goes or a signal comes."""

import asyncio
import os
import re
import signal
import tempfile
from collections.abc import Coroutine
from contextlib import aclosing, chdir, closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from toolsched.core.errors import ConfigError
from toolsched.gateway.server import Gateway
from toolsched.gateway.transports import HttpEndpoint, StdioEndpoint, is_loopback
from toolsched.mcp.config import read_config
from toolsched.mcp.entry import ServerConfig
from toolsched.mcp.overrides import check_servers
from toolsched.scheduler import Scheduler
from toolsched.settings import Settings, load_settings
from toolsched.threads import call_soon
from toolsched.tools.loading import load_tools

_CODE = ("tools", "mcp")  # the settings that name code to run
_STARTED_FROM = "TOOLSCHED_STARTED_FROM"  # for an upstream: each gateway's config above it, by line
_SERVE = re.compile(r"(^|[\s/\\])toolsched(\.exe|[@=\[]\S*)?\s+serve(\s|$)")


async def run_gateway(
    file: Path | None, flags: dict[str, Any], host: str, port: int | None
) -> None:
    """Serve on HTTP, or without a `port` on stdio. `flags` are settings, over those of `file`.

    An editor starts the gateway in whatever project is open. So nothing is read from the current
    folder that the user has not named: no settings, neither ours nor Prefect's, and no module.
    """
    settings = load_settings(file, **flags)
    endpoint = StdioEndpoint() if port is None else HttpEndpoint(host, port, settings.gateway.token)
    if configs := _upstreams(settings, port):
        check_servers(settings.mcp_overrides, configs)
    if settings.backend == "prefect":
        _import_prefect()
    own = load_tools(settings.tools, file and file.parent)
    served = {name: config for name, config in configs.items() if config}
    if not (own or served):
        raise ConfigError("there is nothing to serve; name some with --tools, --mcp or --settings")
    options = {key: value for key, value in flags.items() if key not in _CODE}
    with closing(Scheduler(own, mcp={}, settings_file=file, **options)) as scheduler:
        async with aclosing(Gateway(scheduler, own, served, settings)) as gateway:
            await _until_signalled(_serve(gateway, endpoint))


def _import_prefect() -> None:
    """Import it in an empty folder, as it reads the current one before it can be told not to."""
    with tempfile.TemporaryDirectory() as empty, chdir(empty):
        from toolsched.backends.prefect.internals.folder_settings import ignore_current_folder

        ignore_current_folder()


async def _serve(gateway: Gateway, endpoint: StdioEndpoint | HttpEndpoint) -> None:
    await gateway.start()
    await endpoint.serve(gateway)


async def _until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """A signal ends only the work, so that none cuts short the closing that follows."""
    task, loop = asyncio.create_task(work), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: call_soon(loop, task.cancel))
    with suppress(asyncio.CancelledError):
        await task


def _upstreams(settings: Settings, port: int | None) -> dict[str, ServerConfig | None]:
    """The config's servers. The gateway itself, which a client's own config will list, is off."""
    source = str(settings.mcp.expanduser().resolve() if isinstance(settings.mcp, Path) else "-")
    above = os.environ.get(_STARTED_FROM, "").splitlines()
    if settings.mcp and source in above:  # by a script, say
        raise ConfigError("a gateway with the same MCP config started this one; it does not start")
    configs = read_config(settings.mcp, settings.home) if settings.mcp else {}
    mark = {_STARTED_FROM: "\n".join([*above, source])}
    return dict.fromkeys(configs) | {
        name: config.model_copy(update={"env": config.env | mark})
        for name, config in configs.items()
        if config and not _is_gateway(config, port)
    }


def _is_gateway(config: ServerConfig, port: int | None) -> bool:
    if config.command:
        return bool(_SERVE.search(" ".join([config.command, *config.args])))
    try:
        address = urlsplit(config.url)
    except ValueError:  # the server will fail to start, with a warning
        return False
    return address.netloc.endswith(f":{port}") and is_loopback(address.hostname or "")

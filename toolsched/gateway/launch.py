"""Runs a gateway from the settings, until its client goes or a signal comes."""

import asyncio
import logging
import os
import re
import signal
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from toolsched.core.errors import ConfigError
from toolsched.gateway.server import Gateway
from toolsched.gateway.transports import Http, Stdio, is_loopback
from toolsched.mcp.config import ServerConfig, read_config
from toolsched.mcp.overrides import check_servers
from toolsched.scheduler import Scheduler
from toolsched.settings import FILE, Settings, load_settings, read_file
from toolsched.threads import call_soon
from toolsched.tools.loading import load_tools

logger = logging.getLogger("toolsched")

_CODE = ("tools", "mcp")  # the settings that name code to run
_STARTED_FROM = "TOOLSCHED_STARTED_FROM"  # for an upstream: each gateway's config above it, by line
_SERVE = re.compile(r"(^|[\s/\\])toolsched(\.exe|[@=\[]\S*)?\s+serve(\s|$)")


async def run_gateway(
    file: Path | None, flags: dict[str, Any], host: str, port: int | None
) -> None:
    """`flags` are settings, over those of `file`. Without a `port` it serves stdio."""
    settings, left_out = _settings(file, flags)
    transport = Stdio() if port is None else Http(host, port, settings.gateway.token)
    own, configs = load_tools(settings.tools), _upstreams(settings, port)
    if configs and "mcp" not in left_out:  # or else its overrides may be for its own servers
        check_servers(settings.mcp_overrides, configs)
    served = {name: config for name, config in configs.items() if config}
    if not (own or served):
        raise ConfigError("there is nothing to serve; name some tools with --tools or --mcp")
    options = {key: value for key, value in flags.items() if key not in _CODE}
    found = file if file and file.exists() else None
    with Scheduler(own, mcp={}, settings_file=found, **options) as scheduler:
        async with aclosing(Gateway(scheduler, own, served, settings)) as gateway:
            await _until_signalled(_serve(gateway, transport))


def _settings(file: Path | None, flags: dict[str, Any]) -> tuple[Settings, list[str]]:
    """Also what was left out. An editor starts the gateway in whatever project is open, so once
    the flags name code, a file that was merely found there adds none.
    """
    is_found = file is FILE and any(key in flags for key in _CODE)
    if not (left_out := [key for key in _CODE if is_found and key in read_file(FILE)]):
        return load_settings(file, **flags), []
    logger.warning(
        "Not serving the %s of %s, as the flags name what to serve. --settings brings in a file's.",
        " and ".join(left_out),
        FILE.absolute(),
    )
    without = load_settings(None, **flags)
    return load_settings(file, **flags | {key: getattr(without, key) for key in _CODE}), left_out


async def _serve(gateway: Gateway, transport: Stdio | Http) -> None:
    await gateway.start()
    await transport.serve(gateway.server)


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
    address = urlsplit(config.url)
    return address.netloc.endswith(f":{port}") and is_loopback(address.hostname or "")

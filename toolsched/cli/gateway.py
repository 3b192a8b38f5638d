"""The command `serve`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from toolsched.cli.terminal import warn
from toolsched.core.errors import ConfigError
from toolsched.settings import FILE


def serve(
    *,
    mcp: Path | None = None,
    tools: Annotated[list[str] | None, Parameter(negative="")] = None,
    code_mode: Annotated[bool | None, Parameter(negative="")] = None,
    max_concurrency: int | None = None,
    scope: str | None = None,
    settings: str | None = None,
    http: int | None = None,
    host: str | None = None,
) -> None:
    """Be an MCP server, which schedules the tools of other MCP servers and your own.

    It speaks on standard input and output. In an MCP client's config:

        "toolsched": {"command": "toolsched", "args": ["serve", "--mcp", "/path/servers.json"]}

    Args:
        mcp: A desktop client's JSON file of `mcpServers`.
        tools: A `.py` file with tools, or an installed module. Repeat it for more.
        code_mode: Offer the tool `run_code`.
        max_concurrency: The most calls of one client that run at once; 10 by default.
        scope: Share limits with the other runs of this scope; `none` shares nothing.
        settings: A settings file. The current folder's `toolsched.toml` is read only if named.
        http: Serve streamable HTTP on this port instead, at the path `/mcp`.
        host: The address for `--http`. Any but loopback needs the setting `gateway.token`.
    """
    import asyncio

    from toolsched.gateway.launch import run_gateway
    from toolsched.gateway.log_filter import RepeatFilter

    if host and http is None:
        raise ConfigError("--host is the address for HTTP; add --http PORT")
    given: dict[str, Any] = {
        "mcp": mcp,
        "tools": tools,
        "code_mode": code_mode,
        "max_concurrency": max_concurrency,
        "scope": scope,
    }
    flags = {name: value for name, value in given.items() if value is not None}
    file = Path(settings).expanduser() if settings and settings != "none" else None
    if not settings and FILE.exists():
        warn(f"{FILE.absolute()} is not read. If you trust it, name it with --settings.")
    for handler in filter(None, [*logging.getLogger("toolsched").handlers, logging.lastResort]):
        handler.addFilter(RepeatFilter())
    asyncio.run(run_gateway(file, flags, host or "127.0.0.1", http))

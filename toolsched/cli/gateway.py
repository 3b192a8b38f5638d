"""The command `serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from toolsched.cli.flags import scope_option
from toolsched.cli.terminal import warn
from toolsched.core.errors import ConfigError
from toolsched.extras import require_extra
from toolsched.settings import FILE, FILE_VARIABLE, default_file


def serve(
    *,
    mcp: Path | None = None,
    tools: Annotated[list[str] | None, Parameter(negative="")] = None,
    code_mode: Annotated[bool | None, Parameter(negative="")] = None,
    max_concurrency: int | None = None,
    scope: str | None = None,
    http: int | None = None,
    host: str | None = None,
) -> None:
    """Be an MCP server, which schedules the tools of other MCP servers and your own.

    It speaks on standard input and output. In an MCP client's config:

        "toolsched": {"command": "toolsched", "args": ["serve", "--mcp", "/path/servers.json"]}

    The current folder's `toolsched.toml` is read only if `--settings` names it.

    Args:
        mcp: A desktop client's JSON file of `mcpServers`.
        tools: A `.py` file with tools, or an installed module. Repeat it for more.
        code_mode: Offer the tool `run_code`.
        max_concurrency: The most calls of one client that run at once; 10 by default.
        scope: Share limits with the other runs of this scope; `none` shares nothing.
        http: Serve streamable HTTP on this port instead, at the path `/mcp`.
        host: The address for `--http`. Any but loopback needs the setting `gateway.token`.
    """
    require_extra("mcp", "`toolsched serve`")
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
    }
    flags = {name: value for name, value in given.items() if value is not None}
    flags |= scope_option(scope)
    if default_file() is FILE:
        os.environ[FILE_VARIABLE] = "none"  # also for any scheduler that a tool makes
        if FILE.exists():
            warn(f"{FILE.absolute()} is not read. If you trust it, name it with --settings.")
    for handler in filter(None, [*logging.getLogger("toolsched").handlers, logging.lastResort]):
        handler.addFilter(RepeatFilter())
    asyncio.run(run_gateway(default_file(), flags, host or "127.0.0.1", http))

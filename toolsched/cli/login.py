"""The command `login`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from toolsched.cli.terminal import say
from toolsched.core.errors import ConfigError
from toolsched.extras import require_extra
from toolsched.mcp.config import read_config
from toolsched.settings import load_settings
from toolsched.values.text import label


def login(
    server: str,
    /,
    *,
    mcp: Path | None = None,
    oauth_scope: Annotated[list[str] | None, Parameter(negative="")] = None,
) -> None:
    """Sign in to an MCP server that wants OAuth, in a browser.

    The tokens stay in the toolsched home, and refresh themselves.

    Args:
        server: Its name in the MCP config, or its URL.
        mcp: The MCP config; by default, that of the settings.
        oauth_scope: A further OAuth scope to ask for. Repeat it for more.
    """
    require_extra("mcp", "`toolsched login`")
    from toolsched.mcp.oauth import sign_in

    chosen: dict[str, Any] = {"mcp": mcp} if mcp else {}
    settings = load_settings(**chosen)
    source = settings.mcp
    if "://" in server:
        url, server = server, server.split("/")[2].rpartition("@")[2]  # the rest may hold a key
        source = {"mcpServers": {server: {"url": url}}}
    if not source:
        raise ConfigError("name the MCP config with --mcp, or give the server's URL")
    configs = read_config(source, settings.home)
    if not (config := configs.get(server)):
        remote = ", ".join(name for name, each in configs.items() if each and each.url)
        raise ConfigError(
            f"the MCP config has no server '{label(server)}' that is switched on. "
            f"Its servers with a URL are: {label(remote, 500) or 'none'}"
        )
    asyncio.run(sign_in(server, config, oauth_scope or ()))
    say(f"Signed in to {server}.")

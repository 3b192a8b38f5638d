"""Config entries for the MCP servers that tests run."""

import sys
from pathlib import Path

from tests.support.batches import calls
from tests.support.programs import require

HERE = Path(__file__).parent


def unruly(*quirks):
    return {"command": sys.executable, "args": ["-S", str(HERE / "mcp_unruly.py"), *quirks]}


def git(repository):
    return {"command": sys.executable, "args": ["-m", "mcp_server_git", "-r", str(repository)]}


def from_npm(name, *arguments):
    program = require(f"mcp-server-{name}", f"npm's @modelcontextprotocol/server-{name}")
    return {"command": program, "args": list(map(str, arguments))}


def one(scheduler, name, **arguments):
    """The result of a batch of one call."""
    (result,) = scheduler.execute(calls((name, arguments)))
    return result


def overlapping(scheduler):
    """Whether each MCP tool may run beside others, by its name on its server."""
    names = [tool.name for tool in scheduler.tools if "__" in tool.name]
    items = scheduler.schedule(calls(*names)).items
    return {item.name.partition("__")[2]: item.can_run_parallel for item in items}

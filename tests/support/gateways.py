"""Runs `toolsched serve` as a client's config would, and talks to it with the SDK's client."""

import json
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path

from mcp import Client, StdioServerParameters, types

from tests.support.background import in_background
from tests.support.programs import TOOLSCHED

MODES = ("legacy", "auto")  # of the SDK's client; the gateway answers "auto" in the modern era
IN_PROCESS = {"TOOLSCHED_BACKEND": "inprocess"}


def upstream(*arguments):
    script = Path(__file__).with_name("mcp_upstream.py")
    return {"command": sys.executable, "args": [str(script), *arguments]}


def serve(folder, servers, *flags, settings=""):
    """The command, for `folder` as the working one. A busy machine is no slow upstream."""
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    patience = "" if "list_wait" in settings else "gateway.list_wait = 60\n"
    (folder / "toolsched.toml").write_text(patience + settings)
    return [*TOOLSCHED, "serve", "--mcp", "mcp.json", "--settings=toolsched.toml", *flags]


def on_stdio(folder, servers, *flags, settings="", env=IN_PROCESS, **options):
    """A client, which starts the gateway when it is entered."""
    program, *args = serve(folder, servers, *flags, settings=settings)
    command = StdioServerParameters(command=program, args=args, cwd=folder, env=os.environ | env)
    return Client(command, **{"mode": "legacy", "cache": None} | options)


@contextmanager
def on_http(folder, servers, *flags, settings="", env=IN_PROCESS):
    """The process, with its `url`."""
    command = serve(folder, servers, *flags, "--http", "0", settings=settings)
    with in_background(command, folder, env) as process:
        process.until_it_says("/mcp")
        process.url = re.search(r"http://\S+/mcp", process.said)[0]
        yield process
        assert "Traceback" not in process.said, process.said


async def said(client, tool, /, **arguments):
    """The text of a call that must succeed."""
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return text_of(result)


def text_of(result):
    return "\n".join(block.text for block in result.content if block.type == "text")


async def names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


def answering(name, asked=None):
    """An elicitation callback. It notes each question in `asked`."""

    async def answer(_, params):
        if asked is not None:
            asked.append(params.message)
        return types.ElicitResult(action="accept", content={"name": name})

    return answer

"""A provider's message under a batch id, streamed or whole."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.approvals import message, streamed
from tests.support.batches import statuses
from tests.support.programs import ROOT
from toolsched import PlanError, Scheduler, StreamError, tool

TURN = message(("read", {}), *[("write", {"line": line}) for line in "abc"])
KILLED = """
import asyncio, os, signal, sys
from tests.turns.test_messages import TURN, streamed
from toolsched import Scheduler, SpillPolicy, tool

def write(line: str):
    print(line, flush=True)
    if line == "b":
        os.kill(os.getpid(), signal.SIGKILL)

async def main():
    tools = [write, tool(lambda: "before", name="read", read_only=True)]
    async with Scheduler(tools, spill=SpillPolicy(url=sys.argv[1])).open() as run:
        await run.respond_stream(streamed(TURN), batch_id="turn")

asyncio.run(main())
"""


@pytest.fixture
def lines():
    return []


@pytest.fixture
def send(local, lines):
    def write(line: str):
        lines.append(line)

    scheduler = Scheduler(
        [write, tool(lambda: len(lines), name="read", read_only=True)], spill=local
    )

    async def send(how, turn=TURN, **options):
        async with scheduler.open() as run:
            if how == "whole":
                return await run.respond(turn, batch_id="turn", **options)
            events = list(streamed(turn))[: -2 if how == "broken" else None]
            return await run.respond_stream(events, batch_id="turn", **options)

    return send


@pytest.mark.parametrize("how", ["streamed", "whole"])
async def test_a_stream_killed_in_its_second_write_does_not_go_on_to_the_third(
    api, local, send, lines, how
):
    env = os.environ | {"TOOLSCHED_LEASES": "false"}  # a dead process's lease takes a minute to end
    command = [sys.executable, "-c", KILLED, local.url]
    killed = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "a\nb\n")

    reply = await send(how)
    assert statuses(reply.results) == ["ok", "ok", "interrupted", "skipped"]
    assert (reply.results[0].value, lines) == ("before", [])


@pytest.mark.parametrize(("first", "then"), [("streamed", "whole"), ("whole", "streamed")])
async def test_streamed_and_whole_resume_each_other(backend, send, lines, first, then):
    assert (await send(first)).messages == (await send(then)).messages
    assert lines == ["a", "b", "c"]


@pytest.mark.parametrize("how", ["streamed", "whole"])
async def test_the_id_is_for_one_message_in_each_scope(inprocess, send, lines, how):
    other = message(("write", {"line": "z"}))
    await send(how)
    with pytest.raises(PlanError, match="was used for other calls"):
        await send(how, other)
    await send(how, other, scope="another")
    assert lines == ["a", "b", "c", "z"]


async def test_a_stream_that_broke_leaves_its_id_free(inprocess, send, lines):
    with pytest.raises(StreamError):
        await send("broken")
    await send("streamed", message(("write", {"line": "z"})))
    assert lines == ["z"]

"""Whom a legacy upstream's question is for, without any server."""

import asyncio
from types import SimpleNamespace

import pytest
from mcp import MCPError

from toolsched.gateway.attribution import OpenCalls


async def opened(calls, client, read_only=True):
    """A call that stays open until its `answers` has one. It counts its `tries`."""
    caller = SimpleNamespace(client=client, answers=asyncio.Queue(), tries=asyncio.Queue())

    async def send():
        caller.tries.put_nowait(None)
        return await caller.answers.get()

    caller.task = asyncio.create_task(calls.make(caller, send, read_only))
    await caller.tries.get()
    return caller


async def question(calls):
    asking = asyncio.create_task(calls.asker())
    await asyncio.sleep(0)
    return asking


async def test_a_question_outside_any_call_is_for_nobody():
    with pytest.raises(MCPError, match="which client"):
        await OpenCalls().asker()


async def test_a_question_waits_for_the_calls_of_other_clients_but_not_for_later_ones():
    calls = OpenCalls()
    ann, bob = await opened(calls, "ann"), await opened(calls, "bob")
    asking = await question(calls)
    assert not asking.done() and calls.caller() is None
    await opened(calls, "carol")
    bob.answers.put_nowait("done")
    assert await asking is ann


@pytest.mark.parametrize("is_cancelled_first", [True, False])
async def test_the_question_of_a_cancelled_call_never_reaches_another_client(is_cancelled_first):
    calls = OpenCalls()
    ann, _ = await opened(calls, "ann"), await opened(calls, "bob")
    asking = None if is_cancelled_first else await question(calls)
    ann.task.cancel()
    await asyncio.wait([ann.task])
    with pytest.raises(MCPError, match="which client"):
        await (asking or calls.asker())


@pytest.mark.parametrize(("read_only", "result"), [(True, "again"), (False, "refused")])
async def test_when_all_ask_one_is_refused_and_only_a_read_is_repeated(read_only, result):
    calls = OpenCalls()
    ann, bob = await opened(calls, "ann", read_only), await opened(calls, "bob", read_only)
    first = await question(calls)
    with pytest.raises(MCPError):
        await calls.asker()
    for answer in ("refused", "again"):
        bob.answers.put_nowait(answer)
    assert await first is ann
    ann.answers.put_nowait("answered")
    assert (await ann.task, await bob.task) == ("answered", result)

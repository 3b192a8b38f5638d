"""Order, overlap, spill and the operator's view, for a client of the gateway."""

import asyncio
import re
from functools import partial

import pytest
from mcp import Client

from tests.support.gateways import MODES, on_http, on_stdio, said, text_of
from tests.support.mcp_servers import from_npm, unruly
from tests.support.waiting import eventually
from tests.support.workshop import Workshop

READERS = """
import asyncio
from toolsched import Progress, tool

everyone = asyncio.Barrier(10)


@tool(read_only=True)
async def meet() -> str:
    await everyone.wait()
    return "met"


@tool
def crawl(progress: Progress) -> None:
    progress(1, 2, "half")
"""


async def put_all(queue, *values):
    queue.put_nowait(values)


@pytest.mark.parametrize("mode", MODES)
async def test_ten_edits_land_in_order_ten_reads_overlap_and_20_mb_spill(tmp_path, mode):
    notes, huge = tmp_path / "notes.txt", tmp_path / "huge.txt"
    notes.write_text("<0>")
    huge.write_text("".join(f"line {number:014}\n" for number in range(1_000_000)))
    (tmp_path / "readers.py").write_text(READERS)
    servers = {"fs": from_npm("filesystem", tmp_path)}

    def edit(number):  # it finds its text only right after the one before
        edits = [{"oldText": f"<{number}>", "newText": f"{number} <{number + 1}>"}]
        return said(client, "fs__edit_file", path=str(notes), edits=edits)

    async with on_stdio(tmp_path, servers, "--tools=readers.py", mode=mode) as client:
        await asyncio.gather(*map(edit, range(10)))
        assert notes.read_text() == "0 1 2 3 4 5 6 7 8 9 <10>"
        assert await asyncio.gather(*(said(client, "meet") for _ in range(10))) == ["met"] * 10

        told = asyncio.Queue()
        await client.call_tool("crawl", progress_callback=partial(put_all, told))
        while not (progress := await told.get())[2]:  # a heartbeat
            pass
        assert progress == (1, 2, "half")

        result = await client.call_tool("fs__read_text_file", {"path": str(huge)})
        assert len(text_of(result).encode()) <= 50_000
        assert (len(result.content), result.structured_content) == (1, None)
        locator = re.search(r"\w+://\S+\.txt", text_of(result))[0]
        page = await said(client, "read_spill", locator=locator, offset=10_000_000, limit=20)
        assert page.startswith("line 00000000500000\n")


@pytest.mark.parametrize("mode", MODES)
async def test_a_write_waits_for_a_cancelled_one_that_goes_on_though_its_client_left(
    tmp_path, mode
):
    path, heard = tmp_path / "writing", asyncio.Queue()
    with on_http(tmp_path, {"s": unruly()}) as gateway:
        async with Client(gateway.url, mode=mode) as one:
            first = asyncio.create_task(one.call_tool("s__write", {"path": str(path)}))
            await asyncio.to_thread(eventually, path.exists)
            first.cancel()
            await asyncio.wait([first])
        async with Client(gateway.url, mode=mode) as other:
            call = other.call_tool("s__history", progress_callback=partial(put_all, heard))
            second, heartbeat = asyncio.create_task(call), asyncio.create_task(heard.get())
            await asyncio.wait([second, heartbeat], return_when="FIRST_COMPLETED")
            path.unlink()
            assert text_of(await second) == "cancelled written"


def runs_of(gateway, count):
    def ids():
        found = re.findall(r"calls are at \S+/([0-9a-f-]{36})", gateway.said)
        return len(found) == count and found

    return eventually(ids)


async def test_a_session_is_a_run_and_calls_without_one_share_a_run_until_idle(tmp_path, api):
    Workshop(tmp_path)
    (tmp_path / "readers.py").write_text(READERS)
    flags, settings = ("--tools=mine.py", "--tools=readers.py"), "gateway.idle_seconds = 0.5"
    with on_http(tmp_path, {}, *flags, settings=settings, env={}) as gateway:
        async with Client(gateway.url, mode="legacy") as client:
            await asyncio.gather(*(said(client, "write", line=line) for line in "abc"))
        async with Client(gateway.url) as one, Client(gateway.url) as other:
            await asyncio.gather(*(said(client, "meet") for client in [one, other] * 5))
        for run, count in zip(runs_of(gateway, 2), (3, 10), strict=True):
            assert len(api.task_runs(run, count)) == count
            eventually(lambda run=run: api.flow_run(run)["state"]["type"] == "COMPLETED")
        assert api.flow_run(runs_of(gateway, 2)[0])["name"] == "gateway for mcp"


async def test_two_gateways_in_one_scope_never_overlap_a_write(tmp_path, api, scope):
    def start():
        return on_stdio(tmp_path, {}, "--tools=mine.py", env={})

    def is_waiting():
        found = api.get(f"/v2/concurrency_limits/toolsched.{scope}.waiting")
        return found.is_success and found.json()["active_slots"]

    with Workshop(tmp_path) as workshop:
        async with start() as one, start() as other:
            first = asyncio.create_task(said(one, "write", line="first", hold=True))
            await asyncio.to_thread(workshop.held_by)
            second = asyncio.create_task(said(other, "write", line="second"))
            await asyncio.to_thread(eventually, is_waiting)
            assert workshop.lines == ["first"]
            workshop.let_go()
            await asyncio.gather(first, second)
        assert workshop.lines == ["first", "second"]
    assert api.held(scope) == (0, 0)

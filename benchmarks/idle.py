"""The requests of a process that only waits: 100 idle open runs, and 10 calls that need a scope.

Another process holds those scopes. The requests are counted on the wire, by a relay on loopback.
"""

import asyncio
import os
import re
from collections import Counter
from contextlib import suppress
from functools import partial

import httpx

from benchmarks.bench_server import SPAWN, in_a_fresh_process, stock_server
from benchmarks.report import Table, Target
from toolsched import Call, Scheduler, backends

_HELD = [f"held-{n}" for n in range(10)]
_WRITE = [Call(id="1", name="change")]
_SETTLING_SECONDS = 5
_REQUEST = re.compile(rb"([A-Z]+) /api(/\S*) HTTP/1\.1\r\n")


def report(options):
    runs, seconds = 2 * options.conversations, options.idle_seconds
    is_holding, may_end = SPAWN.Event(), SPAWN.Event()
    with stock_server():
        holder = SPAWN.Process(target=_hold, args=(is_holding, may_end))
        holder.start()
        try:
            assert is_holding.wait(120), "the other process never got its scopes"
            seen = in_a_fresh_process(_wait, runs, seconds)
        finally:
            may_end.set()
            holder.join()
    rates = {f"`{what}`": count * 60 / seconds for what, count in seen.most_common()}
    rates["All"] = sum(rates.values())
    heading = f"{runs} idle open runs and {len(_HELD)} waiting scopes"
    yield Table([heading, "Requests a minute"], [[k, f"{v:.0f}"] for k, v in rates.items()])
    yield Target(f"{heading}: requests a minute", rates["All"], "under", 150)


def _hold(is_holding, may_end):
    running = []

    async def change():
        running.append(None)
        if len(running) == len(_HELD):
            is_holding.set()
        while not may_end.is_set():
            await asyncio.sleep(0.2)

    async def hold_all(scheduler):
        await asyncio.gather(*(scheduler.aexecute(_WRITE, scope=scope) for scope in _HELD))

    asyncio.run(hold_all(Scheduler([change])))
    backends.flush()


async def _wait(runs, seconds):
    async def change():
        pass

    async def sit_idle(scope, has_had_its_turn):
        async with scheduler.open(scope=scope) as run:
            await run.execute(_WRITE, batch_id="first")
            has_had_its_turn.set()
            await asyncio.Future()

    seen, port = Counter(), httpx.URL(os.environ["PREFECT_API_URL"]).port
    relay = await asyncio.start_server(partial(_relay, port, seen), "127.0.0.1")
    os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{relay.sockets[0].getsockname()[1]}/api"
    scheduler, turns = Scheduler([change]), [asyncio.Event() for _ in range(runs)]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(sit_idle(f"idle-{n}", each)) for n, each in enumerate(turns)]
        for each in turns:
            await each.wait()
        tasks += [group.create_task(scheduler.aexecute(_WRITE, scope=scope)) for scope in _HELD]
        await asyncio.sleep(_SETTLING_SECONDS)
        await asyncio.to_thread(backends.flush)
        before = seen.copy()
        await asyncio.sleep(seconds)
        counted = seen - before
        assert all(task.cancel() for task in tasks), "a call has not waited for its scope"
    await asyncio.to_thread(backends.flush)  # while the relay still runs
    return counted


async def _relay(port, seen, from_client, to_client):
    async def pipe(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                if reader is from_client and (request := _REQUEST.match(data)):
                    seen[re.sub(r"[^/]*\d[^/]+", "…", b" ".join(request.groups()).decode())] += 1
                writer.write(data)
        writer.close()

    from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
    with suppress(asyncio.CancelledError):  # which asyncio would report, as the loop closes
        await asyncio.gather(pipe(from_client, to_server), pipe(from_server, to_client))

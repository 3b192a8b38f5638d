"""A client's run, when Prefect fails it or an operator stops it."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from toolsched import RunCancelled, Scheduler, ServerError
from toolsched.gateway import client_run
from toolsched.gateway.client_run import ClientRun


async def test_calls_that_wait_for_a_run_share_one_attempt_and_a_later_one_makes_another():
    attempts = []

    @asynccontextmanager
    async def open_run(name):
        attempts.append(name)
        await asyncio.sleep(0)
        raise ServerError("it is unreachable")
        yield

    session = ClientRun(SimpleNamespace(open=open_run), set(), idle_seconds=60)
    for count in (1, 2):
        burst = [session.submit(session.new_call("read", {}), None) for _ in range(5)]
        errors = await asyncio.gather(*burst, return_exceptions=True)
        assert list(map(type, errors)) == [ServerError] * 5
        assert len(attempts) == count


async def test_an_operator_stops_a_client_until_it_has_been_idle(api, caplog, monkeypatch):
    lines, is_writing, runs = [], asyncio.Event(), set()

    async def write(line: str) -> None:
        lines.append(line)
        if line == "a":
            is_writing.set()
            await asyncio.Future()

    def submit(line):
        return session.submit(session.new_call("write", {"line": line}), None)

    async def cancel():
        await is_writing.wait()
        (link,) = (each for each in caplog.messages if "calls are at" in each)
        path = f"/flow_runs/{link.rpartition('/')[2]}/set_state"
        await asyncio.to_thread(api.ask, "POST", path, {"state": {"type": "CANCELLING"}})

    session = ClientRun(Scheduler([write]), runs, idle_seconds=60)
    operator = asyncio.create_task(cancel())
    assert (await submit("a")).status == "interrupted"
    with pytest.raises(RunCancelled, match="has stopped"):
        await submit("b")
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 60)
    monkeypatch.setattr(client_run, "time", later)
    assert (await submit("c")).status == "ok"
    session.close()
    await asyncio.gather(operator, *runs)
    assert lines == ["a", "c"]

"""The watch's rules, against a list of states in place of a server."""

import asyncio
import math
import time
from collections import Counter

import httpx
import pytest

from toolsched.backends.prefect import liveness, watch


class Server:
    recorded_at = -math.inf

    def __init__(self, states):
        self.states, self.asked, self.beats = states, [], Counter()

    async def fetch(self, shape, *request, **options):
        return shape.validate_json((await self.request(*request, **options)).content)

    async def request(self, method, path, body=None, **_):
        self.asked.append(path)
        if method == "GET":
            return httpx.Response(200 if path.rpartition("/")[2] in self.states else 404)
        if path == "/events":
            self.beats.update(each["resource"]["prefect.resource.id"] for each in body)
            return httpx.Response(204)
        ids = [id_ for id_ in body["flow_runs"]["id"]["any_"] if id_ in self.states]
        if path.endswith("count"):
            types = body["flow_runs"]["state"]["type"]["any_"]
            return httpx.Response(200, json=sum(self.states[id_] in types for id_ in ids))
        return httpx.Response(200, json=[{"id": i, "state": {"type": self.states[i]}} for i in ids])


@pytest.fixture
def watched(monkeypatch):
    """1,000 runs, what their listeners heard, and what takes the watch through so many seconds."""
    server, heard = Server({str(number): "RUNNING" for number in range(1000)}), {}
    watcher = watch.Watch(server, lambda work: work.close())
    for id_ in server.states:
        watcher.add(id_, "d", lambda state, id_=id_: heard.update({id_: state and state["type"]}))

    def run_for(seconds):
        async def until(_, pause):
            nonlocal left
            left -= pause
            return left < 0

        monkeypatch.setattr(watch, "wait_done", until)
        server.asked.clear()
        for work in (watcher._keep, watcher._keep_alive):
            left = seconds
            asyncio.run(work(None))

    return server, heard, run_for


def test_one_look_finds_a_cancel_a_deletion_and_a_pause_among_many_runs(watched):
    server, heard, run_for = watched
    server.states |= {"7": "CANCELLING", "500": "PAUSED"}
    del server.states["999"]
    run_for(2)
    assert heard == {"7": "CANCELLING", "500": "PAUSED", "999": None}
    assert server.asked.count("/flow_runs/filter") == 3


def test_runs_are_watched_more_closely_while_calls_are_recorded(watched):
    server, _, run_for = watched
    run_for(60)
    assert server.asked == ["/flow_runs/count"] * 30
    server.recorded_at = time.monotonic()
    run_for(60)
    assert server.asked == ["/flow_runs/count"] * 60


def test_paused_runs_send_heartbeats_too_and_many_share_a_request(watched, monkeypatch):
    server, _, run_for = watched
    server.states |= {str(number): "PAUSED" for number in range(300)}
    run_for(2)
    assert not server.beats
    monkeypatch.setattr(liveness, "BEAT_SECONDS", 0)
    run_for(4)
    assert (server.asked.count("/events"), len(server.beats)) == (2, 1000)

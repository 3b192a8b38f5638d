"""A rate on the server: across processes, and what waiting for it costs."""

import asyncio
import json
import subprocess
import sys
import uuid

import pytest

from tests.support.batches import calls, values
from tests.support.waiting import eventually
from toolsched import Scheduler, tool
from toolsched.backends.prefect import declared_rates, rates
from toolsched.backends.prefect.channel import Channel
from toolsched.backends.prefect.server import connect
from toolsched.settings import load_settings

WORKER = """
import sys, time
from toolsched import Call, Scheduler, tool

name = sys.argv[1]
made = tool(lambda: time.time(), name=name, read_only=True, rate="5/s")
scheduler = Scheduler([made, tool(lambda: None, name="warm_up")], scope=None)
with scheduler.open():
    scheduler.execute([Call(id="a", name="warm_up")])
    print("ready", flush=True)
    sys.stdin.readline()
    results = scheduler.execute([Call(id=i, name=name) for i in range(4)])
print([result.value for result in results])
"""


def test_three_processes_keep_to_one_rate_together(api):
    command = [sys.executable, "-c", WORKER, f"api_{uuid.uuid4().hex[:8]}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command, **pipes) for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    starts = sorted(each for worker in workers for each in json.loads(worker.communicate()[0]))

    assert len(starts) == 12
    assert starts[-1] - starts[0] > 11 * 0.2 - 0.3  # the first may start that long after its token


def test_waiting_calls_do_not_each_poll_the_server(monkeypatch):
    paths, send = [], Channel._send
    monkeypatch.setattr(Channel, "_send", lambda *given: paths.append(given[2]) or send(*given))
    name = f"a b/{uuid.uuid4().hex[:8]}"
    made = tool(lambda: None, name=name, read_only=True, rate="50/s")

    values(Scheduler([made], scope=None).execute(calls(*[name] * 20)))
    assert 20 <= sum("concurrency_limits" in path for path in paths) < 20 * 6


class Rate:
    """A tool's limit, as its code and an operator change it."""

    def __init__(self, api):
        self.api, self.name = api, rates.rate_limit_name(f"Send.{uuid.uuid4().hex[:8]}")
        self.path = f"/v2/concurrency_limits/{self.name}"

    def after_use_at(self, per_second):
        rates.ServerRate(connect(load_settings()), self.name, per_second).look().result()
        return self.api.ask("GET", self.path)["slot_decay_per_second"]

    def edit(self, **fields):
        self.api.ask("PATCH", self.path, fields)

    def make_without_a_note(self, per_second):
        body = {"name": self.name, "limit": 1, "slot_decay_per_second": per_second}
        return self.api.ask("POST", "/v2/concurrency_limits/", body)["id"]


def test_a_changed_rate_holds_and_of_two_in_use_the_slower(api):
    rate = Rate(api)
    assert [rate.after_use_at(each) for each in (50, 1, 80, 1, 80)] == [50, 1, 80, 1, 1]


@pytest.mark.parametrize(("edit", "holds"), [({"slot_decay_per_second": 7}, 7), ({"limit": 5}, 50)])
def test_a_limit_that_an_operator_has_edited_stays(api, edit, holds):
    rate = Rate(api)
    rate.after_use_at(50)
    rate.edit(**edit)
    assert [rate.after_use_at(each) for each in (50, 1, 80)] == [holds] * 3


def test_the_events_of_a_limit_of_the_last_release_tell_whether_it_was_edited(api):
    plain, edited = Rate(api), Rate(api)
    ids = [f"prefect.concurrency-limit.{each.make_without_a_note(5)}" for each in (plain, edited)]
    edited.edit(slot_decay_per_second=7)
    which = {"filter": {"resource": {"id": ids}}}
    eventually(lambda: api.ask("POST", "/events/filter", which)["total"] == 3)
    assert (plain.after_use_at(50), edited.after_use_at(1)) == (50, 7)


def test_with_nothing_to_tell_by_the_slower_rate_holds(api, monkeypatch):
    monkeypatch.setattr(declared_rates, "_oldest_event", lambda *_: asyncio.sleep(0))
    rate = Rate(api)
    rate.make_without_a_note(5)
    assert [rate.after_use_at(each) for each in (50, 1)] == [5, 1]

"""The spool and the requests that its parcels become, with no server."""

import asyncio
import json
import math
import time

import httpx
import pytest

from toolsched import ServerError
from toolsched.backends.prefect.channel import Unreachable
from toolsched.backends.prefect.delivery import Delivery
from toolsched.backends.prefect.outbox import Outbox
from toolsched.backends.prefect.parcel import Parcel
from toolsched.backends.prefect.spool import Spool
from toolsched.runlog.log import LogWriter, link_flow_run, now

ENDED = {"state": {"type": "COMPLETED", "name": "Completed", "message": "ok"}, "times": (0, 2)}


class Recording:
    """Stands for the channel. A request whose path or body holds a key of `errors` fails."""

    def __init__(self):
        self.sent, self.errors = [], {}
        self.delivery = Delivery(self, self.create, str)

    async def request(self, method, path, body, **_):
        for part, error in self.errors.items():
            if part in path + json.dumps(body):
                raise error
        self.sent.append((path, body))
        return httpx.Response(200)

    async def create(self, fields, _):
        await self.request("POST", "/flow_runs/", fields)
        ids = dict.fromkeys(["id", "flow_id", "flow_name", "deployment_id"], fields["name"])
        return ids | {"name": fields["name"], "state_name": fields["state"]["name"]}

    @property
    def paths(self):
        return [path for path, _ in self.sent]


def turn(key, message="line"):
    records = {"lines": {key: {"message": message}}, "events": {key: {"related": []}}}
    return Parcel(key, {"name": key}, artifacts=[{"key": key}], **records, **ENDED)


def taken(spool):
    found = []
    for source in spool.due(math.ceil(time.time())):
        with spool.take(source) as parcels:
            found += parcels
    return found


async def test_a_short_run_costs_two_requests_and_shares_two_more():
    server, parcels = Recording(), [turn("a"), turn("b")]
    await server.delivery.send(parcels)
    assert server.paths == [*["/flow_runs/"] * 2, "/logs/", *["/artifacts/"] * 2, "/events"]
    said = "ok. Began at 1970-01-01 00:00:00 UTC, and took 2.0 s."
    assert server.sent[0][1]["state"] == ENDED["state"] | {"message": said}
    assert not any(parcels)


async def test_no_request_is_larger_than_cloud_takes():
    server, lines = Recording(), {str(n): {"message": "é" * 60_000} for n in range(50)}
    await server.delivery.send([Parcel(lines=lines)])
    assert max(len(json.dumps(body)) for _, body in server.sent) < 5 * 2**20
    assert sum(len(body) for _, body in server.sent) == 50


@pytest.mark.parametrize("at", ["/flow_runs/", "/logs/", "/artifacts/", "/events"])
async def test_after_an_outage_only_the_rest_is_sent(tmp_path, at):
    server, spool, parcels = Recording(), Spool(tmp_path), [turn("a")]
    server.errors[at] = Unreachable("away")
    with pytest.raises(Unreachable):
        await server.delivery.send(parcels)
    spool.put_back(parcels, time.time())
    await (later := Recording()).delivery.send(taken(Spool(tmp_path)))
    assert server.paths + later.paths == ["/flow_runs/", "/logs/", "/artifacts/", "/events"]


async def test_events_that_a_server_took_just_before_it_stopped_are_sent_once_more():
    server = Recording()
    await server.delivery.send([turn("a")])
    await server.delivery.send([server.delivery.unsure()])
    assert server.sent[-1] == server.sent[-2] and server.paths[-1] == "/events"
    assert not server.delivery.unsure()


async def test_a_refused_record_is_kept_and_holds_up_no_other():
    server, parcels = Recording(), [turn("bad"), turn("good")]
    server.errors['"key": "bad"'] = ServerError("said 500")
    await server.delivery.send(parcels)
    assert ([len(each) for each in parcels], parcels[0].artifacts) == ([1, 0], [{"key": "bad"}])
    assert str(server.delivery.refusal) == "said 500"


def test_each_file_has_one_sender_and_none_while_it_is_written(tmp_path):
    writer, first, second = Spool(tmp_path), Spool(tmp_path), Spool(tmp_path)
    writer.add(turn("a", "started"))
    writer.add(turn("a", "ended"))
    assert taken(first) == []
    (file,) = writer.due(time.time())
    assert file.stat().st_mode & 0o777 == 0o600
    with first.take(file) as (parcel,):
        assert taken(second) == []
    assert parcel.lines == {"a": {"message": "ended"}}
    assert taken(second) == [] and not file.exists()


@pytest.mark.parametrize("has_looked", [False, True])
async def test_a_flush_waits_for_another_process_that_sends_its_records(tmp_path, has_looked):
    ours, theirs, is_checked = Spool(tmp_path), Spool(tmp_path), asyncio.Event()

    async def check():
        is_checked.set()

    ours.add(turn("a"))
    outbox = Outbox("the server", Recording().delivery, ours, check, asyncio.ensure_future)
    with theirs.take(ours.due(time.time())[0]):
        outbox.resume()
        if has_looked:
            await is_checked.wait()
            is_checked.clear()
        flushed = outbox.flush()
        assert not flushed.done()
        await is_checked.wait()
        assert not flushed.done()
    await asyncio.wrap_future(flushed)


def test_a_damaged_or_unfinished_line_costs_no_other(tmp_path, caplog):
    good = json.dumps({"key": "a", "new": 1})
    (tmp_path / "0.jsonl").write_bytes(f'[]\n\0\n{{"lines": 1}}\n{good}\n{{"key'.encode())
    assert [parcel.key for parcel in taken(Spool(tmp_path))] == ["a"]
    assert caplog.text.count("damaged line") == 3


def test_memory_stands_in_for_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    spool = Spool(tmp_path / "file" / "outbox")
    spool.add(turn("a"))
    spool.put_back([turn("b")], time.time())
    assert [parcel.key for parcel in taken(spool)] == ["a", "b"] and taken(spool) == []


def test_a_log_gets_its_flow_run_while_it_is_written_and_keeps_its_date(tmp_path):
    log, path = LogWriter(tmp_path, "r", print), tmp_path / "runs" / "r.jsonl"
    log.begin(id="r", flow_run_id=None, url=None, name="é\u2028")
    written = path.stat().st_mtime_ns
    link_flow_run(path, "f", "http://ui/f")
    assert path.stat().st_mtime_ns == written
    log.write("end", now())
    log.close()
    first, last = map(json.loads, path.read_bytes().splitlines())
    assert (first["flow_run_id"], first["url"], first["name"]) == ("f", "http://ui/f", "é\u2028")
    assert last["event"] == "end"

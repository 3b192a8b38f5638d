"""What may get a request in Prefect's place: a proxy, an ingress, a port's next user."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import proxy_bypass

import httpx
import pytest
from prefect import get_client

from toolsched.backends.prefect.channel import Channel, Unreachable
from toolsched.backends.prefect.delivery import Delivery
from toolsched.backends.prefect.parcel import Parcel
from toolsched.backends.prefect.server import Server
from toolsched.localserver import control
from toolsched.processes import ProcessIdentity


@contextmanager
def listener():
    """Its port, and the paths that it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()


def announce(home, port):
    """Make this process the local server of a home, and return the address."""
    state = control.LocalServer(**dict(ProcessIdentity.of(os.getpid())), port=port, store=None)
    control.folder(home).mkdir()
    (control.folder(home) / "state.json").write_text(state.model_dump_json())
    return state.api_url


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_the_local_server_is_never_reached_through_a_proxy(tmp_path, monkeypatch, variable):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with listener() as (port, asked), listener() as (proxy, proxied):
        monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "example.test")
        server = Server(announce(tmp_path, port), tmp_path, is_local=True, token="secret")
        server.ask("GET", "/health")
        with server.as_current():
            get_client(sync_client=True).hello()
    assert (set(asked), proxied) == ({"/api/health", "/api/hello"}, [])
    assert proxy_bypass(f"127.0.0.1:{port}")  # which is what websockets ask
    assert os.environ["NO_PROXY"] == f"example.test,127.0.0.1:{port}"


@pytest.mark.parametrize("token", ["secret", None], ids=["found", "exported"])
def test_a_stopped_local_server_is_away_whoever_has_its_port(tmp_path, monkeypatch, token):
    monkeypatch.setattr(control.LocalServer, "process", lambda _: None)
    with listener() as (port, asked):
        server = Server(announce(tmp_path, port), tmp_path, is_local=bool(token), token=token)
        with pytest.raises(Unreachable, match="has stopped"):
            server.start(server.check()).result()
        with pytest.raises(httpx.ConnectError):
            server.sync_client.hello()
    assert asked == []
    assert server.outbox._spool.folder.name == "local"


def channel_to(answer):
    client = httpx.AsyncClient(base_url="http://mock/api", transport=httpx.MockTransport(answer))
    return Channel(client, "http://mock/api")


STRAY = [{"text": "404 page not found"}, {"json": {"detail": "Not Found"}}]


@pytest.mark.parametrize("body", STRAY)
async def test_a_404_for_everything_is_an_outage(body, monkeypatch):
    monkeypatch.setattr("toolsched.backends.prefect.channel._DOWN_SECONDS", 0)
    answers = [httpx.Response(200)]
    channel = channel_to(lambda _: answers.pop() if answers else httpx.Response(404, **body))
    await channel.check()
    parcel = Parcel(lines={"a": {"message": "line"}})
    with pytest.raises(Unreachable):
        await Delivery(channel, None, str).send([parcel])
    assert parcel.lines
    with pytest.raises(Unreachable, match="not a Prefect API"):
        await channel.check()


@pytest.mark.parametrize(
    ("body", "left"),
    [
        *((body, 1) for body in STRAY),
        ({"json": {"detail": "Flow run not found"}}, 0),
        ({"json": {"exception_message": "Flow run with id 1 not found"}}, 0),
    ],
)
async def test_only_prefects_own_404_settles_a_record(body, left):
    channel = channel_to(lambda sent: httpx.Response(200 if sent.method == "GET" else 404, **body))
    parcel = Parcel(requests=[("POST", "/flow_runs/1/set_state", {})])
    await Delivery(channel, None, str).send([parcel])
    assert len(parcel) == left


async def test_a_refused_line_holds_back_no_other():
    channel = channel_to(lambda sent: httpx.Response(422 if b"bad" in sent.content else 200))
    parcel = Parcel(lines={text: {"message": text} for text in ["a", "b", "bad", "c", "d"]})
    await (delivery := Delivery(channel, None, str)).send([parcel])
    assert list(parcel.lines) == ["bad"]
    assert "422" in str(delivery.refusal)

"""The local server is its user's alone."""

import json
import logging

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.batches import calls
from tests.support.prefect_api import holding
from tests.support.programs import toolsched
from toolsched import Scheduler, tool
from toolsched.core.calls import approvals_of
from toolsched.localserver import control, credentials


@pytest.fixture(scope="module")
def origin(api):
    return api.api_url.removesuffix("/api")


@pytest.fixture(scope="module")
def spill_urls():
    tools = [tool(lambda: "private " * 9000, name="a"), tool(lambda: "other " * 9000, name="b")]
    return [each.spill.url for each in Scheduler(tools, scope=None).execute(calls("a", "b"))]


@pytest.mark.parametrize(
    "attempt",
    [
        {},
        {"auth": ("toolsched", "wrong")},
        {"auth": ("toolsched", "")},
        {"params": {"token": "wröng", "key": ""}},
        {"headers": {"Authorization": b"Basic \xff", "Cookie": b"a=\xff"}},
    ],
)
def test_a_request_without_the_credentials_gets_nothing(origin, spill_urls, attempt):
    paths = ["/", "/v2/runs", "/ui-settings", "/api/health", "/api/admin/settings", "/api/docs"]
    urls = [*(origin + path for path in paths), spill_urls[0].partition("?")[0]]
    with httpx.Client(**attempt) as stranger:
        answers = [*map(stranger.get, urls), stranger.post(f"{origin}/api/flow_runs/filter")]
    assert {answer.status_code for answer in answers} == {401}
    assert not any("private" in answer.text or answer.cookies for answer in answers)


@pytest.mark.parametrize("path", ["events/in", "events/out", "logs/out"])
def test_a_websocket_takes_the_credentials_and_nothing_else(api, home, path):
    def answer(token, subprotocols=("prefect",)):
        with connect(f"ws{api.api_url[4:]}/{path}", subprotocols=subprotocols) as socket:
            socket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(socket.recv(60))["type"]

    assert answer(credentials.auth_string(credentials.read(home))) == "auth_success"
    for attempt in [(None,), ("toolsched:wrong",), (None, None)]:
        with pytest.raises((ConnectionClosed, InvalidStatus)):
            answer(*attempt)


def test_the_cookie_that_other_ports_get_too_opens_no_data(origin, home, spill_urls):
    with httpx.Client(base_url=origin, headers={"Accept": "text/html"}) as browser:
        signed_in = browser.get(control.sign_in_link(home, f"{origin}/v2/runs"))
        assert credentials.read(home) not in signed_in.text + str(signed_in.headers)
        assert "<title>Prefect" in browser.get("/v2/runs").text
        assert browser.post("/api/flow_runs/filter").status_code == 401
        assert browser.get(spill_urls[0].partition("?")[0]).status_code == 401


def test_a_spills_link_opens_that_spill_and_no_other(spill_urls):
    assert httpx.get(spill_urls[0]).text.startswith("private")
    other, key = spill_urls[1].partition("?")[0], httpx.URL(spill_urls[0]).params["key"]
    assert httpx.get(other, params={"key": key}).status_code == 401


def test_the_user_is_handed_the_token_and_no_log_store_or_model_is(api, home, caplog):
    caplog.set_level(logging.DEBUG, "toolsched")
    caplog.set_level(logging.DEBUG, "httpx")
    tools = [
        tool(lambda: "x" * 60_000, name="big"),
        tool(lambda: 1, name="pay", needs_approval=True),
    ]
    scheduler, token = Scheduler(tools, approval_wait=0), credentials.read(home)
    with scheduler.open() as run:
        big, pay = scheduler.execute(calls("big", "pay"), batch_id="turn")
    api.task_runs(run.id, 1)
    (pending,) = approvals_of([pay])
    (listed,) = [each for each in scheduler.approvals() if each.id == pending.id]
    printed = [toolsched("show", run.id).stdout, toolsched("approvals").stdout]
    scheduler.deny(listed.id)

    assert all(token in each for each in [run.url, pending.url, listed.url, *printed])
    told = f"{caplog.text} {pending!r} {pending.model_dump_json()} {big.model_dump_json()}"
    assert token not in told
    assert holding(token, home) == ["token"]
    assert holding(httpx.URL(big.spill.url).params["key"], home) == []


def test_other_origins_are_refused_even_with_the_credentials(api, origin):
    def status(**headers):
        return api.post("/flows/count", headers=headers).status_code

    assert status() == status(origin=origin) == 200
    assert status(origin="http://127.0.0.1:1") == status(origin="null") == 403
    assert status(host="elsewhere.test") == status(**{"sec-fetch-dest": "iframe"}) == 403


def test_its_address_is_all_that_toolsched_needs_in_the_same_home(api, monkeypatch):
    monkeypatch.delenv("PREFECT_API_AUTH_STRING")
    done = toolsched("limits", env={"PREFECT_API_URL": api.api_url})
    assert done.returncode == 0, done.stderr


def test_its_files_are_the_users_alone(api, home):
    folder = control.folder(home)
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / "token")] == [0, 0]

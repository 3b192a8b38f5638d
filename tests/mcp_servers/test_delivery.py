"""A write over HTTP is sent once, and is never taken to have ended while it may be running."""

import pytest

from tests.support.batches import calls, statuses
from tests.support.mcp_proxied import Proxied, Server, running
from tests.support.mcp_servers import one
from toolsched import Scheduler
from toolsched.mcp import connection


def refusal(code=-32603, **data):
    error = {"code": code, "message": "not so"} | ({"data": data} if data else {})
    return {"jsonrpc": "2.0", "id": None, "error": error}


@pytest.fixture
def server():
    with running(Server(Proxied)) as server:
        yield server


def through(server, path="/mcp", on_result=None, **overrides):
    def seen() -> list[str]:
        return list(server.seen)

    return Scheduler(
        [seen],
        mcp={"s": {"url": server.url + path}},
        mcp_overrides={"s": {"overtime": 0.2} | overrides},
        on_result=on_result,
        scope=None,
    )


@pytest.mark.parametrize(
    ("path", "response"),
    [
        *(("/mcp", {"status": status}) for status in (502, 503, 504, 524, 500, 408, 202, 0)),
        ("/mcp", {"status": 504, "body": refusal()}),
        ("/mcp", {"status": 200, "body": "<h1>Please wait</h1>", "kind": "text/html"}),
        ("/mcp", {"status": 200, "kind": "text/event-stream"}),
        ("/sse", {"status": 502}),
    ],
    ids=str,
)
def test_a_write_whose_answer_is_lost_is_interrupted_and_holds_until_it_is_cancelled(
    server, path, response
):
    with through(server, path, tools={"write": {"retries": 2}}) as scheduler:
        lost, after = scheduler.execute(calls(("s__write", response), "seen"))
    assert lost.status == "interrupted"
    assert after.value.count("tools/call") == 1
    assert after.value[-2:] == ["notifications/cancelled", "tools/list"]


def test_a_gateway_timeout_during_overtime_does_not_end_the_hold(server):
    with through(
        server,
        on_result=lambda _: server.go_on.set(),
        overtime=1,
        tools={"write": {"timeout": 0.1}},
    ) as scheduler:
        write = "s__write", {"status": 504, "is_slow": True}
        late, after = scheduler.execute(calls(write, "seen"))
    assert "timed out" in late.error
    assert "notifications/cancelled" in after.value


def test_a_lost_write_is_reported_before_its_hold_ends_and_close_ends_the_hold(server):
    with through(server, overtime=float("inf"), on_result=lambda _: scheduler.close()) as scheduler:
        assert "HTTP 502 Bad Gateway" in one(scheduler, "s__write", status=502).error


@pytest.mark.parametrize(
    ("path", "name", "response"),
    [
        *(("/mcp", "write", {"status": status}) for status in (400, 403, 413, 429)),
        ("/mcp", "write", {"status": 400, "body": refusal()}),
        ("/mcp", "write", {"status": 500, "body": refusal()}),
        ("/mcp", "read", {"status": 400}),
        ("/mcp", "read", {"status": 502}),
        ("/sse", "write", {"status": 400}),
    ],
    ids=str,
)
def test_a_refused_call_is_an_error_is_not_sent_again_and_costs_no_session(
    server, path, name, response
):
    with through(server, path) as scheduler:
        refused, after = scheduler.execute(calls((f"s__{name}", response), "s__write"))
    assert statuses([refused, after]) == ["error", "ok"]
    assert f"HTTP {response['status']}" in refused.error
    assert (server.seen.count("tools/call"), server.seen.count("initialize")) == (2, 1)


@pytest.mark.parametrize(
    ("name", "restart_takes", "wanted", "sent"),
    [
        ("read", 600, ["ok", "ok"], 3),
        ("write", 600, ["error", "ok"], 2),
        ("write", 0, ["ok", "ok"], 2),
    ],
)
@pytest.mark.parametrize("status", [200, 400, 401, 410, 500])
def test_a_forgotten_session_is_replaced_without_sending_a_write_again(
    server, monkeypatch, status, name, restart_takes, wanted, sent
):
    monkeypatch.setattr(connection, "_FASTEST_RESTART", restart_takes)
    with through(server) as scheduler:
        server.restart()
        server.forgets_with = status
        assert [one(scheduler, f"s__{name}").status for _ in wanted] == wanted
    assert server.seen.count("tools/call") == sent


def test_a_server_that_refuses_the_post_of_a_handshake_is_tried_over_the_older_transport(server):
    with through(server, "/older") as scheduler:
        assert one(scheduler, "s__write").value == "done"


@pytest.mark.parametrize("status", [200, 400])
def test_a_page_that_the_server_wants_visited_reaches_the_result(server, status):
    ask = {"mode": "url", "url": "https://crm.example/connect?id=1", "message": "Link your account"}
    with through(server) as scheduler:
        asked = one(scheduler, "s__write", status=status, body=refusal(-32042, elicitations=[ask]))
        other = one(scheduler, "s__write", status=status, body=refusal(-32042, url=ask["url"]))
    assert "https://crm.example/connect?id=1 Link your account" in asked.error
    assert ask["url"] in other.error

"""Clients on HTTP that leave without a word, and those that are only idle."""

import asyncio
import json
import logging
import os
import re
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.gateways import on_http, upstream
from tests.support.vanishing import LEGACY, MODERN, TOOLS, Visitor, come_and_vanish
from tests.support.waiting import eventually
from toolsched.gateway.log_filter import RepeatFilter
from toolsched.gateway.peers import can_tell_users, user_of
from toolsched.gateway.sessions import MOST_IDLE


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "mine.py").write_text(TOOLS)
    with on_http(folder, {"up": upstream("legacy")}, "--tools=mine.py", "--scope=none") as process:
        yield process


@pytest.mark.parametrize("era", [LEGACY, MODERN])
async def test_clients_that_vanish_leave_a_bounded_number_of_files_open(gateway, era):
    process, said = psutil.Process(gateway.pid), gateway.said
    before = process.num_fds()
    most, count = (MOST_IDLE, MOST_IDLE + 30) if era == LEGACY else (1, 20)
    await come_and_vanish(gateway.url, era, count)
    eventually(lambda: process.num_fds() <= before + most + 5)
    assert gateway.said == said


async def test_a_suspended_session_goes_on_as_it_was_and_a_deleted_one_does_not(gateway):
    idle = await Visitor(gateway.url, LEGACY).greet({"elicitation": {}})
    await idle.post("logging/setLevel", {"level": "error"})
    first = await idle.call("up__chatter")
    gone = await Visitor(gateway.url, LEGACY).greet()
    assert "200 OK" in await gone.send("DELETE")
    for _ in range(MOST_IDLE):
        await Visitor(gateway.url, LEGACY).greet()

    def levels(response):
        messages = map(json.loads, re.findall("data: (.*)", response))
        return [m["params"]["level"] for m in messages if m.get("method", "").endswith("message")]

    assert levels(await idle.call("up__chatter")) == levels(first) == ["error"]
    assert await idle.call("up__whoami", until="elicitation/create")
    assert "404 Not Found" in await gone.call("fetch")


async def test_an_operators_stop_outlasts_the_suspension_of_its_session(tmp_path, api):
    (tmp_path / "mine.py").write_text(TOOLS)
    with on_http(tmp_path, {}, "--tools=mine.py", "--scope=none", env={}) as gateway:
        client = await Visitor(gateway.url, LEGACY).greet()
        hanging = asyncio.create_task(client.call("hang"))
        await asyncio.to_thread(gateway.until_it_says, "calls are at")
        id_ = re.search(r"calls are at \S+/(\S+)", gateway.said)[1]
        api.ask("POST", f"/flow_runs/{id_}/set_state", {"state": {"type": "CANCELLING"}})
        await hanging
        for _ in range(MOST_IDLE + 1):
            await Visitor(gateway.url, LEGACY).greet()
        assert "an operator has stopped" in await client.call("fetch")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs root on Linux")
def test_without_a_token_another_user_is_refused(gateway):
    code = """
import encodings.idna, http.client, os, pwd, sys
os.setuid(pwd.getpwnam("nobody").pw_uid)
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("POST", "/mcp", "{}")
response = connection.getresponse()
print(response.status, response.read())
"""
    said = subprocess.check_output([sys.executable, "-c", code, gateway.url.split("/")[2]])
    assert said.startswith(b"403") and b"only the user who started it" in said


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_socket_that_has_been_closed_is_no_users():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(own := listener.getsockname())
        peer = client.getsockname()
        assert can_tell_users(listener) and user_of(peer, own) == os.geteuid()
        client.close()
        assert user_of(peer, own) is None


def test_a_message_that_repeats_is_left_out_and_hides_no_other(caplog):
    caplog.handler.addFilter(repeats := RepeatFilter())
    for number in range(1000):
        logging.getLogger("test").warning("Client %d left.", number)
    logging.getLogger("test").warning("Something else")
    caplog.handler.removeFilter(repeats)
    assert len(caplog.messages) == 21
    assert caplog.messages[-2].startswith("Client 19 left. (More like this")

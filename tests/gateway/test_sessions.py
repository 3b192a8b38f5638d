"""Clients on HTTP that leave without a word, and those that are only idle."""

import json
import logging
import re

import psutil
import pytest

from tests.support.gateways import on_http, upstream
from tests.support.vanishing import LEGACY, MODERN, TOOLS, Visitor, come_and_vanish
from tests.support.waiting import eventually
from toolsched.gateway.log_filter import RepeatFilter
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


def test_a_message_that_repeats_is_left_out_and_hides_no_other(caplog):
    caplog.handler.addFilter(repeats := RepeatFilter())
    for number in range(1000):
        logging.getLogger("test").warning("Client %d left.", number)
    logging.getLogger("test").warning("Something else")
    caplog.handler.removeFilter(repeats)
    assert len(caplog.messages) == 21
    assert caplog.messages[-2].startswith("Client 19 left. (More like this")

"""A call that needs approval: its client hears why it waits, and is asked if it can be."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from mcp import Client, types

from tests.support.gateways import MODES, on_http, text_of
from tests.support.mcp_servers import unruly
from tests.support.waiting import eventually
from toolsched import ApprovalError, Scheduler, SpillPolicy
from toolsched.core.approvals import as_text

YES = {"action": "accept", "content": {"approve": True}}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """With a scheduler, `elsewhere`, that shares its store."""
    folder = tmp_path_factory.mktemp("gateway")
    settings = "spill.url = 'store'\nmcp_overrides.s.tools.count.needs_approval = true"
    with on_http(folder, {"s": unruly()}, "--scope=none", settings=settings) as process:
        store = SpillPolicy(url=folder / "store")
        process.elsewhere = Scheduler([], backend="inprocess", spill=store)
        yield process


@pytest.fixture(params=MODES)
def calling(request, gateway):
    """Starts a call. Gives its task, and a queue of its progress that has a message."""

    @asynccontextmanager
    async def start(on_question=None):
        heard = asyncio.Queue()

        async def on_progress(done, _, message):
            if message:
                heard.put_nowait((done, message))

        info = types.Implementation(name="editor", version="1")
        options = {"mode": request.param, "client_info": info, "elicitation_callback": on_question}
        async with Client(gateway.url, **options) as client:
            call = client.call_tool("s__count", progress_callback=on_progress)
            yield asyncio.create_task(call), heard

    start.is_legacy = request.param == "legacy"
    return start


async def test_a_client_that_cannot_be_asked_hears_why_it_waits(gateway, calling):
    async with calling() as (call, heard):
        _, message = await heard.get()
        (approval,) = gateway.elsewhere.approvals()
        assert message == f"Waiting for approval: toolsched approve {approval.id}"
        call.cancel()
        await asyncio.to_thread(eventually, lambda: not gateway.elsewhere.approvals())


@pytest.mark.parametrize(
    ("reply", "decision"),
    [
        (YES, "approved"),
        ({"action": "accept", "content": {"approve": False, "reason": "not today"}}, "denied"),
        ({"action": "decline"}, "denied"),
    ],
)
async def test_the_answer_of_a_client_stands_under_its_name(gateway, calling, reply, decision):
    asked = []

    async def on_question(_, params):
        asked.append((*gateway.elsewhere.approvals(), params.message))
        return types.ElicitResult(**reply)

    async with calling(on_question) as (call, _):
        result = await call
    ((approval, message),) = asked
    assert message == as_text(approval)
    assert result.is_error == (decision == "denied")
    assert reply.get("content", {}).get("reason", "") in text_of(result)
    with pytest.raises(ApprovalError, match=f"already {decision} in an MCP client by editor"):
        gateway.elsewhere.approve(approval.id)


@pytest.mark.parametrize(
    "reply", [{"action": "cancel"}, {"action": "accept", "content": {"approve": "false"}}]
)
async def test_a_reply_that_is_no_answer_leaves_the_question_open(gateway, calling, reply):
    replied = asyncio.Event()

    async def on_question(*_):
        replied.set()
        return types.ElicitResult(**reply)

    async with calling(on_question) as (call, heard):
        await replied.wait()
        (first, _), (second, _) = await heard.get(), await heard.get()  # the second, after silence
        assert second > first
        (approval,) = gateway.elsewhere.approvals()
        gateway.elsewhere.deny(approval.id, "from elsewhere")
        assert "from elsewhere" in text_of(await call)


async def test_an_answer_from_elsewhere_ends_the_asking(gateway, calling):
    ended = asyncio.Event()

    async def on_question(*_):
        (approval,) = gateway.elsewhere.approvals()
        gateway.elsewhere.deny(approval.id, "from elsewhere")
        try:
            if calling.is_legacy:  # only there can a server take a question back
                await asyncio.Future()
            return types.ElicitResult(**YES)
        finally:
            ended.set()

    async with calling(on_question) as (call, _):
        assert "from elsewhere" in text_of(await call)
        await ended.wait()

"""A till whose refunds need a person, and ways to answer for one."""

import asyncio
import uuid

from tests.support.waiting import eventually
from toolsched import Scheduler, SpillPolicy, tool
from toolsched.values.text import without_token


class Till:
    """Each of its schedulers stands for another process: they share only the store and server."""

    def __init__(self, store, scope):
        self.ran = []
        self.scope = scope
        self.policy = store if isinstance(store, SpillPolicy) else SpillPolicy(url=str(store))
        self.batch_id = f"turn-{uuid.uuid4()}"

    def refund(self, amount: int = 5) -> str:
        self.ran.append(amount)
        return f"Refunded {amount}."

    def note(self) -> str:
        self.ran.append("note")
        return "Noted."

    def scheduler(self, *tools, needs_approval=True, **options):
        own = [tool(self.refund, needs_approval=needs_approval), self.note]
        return Scheduler([*own, *tools], **{"spill": self.policy} | options)

    def resume(self, batch, *tools, **options):
        """Run the batch under the till's id, without waiting for anyone."""
        scheduler = self.scheduler(*tools, approval_wait=0, **options)
        return scheduler.execute(batch, batch_id=self.batch_id)

    def open(self, **options):
        return [each for each in self.scheduler(**options).approvals() if each.scope == self.scope]

    async def asked(self, count=1):
        """The open approvals, once the store has that many."""

        def enough():
            return len(found := self.open(backend="inprocess")) >= count and found

        return await asyncio.to_thread(eventually, enough, pause=0.02)


def message(*calls):
    """An Anthropic message, from pairs of a tool's name and its arguments."""
    blocks = [
        {"type": "tool_use", "id": f"t{n}", "name": name, "input": arguments}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": blocks, "stop_reason": "tool_use"}


def streamed(whole):
    """The events of that message."""
    yield {"type": "message_start", "message": {"role": "assistant", "content": []}}
    for index, block in enumerate(whole["content"]):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}
    yield {"type": "message_stop"}


def form_id(approval):
    return without_token(approval.url).rpartition("/")[2]


def in_the_ui(api, approval, **fields):
    """Send what the UI's Resume dialog does, and return the server's verdict."""
    return api.ask("POST", f"/flow_runs/{form_id(approval)}/resume", {"run_input": fields})[
        "status"
    ]


def choose_decision(page, decision):
    """Open the form on a browser's page of an approval, and fill it in without sending it."""
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name="Resume").click()
    # Once it has faded, the menu takes the focus, which would close the list of decisions.
    page.locator("[role=menu]").wait_for(state="detached")
    page.get_by_role("button", name="Select Decision").click()
    page.get_by_role("option", name=decision).click()

"""Passes a call's events to the client that made it: its progress, and a question to answer."""

import asyncio
import logging

from toolsched.core.approvals import Approval, as_text
from toolsched.events.event import Event, details_of
from toolsched.gateway.caller import Json, McpCaller
from toolsched.scheduler import Scheduler
from toolsched.threads import run_in_thread
from toolsched.turns.questions import Answer
from toolsched.values.text import describe, without_token

logger = logging.getLogger("toolsched")

_FORM = {
    "type": "object",
    "properties": {
        "approve": {"type": "boolean", "title": "Run this call", "default": False},
        "reason": {"type": "string", "title": "If not, why (the model is told)"},
    },
    "required": ["approve"],
}


def tell_client(scheduler: Scheduler, caller: McpCaller, event: Event) -> None:
    """A listener. A wait for approval shows as progress, and the client is asked if it can be."""
    if event.done is not None:
        caller.report(event.done, event.total, event.message or "")
    if (approval := event.approval) and (answered := details_of(event).answered):
        link = without_token(approval.url or "")
        caller.report(
            0, None, f"Waiting for approval: {link or f'toolsched approve {approval.id}'}"
        )
        answered.add_done_callback(lambda _: caller.report(0))
        if caller.takes_forms:
            ask = _ask(caller, approval, scheduler)
            asking = asyncio.run_coroutine_threadsafe(ask, caller.loop)
            answered.add_done_callback(lambda _: asking.cancel())


async def _ask(caller: McpCaller, approval: Approval, scheduler: Scheduler) -> None:
    params = {"mode": "form", "message": as_text(approval), "requestedSchema": _FORM}
    try:
        reply = await caller.ask({"method": "elicitation/create", "params": params})
        if answer := _answer_in(reply, caller.name):
            await run_in_thread(lambda: scheduler._approvals().answer(approval.id, answer))
    except Exception as error:
        logger.warning(
            "Approval %s got no answer from its client: %s", approval.id, describe(error)
        )


def _answer_in(reply: Json, by: str | None) -> Answer | None:
    """Only a plain yes approves. A reply that is neither that nor a no leaves the question open."""
    match reply:
        case {"action": "accept", "content": {"approve": True}}:
            return Answer(decision="approved", via="client", by=by)
        case {"action": "accept", "content": {"approve": False} as content}:
            return Answer(decision="denied", via="client", by=by, reason=content.get("reason"))
        case {"action": "decline"}:
            return Answer(decision="denied", via="client", by=by)
    return None

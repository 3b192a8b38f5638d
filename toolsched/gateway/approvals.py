"""Puts a call's approval to the client that made the call, as one more place to answer it."""

import asyncio
import logging
from concurrent.futures import Future

from toolsched.core.approvals import Approval, as_text
from toolsched.gateway.caller import Json, McpCaller, current_caller
from toolsched.scheduler import Scheduler
from toolsched.threads import run_in_thread
from toolsched.tools.progress import reporter
from toolsched.turns.questions import Answer
from toolsched.values.text import describe

logger = logging.getLogger("toolsched")

_FORM = {
    "type": "object",
    "properties": {
        "approve": {"type": "boolean", "title": "Run this call", "default": False},
        "reason": {"type": "string", "title": "If not, why (the model is told)"},
    },
    "required": ["approve"],
}


def on_question(scheduler: Scheduler, approval: Approval, answered: Future[Answer]) -> None:
    """Show the wait as the call's progress, and ask its client, until there is an answer."""
    link = (approval.url or "").partition("?")[0]  # its query may sign in, and is not a client's
    report, how = reporter(), link or f"toolsched approve {approval.id}"
    report(0, None, f"Waiting for approval: {how}")
    answered.add_done_callback(lambda _: report(0))
    if (caller := current_caller.get()) and caller.takes_forms:
        asking = asyncio.run_coroutine_threadsafe(_ask(caller, approval, scheduler), caller.loop)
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

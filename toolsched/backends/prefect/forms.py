"""Approval forms. Each is a paused flow run of its own, which needs no deployment and no process.

The server resumes a run only once, and keeps the input of that resume. That is the form's answer.
The run is then Running, until a process takes the answer or else an automation ends it.
"""

import json
import logging
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import islice
from typing import Any, get_args

from toolsched.backends.prefect import tags
from toolsched.backends.prefect.automations import Automation
from toolsched.backends.prefect.internals import rest
from toolsched.backends.prefect.markdown import fence
from toolsched.backends.prefect.server import Server
from toolsched.core.approvals import Approval, as_text
from toolsched.core.errors import StoreError
from toolsched.localserver.control import viewer_url
from toolsched.settings import Settings
from toolsched.spill import locators
from toolsched.spill.links import Viewer, link
from toolsched.spill.store import Store
from toolsched.turns.approvals import Form
from toolsched.turns.questions import VERSION, Answer, Question, Verdict
from toolsched.values.text import label, printable_json, size_text

_FLOW = "toolsched-approval"
_KEYS = rest.input_keys("approval")
_UNTAKEN_SECONDS = 30  # a process that waits takes an answer within a few
_MOST_IN_NAME = 4
_COLUMNS = 62  # the dialog is narrow, and would hide the rest of a line
_HOW = "Choose Resume in this run's menu to see the call, and to approve or deny it."
_SCHEMA = {
    "type": "object",
    "required": ["decision"],
    "properties": {
        "decision": {
            "title": "Decision",
            "type": "string",
            "enum": ["approve", "deny"],
            "position": 0,
        },
        "reason": {
            "title": "Reason",
            "type": "string",
            "description": "If you deny the call, the model is told this.",
            "position": 1,
        },
    },
}
_END_UNTAKEN = Automation(
    name="toolsched: end an answered form that no process waits for",
    trigger={
        "posture": "Proactive",
        "after": ["prefect.flow-run.Running"],
        "expect": [f"prefect.flow-run.{each.title()}" for each in get_args(Verdict)],
        "threshold": 1,
        "within": _UNTAKEN_SECONDS,
    },
    change={
        "state": "COMPLETED",
        "name": "Answered",
        "message": (
            "The answer is kept, and takes effect when its turn is sent again. The process that "
            "asked has gone; `toolsched approvals` makes this state Approved or Denied."
        ),
    },
    without_it="An answered form will stay Running until its batch resumes",
)


@dataclass(frozen=True)
class PausedRuns:
    """The `Forms` of a server. Without `shows_values`, only a form's dialog has the arguments."""

    server: Server
    shows_values: bool
    settings: Settings = field(compare=False)

    def post(self, question: Question) -> Form:
        approval = question.approval
        paused = rest.paused_for_input(_KEYS, question.expires)
        # As one string of ASCII, which no database refuses and Prefect does not look into.
        stored = json.dumps(question.model_dump(mode="json"))
        fields = {
            "name": f"approve {label(approval.tool)}"
            + (_gist(approval) if self.shows_values else f" {approval.id}"),
            "idempotency_key": approval.id,
            "tags": tags.of_scope(approval.scope) + tags.of_batch(approval.batch_id),
            "parameters": {"v": VERSION, "question": stored},
            "state": paused | {"name": "AwaitingApproval", "message": _HOW},
        }
        creation = self.server.create_flow_run(_FLOW, fields, self._end_untaken_forms)
        run = self.server.start(creation).result()
        # The schema goes last: without it the server takes no answer.
        for key, value in [
            ("description", _description(question, self._link_to_whole(approval))),
            ("schema", _SCHEMA),
        ]:
            body = {"key": _KEYS[key], "value": json.dumps(value)}
            made = self.server.ask(
                "POST", f"/flow_runs/{run['id']}/input", body, expect=[HTTPStatus.CONFLICT]
            )
        if made.is_success:  # the run's page opens on its log
            message = f"{as_text(approval)}\n\n" * self.shows_values + _HOW
            line = {"name": "toolsched", "level": logging.INFO, "message": message}
            self.server.outbox.log(line | {"flow_run_id": run["id"], "timestamp": run["created"]})
        return self._form(run, question)

    def find(self, id_: str) -> Form | None:
        return next(self._forms({"idempotency_key": {"any_": [id_]}}), None)

    def all_open(self) -> list[Form]:
        return list(self._forms({"state": {"type": {"any_": ["PAUSED"]}}}))

    def closed_among(self, ids: list[str]) -> set[str]:
        unpaused = {"idempotency_key": {"any_": ids}, "state": {"type": {"not_any_": ["PAUSED"]}}}
        return {form.id for form in self._forms(unpaused)}

    def fill(self, form: Form, answer: Answer | None) -> Answer | None:
        path = f"/flow_runs/{form.key}"
        if answer and form.is_open:
            decision = "approve" if answer.decision == "approved" else "deny"
            whole = json.dumps(answer.model_dump(mode="json"))
            body = {"run_input": {"decision": decision, "answer": whole}}
            # On PostgreSQL, the later of two answers that come at once gets a conflict.
            lost = [HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND]
            resumed = self.server.ask("POST", f"{path}/resume", body, expect=lost)
            if resumed.is_success and resumed.json()["status"] == "ACCEPT":
                return answer
        elif form.is_open:
            return None
        found = self.server.ask("GET", path, expect=[HTTPStatus.NOT_FOUND])
        if not found.is_success or (state := found.json()["state"])["type"] == "PAUSED":
            return None
        responses = self.server.ask("POST", f"{path}/input/filter", {"prefix": _KEYS["response"]})
        for response in responses.json():
            return _answer(json.loads(response["value"]), response)
        fields = {"via": "ui", "time": state["timestamp"], "token": form.key}
        if form.question.has_expired:
            ending = {"decision": "withdrawn", "via": "run", "reason": "it had expired"}
        else:
            ending = {"decision": "denied", "reason": "its form was closed without an answer"}
        return Answer.model_validate(fields | ending)

    def finish(self, form: Form, answer: Answer) -> None:
        kind = "CANCELLED" if answer.decision == "withdrawn" else "COMPLETED"
        message = f"via {answer.via}" + (f", by {answer.by}" if answer.by else "")
        state = {"type": kind, "name": answer.decision.title(), "message": message}
        body = {"state": state, "force": True}
        self.server.ask(
            "POST", f"/flow_runs/{form.key}/set_state", body, expect=[HTTPStatus.NOT_FOUND]
        )

    def _link_to_whole(self, approval: Approval) -> str:
        """How to read arguments that are cut."""
        if not (found := locators.split(approval.cut or "")):
            return ""
        name, policy = found[1], self.settings.spill
        store = Store(policy)
        url = policy.viewer_url or viewer_url(self.settings.home, self.server.api_url, store)
        with suppress(StoreError):
            if whole := link(store, name, b"", Viewer(url, None) if url else None):
                return f"[Open the whole arguments ({size_text(store.size(name))})](<{whole.url}>)"
        return "The arguments are cut. `toolsched spill cat` prints the file named under Cut."

    async def _end_untaken_forms(self, flow_id: str) -> dict[str, Any]:
        await _END_UNTAKEN.ensure(self.server.channel, "flow", flow_id)
        return {}

    def _forms(self, which: dict[str, Any]) -> Iterator[Form]:
        body = {"flows": {"name": {"any_": [_FLOW]}}, "flow_runs": which}
        for run in self.server.start(self.server.list_all("/flow_runs/filter", body)).result():
            with suppress(KeyError, TypeError, ValueError):  # a run that is not of our making
                question = Question.model_validate(json.loads(run["parameters"]["question"]))
                if question.approval.id == run["idempotency_key"]:
                    yield self._form(run, question)

    def _form(self, run: dict[str, Any], question: Question) -> Form:
        approval = question.approval.model_copy(update={"url": self.server.run_url(run["id"])})
        question = question.model_copy(update={"approval": approval})
        return Form(run["id"], question, is_open=run["state_type"] == "PAUSED")


def _answer(given: dict[str, Any], response: dict[str, Any]) -> Answer:
    """Our own answers are there whole. The UI sends the schema's fields."""
    with suppress(KeyError, TypeError, ValueError):
        return Answer.model_validate(json.loads(given["answer"]))
    return Answer(
        decision="approved" if given.get("decision") == "approve" else "denied",
        via="ui",
        reason=given.get("reason", ""),
        time=response["created"],
        token=response["id"],
    )


def _gist(approval: Approval) -> str:
    """As in `(order="A-17", amount=80)`, so that forms can be told apart in a list."""
    shown = islice(approval.arguments.items(), _MOST_IN_NAME)
    pairs = (f"{label(key, 20)}={label(printable_json(value), 30)}" for key, value in shown)
    more = ", …" * (len(approval.arguments) > _MOST_IN_NAME)
    return f"({', '.join(pairs)}{more})"


def _next_step(question: Question) -> str:
    if question.expires:
        return "The call is waiting, and your answer takes effect at once."
    return (
        "Your answer takes effect at once if the call is still waiting, and otherwise when its "
        "program sends the turn again."
    )


def _description(question: Question, whole: str) -> str:
    wrapper = textwrap.TextWrapper(_COLUMNS, subsequent_indent="      ↪ ", drop_whitespace=False)
    lines = map(wrapper.fill, as_text(question.approval).split("\n"))
    parts = ["**May this call run?**", fence("\n".join(lines))]
    return "\n\n".join(filter(None, [*parts, whole, _next_step(question)]))

"""The stage approve: a call waits for a person, with no seat and no hold.

Only a call of a turn can outlive its wait. It is parked, and comes back pending once nothing else
in its batch can move. Any other call withdraws its question.
"""

import asyncio
import inspect
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any

from toolsched.core.approvals import Approval, Ask
from toolsched.core.calls import DENIED, Outcome
from toolsched.core.errors import StoreError
from toolsched.events.event import Details
from toolsched.localserver.control import with_sign_in_link
from toolsched.runlog.entry import Cause
from toolsched.runlog.log import now
from toolsched.runtime.batch import Batch
from toolsched.runtime.job import CANCELLED, Job, Refused
from toolsched.runtime.wait_budget import WaitBudget
from toolsched.threads import is_async, run_in_thread, wait_done, wait_shielded
from toolsched.tools.arguments import canonical
from toolsched.tools.secrets import revealed
from toolsched.tools.toolbox import with_defaults
from toolsched.tools.view import json_form, legible
from toolsched.turns.approvals import Approvals
from toolsched.turns.call_state import AskedApproval
from toolsched.turns.questions import Answer, Question, new_id, withdrawal
from toolsched.values.text import strict, to_json

_MARGIN_SECONDS = 60  # for clocks that differ
_LONGEST_SECONDS = 1e9
_IDLE_SECONDS = 0.2
_LONGEST_NAME = 200
_A_PERSON = Cause("it needs a person's approval")
_UNANSWERED = "was not approved in time"


class CallApproval:
    """The approval of one call, from the question to the call's end. Most calls need none."""

    def __init__(self, batch: Batch, job: Job) -> None:
        self._batch = batch
        self._job = job
        self._asking: Future[None] | None = None
        self._question: Question | None = None
        self._answer: Answer | None = None
        self._asked_about: str | None = None

    async def obtain(self) -> bool:
        """Return once the call may run, and say whether a person has approved it."""
        job = self._job
        reason = await _reason(job)
        if reason is None and not self._earlier:  # a question, once put, is not got round
            return False
        if job.confirmed:  # no one is asked about a message that may yet break off
            await wait_done(job.confirmed)
            if job.entry.number not in job.confirmed.result():
                raise Refused(Outcome.skipped("the message did not arrive whole"))
        if job.turn and (refusal := await job.turn.may_write()):
            raise Refused(refusal)
        try:
            self._asking = self._approvals.soon(self._ask, await self._id(), reason or "")
            await wait_done(self._asking)
            self._asking.result()
        except StoreError as error:
            kind = "the call needs a person's approval, and the question could not be stored"
            text = f"Skipped: {kind}: {error}"
            raise Refused(Outcome("skipped", text, kind=kind, doubt=_UNANSWERED)) from None
        if self._question and not self._answer:
            with self._batch.waiting(job, lambda: _A_PERSON):
                await self._wait(self._question)
        if refusal := self._refusal():
            raise Refused(refusal)
        return True

    def void(self) -> Outcome | None:
        """How the call ends if, as it starts, it is no longer what was approved.

        A hook or a validator may have put in an object that the host has gone on changing.
        """
        if not self._asked_about or self._asked_about == self._exactly():
            return None
        changed = Outcome.skipped("its arguments changed after a person was asked about them")
        return replace(changed, doubt="was not approved as it stood")

    async def end(self, outcome: Outcome) -> None:
        """The call has its outcome. Leave no question open that no run will come back for."""
        if not (self._asking or self._earlier):
            return
        job, setup = self._job, self._batch.setup
        if self._asking:
            await wait_shielded(self._asking)
        # A task that is cancelled, as by SIGTERM, gives its caller no result: like a crash.
        is_wish = setup.recorder.cancelled.done() or (setup.cancel and setup.cancel.is_set())
        will_resume = outcome.status == "pending" or (outcome.kind == CANCELLED and not is_wish)
        if not (self._answer or (job.turn and will_resume)):
            await wait_shielded(self._approvals.soon(self._withdraw, "its call has ended"))
        if self._question:
            job.entry.approval = _logged(self._question, self._answer)

    @cached_property
    def _approvals(self) -> Approvals:
        setup = self._batch.setup
        return Approvals.of(setup.config.store, setup.backend.forms)

    @property
    def _earlier(self) -> AskedApproval | None:
        """What the turn's record has asked about the call, unless that has its outcome there."""
        job = self._job
        return job.turn.approval(job.position) if job.turn and not job.entry.is_resumed else None

    async def _id(self) -> str:
        """That of an earlier delivery's question if it is still good, and otherwise a new one."""
        job, earlier, approvals = self._job, self._earlier, self._approvals
        arguments = self._asked_about = self._exactly()
        if earlier and earlier.is_good_for(arguments):
            answer = await asyncio.wrap_future(approvals.soon(approvals.store.answer, earlier.id))
            if not answer or answer.decision != "withdrawn":
                return earlier.id
        elif earlier:
            why = "its call's arguments have changed"
            await wait_done(approvals.soon(approvals.withdraw, earlier.id, why))
        asked = AskedApproval.of(new_id(), arguments)
        if job.turn:
            await job.turn.ask(job.position, asked)
        return asked.id

    async def _wait(self, question: Question) -> None:
        job, setup, approval = self._job, self._batch.setup, question.approval
        seconds = setup.config.settings.approval_wait
        how = approval.url or f"toolsched approve {approval.id}"
        setup.recorder.warn(f"{job.entry} waits for approval: {how}")
        shown = with_sign_in_link(setup.config.settings.home, approval)
        answer = self._approvals.watch(question)
        try:
            details = Details(job.entry.secrets, job.entry, answered=answer)
            job.events.emit("approval", details, approval=shown)
            with (setup.approval_wait or WaitBudget(seconds)).spending() as left:
                is_answered = await wait_done(answer, left)
            if not (is_answered or job.turn):  # someone may yet have been first
                await wait_shielded(self._approvals.soon(self._withdraw, _too_late(seconds)))
                return
            if not is_answered:
                with self._batch.parked(job, Outcome.pending(shown)):
                    if job.outcome:
                        raise Refused(job.outcome)
                    await wait_done(answer)
            self._answer = answer.result()
        finally:
            await wait_done(self._approvals.unwatch(answer), _IDLE_SECONDS)

    def _exactly(self) -> str:
        """All that an approval is for: the arguments as given, and what the check made of them."""
        job, scope = self._job, self._batch.setup.scope.name
        assert job.keywords is not None
        checked = _unordered(legible(job.keywords, job.call.arguments))
        secrets = sorted(set(revealed(job.keywords)))
        return canonical([scope, job.entry.tool, json_form(job.call.arguments), checked, secrets])

    def _refusal(self) -> Outcome | None:
        if not self._question:
            return self._job.outcome
        seconds = self._batch.setup.config.settings.approval_wait
        answer = self._answer or withdrawal(_too_late(seconds))
        self._job.entry.approval = _logged(self._question, answer)
        if answer.decision == "approved":
            return None
        if answer.decision == "withdrawn":
            unanswered = Outcome.skipped(f"the call needs a person's approval, and {answer.reason}")
            return replace(unanswered, doubt=_UNANSWERED)
        text = "Skipped: a person denied the call" + (
            f": {answer.reason}" if answer.reason else "."
        )
        return Outcome("skipped", text, kind="a person denied it", doubt=DENIED)

    # These wait for the store and the server, on a thread.

    def _ask(self, id_: str, reason: str) -> None:
        if not self._job.outcome:
            warn = self._batch.setup.recorder.warn
            self._question = self._approvals.ask(self._worded(id_, reason), warn)
            self._answer = self._approvals.look(self._question) if self._job.turn else None

    def _withdraw(self, reason: str) -> None:
        if self._question:
            self._answer = self._approvals.look(self._question, withdrawal(reason))
        elif self._earlier:
            self._approvals.withdraw(self._earlier.id, reason)

    def _worded(self, id_: str, reason: str) -> Question:
        job, setup, turn = self._job, self._batch.setup, self._job.turn
        assert job.keywords is not None
        arguments = legible(job.keywords, job.call.arguments)
        if job.secrets:
            arguments = job.secrets.mask(arguments, set())
        arguments, reason, cut = setup.writer.for_a_person(job.entry, to_json(arguments), reason)
        approval = Approval(
            id=id_,
            scope=setup.scope.name,
            batch_id=strict(turn.batch_id[:_LONGEST_NAME]) if turn else None,
            call_id=strict(job.entry.id[:_LONGEST_NAME]),
            tool=strict(job.entry.tool[:_LONGEST_NAME]),
            arguments=arguments,
            reason=reason,
            asked=now(),
            cut=cut,
        )
        seconds = min(setup.config.settings.approval_wait + _MARGIN_SECONDS, _LONGEST_SECONDS)
        return Question(
            approval=approval,
            expires=None if turn else approval.asked + timedelta(seconds=seconds),
            run_id=setup.spiller.run_id,
            record=turn.record_key if turn else None,
        )


async def _reason(job: Job) -> str | None:
    """Why a person must be asked, or `None`. A rule that fails asks."""
    tool = job.traits.tool
    assert tool
    rule = tool.needs_approval
    verdict: Any = rule
    if callable(rule):
        try:
            arguments = deepcopy(with_defaults(tool, job.keywords or {}))
            verdict = rule(arguments) if is_async(rule) else await run_in_thread(rule, arguments)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
            verdict = verdict.reason or True if isinstance(verdict, Ask) else verdict or False
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # its message may quote an argument
            verdict = f"needs_approval raised {type(error).__name__}"
    if not (verdict or job.ask):
        return None
    reasons = [job.ask and str(job.ask.reason), verdict]
    return "; ".join(each for each in reasons if each and isinstance(each, str))


def _unordered(value: Any) -> Any:
    """A set's order differs from one process to the next."""
    if isinstance(value, dict):
        return {key: _unordered(item) for key, item in value.items()}
    return sorted(map(_unordered, value), key=canonical) if isinstance(value, list) else value


def _too_late(seconds: float) -> str:
    return f"none came within {seconds:g} s"


def _logged(question: Question, answer: Answer | None) -> dict[str, Any]:
    """Without the person's reason, which is in the call's content, where shapers reach it."""
    kept = {"decision", "via", "by", "time"}
    told = answer.model_dump(mode="json", include=kept, exclude_none=True) if answer else {}
    return {"id": question.approval.id} | told

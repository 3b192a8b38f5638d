"""The approval stage: a cleared call waits for a person, with no seat and no hold.

Only a call that is on a resume record can outlive its wait. It is parked, and comes back pending
once nothing else in its batch can move. Any other call withdraws its question.
"""

import asyncio
import inspect
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from copy import deepcopy
from datetime import timedelta
from typing import Any

from toolsched.core.approvals import Answer, Approval, Ask, Question
from toolsched.core.calls import Outcome
from toolsched.core.errors import StoreError
from toolsched.runlog.entry import Cause
from toolsched.runlog.ledger import Ledger, new_id
from toolsched.runlog.log import now
from toolsched.runlog.rounds import Rounds
from toolsched.runtime.batch import Batch
from toolsched.runtime.desk import desk_at, withdrawal
from toolsched.runtime.job import CANCELLED, Job, Refused
from toolsched.runtime.wait_budget import WaitBudget
from toolsched.threads import is_async, run_in_thread, wait_done, wait_shielded
from toolsched.tools.arguments import canonical
from toolsched.tools.secrets import revealed
from toolsched.tools.tool import secrets_of
from toolsched.tools.toolbox import with_defaults
from toolsched.tools.view import json_form, legible
from toolsched.values.text import strict, to_json

_MARGIN_SECONDS = 60  # for clocks that differ
_LONGEST_SECONDS = 1e9
_IDLE_SECONDS = 0.2
_LONGEST_NAME = 200
_A_PERSON = Cause("it needs a person's approval")
_USED = "another run has used its approval"


def is_wanted(job: Job) -> bool:
    tool = job.traits.tool
    return bool(job.ask or (tool and tool.needs_approval)) or was_asked(job)


class Inquiry:
    """The approval of one call, from the question to its use."""

    def __init__(self, batch: Batch, job: Job) -> None:
        self._batch = batch
        self._job = job
        self._config = batch.setup.config
        self._desk = desk_at(self._config.store, batch.setup.backend.forms)
        self._asking: Future[None] | None = None
        self._question: Question | None = None
        self._answer: Answer | None = None
        self._rounds: Rounds | None = None
        self._asked_about: str | None = None

    async def obtain(self) -> None:
        """Return once the call may run."""
        job = self._job
        reason = await _reason(job)
        if reason is None and not was_asked(job):  # a question, once put, is not got round
            return
        if job.confirmed:  # no one is asked about a message that may yet break off
            await wait_done(job.confirmed)
            if job.entry.number not in job.confirmed.result():
                raise Refused(Outcome.skipped("the message did not arrive whole"))
        self._asking = self._desk.soon(self._ask, reason or "")
        await wait_done(self._asking)
        with _refusing_on_failure():
            self._asking.result()
        if job.outcome:
            raise Refused(job.outcome)
        if self._question and not self._answer:
            with self._batch.waiting(job, lambda: _A_PERSON):
                await self._wait(self._question)
        if refusal := self._refusal():
            raise Refused(refusal)

    async def use(self) -> Outcome | None:
        """Spend the approval, as the call starts. Says how the call ends if it cannot be."""
        # A hook or a validator may have put in an object that the host has gone on changing.
        if self._asked_about and self._asked_about != self._exactly():
            return Outcome.skipped("its arguments changed after a person was asked about them")
        if not self._rounds:
            return None
        if not self._question:  # the worker that had started the call has taken that back
            return Outcome.skipped(_USED)
        await wait_shielded(using := self._desk.soon(self._rounds.use), self._job.interrupt)
        if using.exception():
            return Outcome.skipped("the use of its approval could not be stored")
        if not using.result():
            return Outcome.skipped(_USED)
        return Outcome.skipped(CANCELLED) if self._job.cancelled.done() else None

    async def end(self, outcome: Outcome) -> None:
        """The call has its outcome. Leave no question open that no run will come back for."""
        job, setup = self._job, self._batch.setup
        if self._asking:
            await wait_shielded(self._asking)
        # A task that is cancelled, as by SIGTERM, gives its caller no result: like a crash.
        is_wish = setup.recorder.cancelled.done() or (setup.cancel and setup.cancel.is_set())
        will_resume = outcome.status == "pending" or (outcome.kind == CANCELLED and not is_wish)
        is_open = not self._answer and (self._question or was_asked(job))
        if is_open and not (job.journal and will_resume):
            await wait_shielded(self._desk.soon(self._withdraw, "its call has ended"))
        if self._question:
            job.entry.approval = _logged(self._question, self._answer)

    async def _wait(self, question: Question) -> None:
        job, approval, seconds = self._job, question.approval, self._config.settings.approval_wait
        how = approval.url or f"toolsched approve {approval.id}"
        self._batch.setup.recorder.warn(f"{job.entry} waits for approval: {how}")
        answer = self._desk.watch(question)
        try:
            if self._config.on_question:
                self._config.on_question(approval, answer)
            with (self._batch.setup.patience or WaitBudget(seconds)).spending() as left:
                is_answered = await wait_done(answer, left)
            if not is_answered:
                if job.journal:
                    with self._batch.parked(job, Outcome.pending(approval)):
                        await wait_done(answer)
                else:  # someone may yet have been first
                    await wait_shielded(self._desk.soon(self._withdraw, _too_late(seconds)))
                    return
            self._answer = answer.result()
        finally:
            await wait_done(self._desk.unwatch(answer), _IDLE_SECONDS)

    def _exactly(self) -> str:
        """All that an approval is for: the arguments as given, and what the check made of them."""
        job, scope = self._job, self._batch.setup.scope.name
        assert job.keywords is not None
        checked = _unordered(legible(job.keywords, job.call.arguments))
        secrets = sorted(set(revealed(job.keywords)))
        return canonical([scope, job.entry.tool, json_form(job.call.arguments), checked, secrets])

    def _refusal(self) -> Outcome | None:
        if not self._question:  # another worker has started the call, and its record will say so
            return None
        answer = self._answer or withdrawal(_too_late(self._config.settings.approval_wait))
        self._job.entry.approval = _logged(self._question, answer)
        if answer.decision == "approved":
            return None
        if answer.decision == "withdrawn":
            return Outcome.skipped(f"the call needs a person's approval, and {answer.reason}")
        why = f": {answer.reason}" if answer.reason else "."
        return Outcome(
            "skipped", f"Skipped: a person denied the call{why}", kind="a person denied it"
        )

    # These wait for the store and the server, on one of the desk's threads.

    def _ask(self, reason: str) -> None:
        job, warn = self._job, self._batch.setup.recorder.warn
        if job.outcome:
            return
        arguments = self._asked_about = self._exactly()
        if not job.journal:
            self._question = self._desk.ask(self._worded(new_id(), reason), warn)
            return
        rounds = self._rounds = Rounds(self._config.store, job.journal, job.position)
        while True:
            id_, is_good = rounds.join(arguments)
            if id_ and is_good and not _is_withdrawn(Ledger(self._config.store).answer(id_)):
                self._question = self._desk.ask(self._worded(id_, reason), warn)
                self._answer = self._desk.look(self._question)
                return
            if not job.traits.repeatable and rounds.has_begun():
                return
            rounds.advance()
            if id_:
                self._desk.withdraw(id_, "its call's arguments have changed")

    def _withdraw(self, reason: str) -> None:
        if self._question:
            self._answer = self._desk.look(self._question, withdrawal(reason))
        elif journal := self._job.journal:
            with suppress(StoreError):
                for id_ in Rounds(self._config.store, journal, self._job.position).ids():
                    self._desk.withdraw(id_, reason)

    def _worded(self, id_: str, reason: str) -> Question:
        job, setup, journal = self._job, self._batch.setup, self._job.journal
        assert job.keywords is not None
        arguments = legible(job.keywords, job.call.arguments)
        if secrets := secrets_of(job.traits.tool):
            arguments = secrets.mask(arguments, set())
        arguments, reason, cut = setup.writer.for_a_person(job.entry, to_json(arguments), reason)
        approval = Approval(
            id=id_,
            scope=setup.scope.name,
            batch_id=strict(journal.batch_id[:_LONGEST_NAME]) if journal else None,
            call_id=strict(job.entry.id[:_LONGEST_NAME]),
            tool=strict(job.entry.tool[:_LONGEST_NAME]),
            arguments=arguments,
            reason=reason,
            asked=now(),
            cut=cut,
        )
        seconds = min(self._config.settings.approval_wait + _MARGIN_SECONDS, _LONGEST_SECONDS)
        return Question(
            approval=approval,
            expires=None if journal else approval.asked + timedelta(seconds=seconds),
            run_id=setup.recorder.run_id,
            record=journal.key if journal else None,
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
    if verdict is False and not job.ask:
        return None
    reasons = [job.ask and str(job.ask.reason), verdict]
    return "; ".join(each for each in reasons if each and isinstance(each, str))


def _unordered(value: Any) -> Any:
    """A set's order differs from one process to the next."""
    if isinstance(value, dict):
        return {key: _unordered(item) for key, item in value.items()}
    return sorted(map(_unordered, value), key=canonical) if isinstance(value, list) else value


def was_asked(job: Job) -> bool:
    return bool(job.journal and not job.entry.is_resumed and job.journal.was_asked(job.position))


def _is_withdrawn(answer: Answer | None) -> bool:
    return bool(answer and answer.decision == "withdrawn")


def _too_late(seconds: float) -> str:
    return f"none came within {seconds:g} s"


def _logged(question: Question, answer: Answer | None) -> dict[str, Any]:
    """Without the person's reason, which is in the call's content, where shapers reach it."""
    told = answer.model_dump(mode="json", include={"decision", "via", "time"}) if answer else {}
    return {"id": question.approval.id} | told


@contextmanager
def _refusing_on_failure() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        kind = "the call needs a person's approval, and the question could not be stored"
        raise Refused(Outcome("skipped", f"Skipped: {kind}: {error}", kind=kind)) from None

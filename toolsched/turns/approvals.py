"""Where questions are put, answered and waited for.

The store alone decides. A form in the Prefect UI is one more way to send it an answer: whoever
reaches both passes the form's answer on. As the form may have told a person that their denial
counts, a denial there also overrules an approval, for any call that has yet to start.

One look a second, a listing and a request, serves all the calls of a process that wait.
"""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from toolsched.core.approvals import Approval
from toolsched.core.errors import ApprovalError, ServerError, StoreError
from toolsched.spill.store import Store
from toolsched.threads import (
    PerProcess,
    done_future,
    new_future,
    run_in_background,
    run_in_thread,
    supervised,
    wait_done,
)
from toolsched.turns.open_forms import open_forms
from toolsched.turns.questions import ID, Answer, Question, QuestionStore, withdrawal
from toolsched.values.text import label

logger = logging.getLogger("toolsched")

T = TypeVar("T")
InScope = Callable[[str | None], bool]

_LOOK_SECONDS = 1.0
_THREADS = 4
_PLACES = {
    "ui": "in the Prefect UI",
    "cli": "on the command line",
    "terminal": "at the run's terminal",
    "python": "from Python",
    "client": "in an MCP client",
    "run": "by its run",
}


@dataclass(frozen=True, slots=True)
class Form:
    """A question on the server, as it was when it was read."""

    key: str  # the back end's own
    question: Question
    is_open: bool

    @property
    def id(self) -> str:
        return self.question.approval.id


class Forms(Protocol):
    """A server's approval forms. Equal for one server. Methods wait, or raise `ServerError`."""

    def post(self, question: Question) -> Form:
        """Make the question's form, unless it has one."""

    def find(self, id_: str) -> Form | None: ...

    def all_open(self) -> list[Form]: ...

    def closed_among(self, ids: list[str]) -> set[str]: ...

    def fill(self, form: Form, answer: Answer | None) -> Answer | None:
        """Give the form an answer unless it has one, and return the one that it has."""

    def finish(self, form: Form, answer: Answer) -> None:
        """Show which answer stands."""


def any_scope(scope: str | None) -> bool:
    return True


class Approvals:
    """Those of one store and one server. But for `soon`, `watch` and `unwatch`, methods block."""

    def __init__(self, store: Store, forms: Forms | None) -> None:
        self.store = QuestionStore(store)
        self._forms = forms
        self._threads = asyncio.Semaphore(_THREADS)
        self._lock = threading.Lock()
        self._waiting: dict[Future[Answer], Question] = {}
        self._is_empty: Future[None] = done_future()
        self._looking: Future[None] = done_future()

    @staticmethod
    def of(store: Store, forms: Forms | None) -> "Approvals":
        """The process's one object for them, so that all who wait share its looks."""
        return _shared.get().setdefault((store.key, forms), Approvals(store, forms))

    # For a person.

    def open(self, in_scope: InScope = any_scope) -> list[Approval]:
        """The open questions of the store and the server, oldest first."""
        in_store, on_server = self.store.open_ids(), None
        try:
            on_server = self._forms and {form.id: form for form in self._forms.all_open()}
        except ServerError as error:
            logger.warning("Only the store's approvals are listed: %s", error)

        def if_open(id_: str) -> Approval | None:
            form = on_server.get(id_) if on_server else None
            question = form.question if form else self.store.question(id_)
            if not question or question.has_expired or not in_scope(question.approval.scope):
                return None
            is_form_closed = on_server is not None and question.approval.url and not form
            is_answered = self.store.answer(id_)
            if is_answered or is_form_closed:
                is_answered = self.look(question) or is_answered
            return None if is_answered else question.approval

        with ThreadPoolExecutor(_THREADS) as pool:
            found = filter(None, pool.map(if_open, in_store.union(on_server or ())))
        return sorted(found, key=lambda approval: approval.asked)

    def answer(self, id_: str, answer: Answer, in_scope: InScope = any_scope) -> Approval:
        """Raises `ApprovalError`, unless this answer is the first."""
        unknown = ApprovalError(
            f"there is no approval '{label(str(id_))}'; `toolsched approvals` lists the open ones"
        )
        if not ID.fullmatch(id_ := str(id_).strip().lower()):
            raise unknown
        stored, form = self.store.question(id_), None
        try:
            form = self._find(id_) if not stored or stored.approval.url else None
        except ServerError:
            if not stored:
                raise
        if not (question := stored or (form.question if form else None)):
            # An answer of release 0.2.0 has kept neither its question nor its scope.
            earlier = self.store.answer(id_) if in_scope is any_scope else None
            raise _too_late(id_, earlier) if earlier else unknown
        if not in_scope(question.approval.scope):
            raise unknown
        offer = withdrawal("it had expired") if question.has_expired else answer
        if stored or self.store.answer(id_):
            try:
                standing = self._settle(question, form, offer)
            except ServerError:  # the form gets it at the next look
                standing = self._settle(question, None, offer)
        else:  # it was asked with another store, whose process will take the answer from the form
            standing = self._forms.fill(form, offer) if self._forms and form else None
        if not standing:
            raise unknown
        if standing.token != answer.token:
            raise _too_late(id_, standing)
        self._tell_waiters(id_)
        return question.approval

    # For a call.

    def ask(self, question: Question, warn: Callable[[str], None]) -> Question:
        """Put a question, unless an earlier delivery has. It comes back with its form's address."""
        id_ = question.approval.id
        stored = self.store.question(id_)
        if self.store.answer(id_):
            return stored or question
        form = None
        try:
            if self._forms and (not stored or stored.approval.url):
                form = self._forms.post(stored or question)
        except ServerError as error:
            warn(f"Approval {id_} may have no form in the Prefect UI: {error}")
        question = form.question if form else stored or question
        if self._forms and form and not question.expires:
            open_forms.get().follow(id_, self._forms, partial(self.look, question))
        try:
            return question if stored else self.store.add(question)
        except StoreError:
            if self._forms and form and question.expires:  # no later delivery will come for it
                with suppress(ServerError):
                    self._forms.finish(form, withdrawal("the store failed"))
            raise

    def look(self, question: Question, offer: Answer | None = None) -> Answer | None:
        """The answer that stands, if that can be told now. `offer` is given if there is none."""
        with suppress(StoreError):
            try:
                form = self._find(question.approval.id) if question.approval.url else None
                return self._settle(question, form, offer)
            except ServerError:
                standing = self._settle(question, None, offer)
                is_sure = standing and standing.decision != "approved"  # the form may hold a denial
                return standing if is_sure else None
        return None

    def withdraw(self, id_: str, reason: str) -> None:
        """Close a question of an earlier delivery, if it is still open."""
        with suppress(StoreError):
            if not self.store.answer(id_) and (question := self.store.question(id_)):
                self.look(question, withdrawal(reason))

    def soon(self, work: Callable[..., T], *args: Any) -> Future[T]:
        """Do work that blocks on one of a few threads, however many calls have some."""

        async def in_turn() -> T:
            async with self._threads:
                return await run_in_thread(work, *args)

        return run_in_background(in_turn(), contextvars.copy_context())

    def watch(self, question: Question) -> Future[Answer]:
        """The future is cancelled if the call stops waiting."""
        answer: Future[Answer] = Future()
        with self._lock:
            if not self._waiting:
                self._is_empty = new_future()
                looks = supervised("The wait for approvals", partial(self._poll, self._is_empty))
                self._looking = run_in_background(looks, contextvars.Context())
            self._waiting[answer] = question
        return answer

    def unwatch(self, answer: Future[Answer]) -> Future[None]:
        """The future is done when nothing more is done for this call's sake."""
        with self._lock:
            del self._waiting[answer]
            answer.cancel()
            if self._waiting:
                return done_future()
            self._is_empty.set_result(None)
            return self._looking

    def _settle(self, question: Question, form: Form | None, offer: Answer | None) -> Answer | None:
        """Close the form, so that it takes no more, and give the store its answer or `offer`."""
        id_ = question.approval.id
        standing = self.store.answer(id_)
        sent = self._forms.fill(form, standing or offer) if self._forms and form else None
        if not standing and (first := sent or offer):
            standing = self.store.record(question, first)
        if not standing:
            return None
        if standing.decision == "approved" and sent and sent.decision == "denied":
            standing = self.store.overrule(id_, sent)
        with suppress(StoreError, ServerError):  # the answer stands without these
            self.store.close(id_)
            if self._forms and form and sent:
                self._forms.finish(form, standing)
                open_forms.get().forget(id_)
        return standing

    def _find(self, id_: str) -> Form | None:
        return self._forms.find(id_) if self._forms else None

    async def _poll(self, is_empty: Future[None]) -> None:
        while not await wait_done(is_empty, _LOOK_SECONDS):
            closed = await run_in_thread(self._closed)
            for look in [self.soon(self._tell_waiters, id_) for id_ in closed]:
                await asyncio.wrap_future(look)

    def _closed(self) -> set[str]:
        """The ids of awaited questions that are no longer open in the store, or on the server."""
        with self._lock:
            awaited = {q.approval.id for answer, q in self._waiting.items() if not answer.done()}
        closed: set[str] = set()
        with suppress(StoreError):
            closed |= awaited - self.store.open_ids()
        with suppress(ServerError):
            if self._forms and awaited:
                closed |= self._forms.closed_among(list(awaited))
        return closed

    def _tell_waiters(self, id_: str) -> None:
        with self._lock:
            waiting = {a: q for a, q in self._waiting.items() if q.approval.id == id_}
        if waiting and (standing := self.look(next(iter(waiting.values())))):
            with self._lock:
                for answer in waiting:
                    if not answer.done():
                        answer.set_result(standing)


_shared = PerProcess(WeakValueDictionary[object, Approvals])


def _too_late(id_: str, standing: Answer) -> ApprovalError:
    who = f" by {standing.by}" if standing.by else ""
    why = f": {label(standing.reason, 200)}" if standing.reason else ""
    return ApprovalError(
        f"approval {id_} was already {standing.decision} {_PLACES[standing.via]}{who}{why}. "
        "The first answer stands"
    )

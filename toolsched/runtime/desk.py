"""The desk: where questions are put, answered and waited for.

A question has two places for an answer, each of which takes only one: a file in the store, and a
form on the server. Whoever reaches both fills the form and then the file, and so learns at once
who was first. Whoever reaches only one answers *blindly*, and no call runs on that before both
places are filled and compared. `_settle` is all of this, and nothing else closes a question.

One look a second, a listing and a request, serves all the calls that wait at a desk.
"""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from toolsched.core.approvals import Answer, Approval, Question, first
from toolsched.core.errors import ApprovalError, ServerError, StoreError
from toolsched.runlog.ledger import ID, Ledger
from toolsched.runtime.protocols import Form, Forms
from toolsched.spill.store import Store
from toolsched.threads import (
    PerProcess,
    done_future,
    new_future,
    run_in_background,
    run_in_thread,
    wait_done,
)
from toolsched.values.text import label

logger = logging.getLogger("toolsched")

T = TypeVar("T")

_LOOK_SECONDS = 1.0
_WIDTH = 4
_PLACES = {
    "ui": "in the Prefect UI",
    "cli": "on the command line",
    "terminal": "at the run's terminal",
    "python": "from Python",
    "run": "by its run",
}


class Desk:
    """But for `soon`, `watch` and `unwatch`, its methods wait for the store and the server."""

    def __init__(self, store: Store, forms: Forms | None) -> None:
        self._ledger = Ledger(store)
        self._forms = forms
        self._turns = asyncio.Semaphore(_WIDTH)
        self._lock = threading.Lock()
        self._waiting: dict[Future[Answer], Question] = {}
        self._is_empty: Future[None] = done_future()
        self._looking: Future[None] = done_future()

    # For a person.

    def approvals(self) -> list[Approval]:
        """The open questions of the store and the server, oldest first."""
        in_store, on_server = self._ledger.open_ids(), None
        try:
            on_server = self._forms and {form.id: form for form in self._forms.all_open()}
        except ServerError as error:
            logger.warning("Only the store's approvals are listed: %s", error)

        def if_open(id_: str) -> Approval | None:
            form = on_server.get(id_) if on_server else None
            if not (question := form.question if form else self._ledger.question(id_)):
                return None
            is_form_closed = on_server is not None and question.approval.url and not form
            if is_form_closed or self._ledger.answer(id_):
                with suppress(ServerError):
                    form = self._find(id_)
                    if self._settle(id_, self._ledger.question(id_), form):
                        return None
                if self._ledger.answer(id_):
                    return None
            return None if question.has_expired else question.approval

        with ThreadPoolExecutor(_WIDTH) as pool:
            found = filter(None, pool.map(if_open, in_store.union(on_server or ())))
        return sorted(found, key=lambda approval: approval.asked)

    def answer(self, id_: str, answer: Answer) -> Approval:
        """Raises `ApprovalError`, unless this answer is the first."""
        unknown = ApprovalError(
            f"there is no approval '{label(str(id_))}'; `toolsched approvals` lists the open ones"
        )
        if not ID.fullmatch(id_ := str(id_).strip().lower()):
            raise unknown
        stored, form = self._ledger.question(id_), None
        try:
            form = self._find(id_) if not stored or stored.approval.url else None
        except ServerError:
            if not (stored or self._ledger.answer(id_)):
                raise
        question = stored or (form.question if form else None)
        offer = withdrawal("it had expired") if question and question.has_expired else answer
        if not (standing := self._settle(id_, stored, form, offer)):
            raise unknown
        if standing.token != answer.token or not question:
            why = f": {label(standing.reason, 200)}" if standing.reason else ""
            raise ApprovalError(
                f"approval {id_} was already {standing.decision} {_PLACES[standing.via]}{why}. "
                "The first answer stands"
            )
        if standing.is_blind:
            unseen = "form in the Prefect UI" if stored else "store"
            logger.warning(
                "The %s of approval %s is out of reach from here. An earlier answer there stands.",
                unseen,
                id_,
            )
        with self._lock:
            is_awaited = any(each.approval.id == id_ for each in self._waiting.values())
        if is_awaited:
            self._pass_on(question)
        return question.approval

    # For a call.

    def ask(self, question: Question, warn: Callable[[str], None]) -> Question:
        """Put a question, unless an earlier run has. It comes back with its form's address."""
        id_ = question.approval.id
        if stored := self._ledger.question(id_):
            question = stored
        elif self._ledger.answer(id_):
            return question
        form = None
        try:
            if self._forms and (not stored or stored.approval.url):
                form = self._forms.post(question)
        except ServerError as error:
            warn(f"Approval {id_} may have no form in the Prefect UI: {error}")
        question = form.question if form else question
        try:
            return question if stored else self._ledger.open(question)
        except StoreError:
            if self._forms and form and question.expires:  # no later run will come for it
                with suppress(ServerError):
                    self._forms.finish(form, withdrawal("the store failed"))
            raise

    def look(self, question: Question, offer: Answer | None = None) -> Answer | None:
        """The answer that stands, if that can be told now. `offer` is given if there is none."""
        id_ = question.approval.id
        with suppress(StoreError):
            try:
                standing = self._ledger.answer(id_)
                if standing and not standing.is_blind:
                    self._ledger.close(id_)
                    return standing
                form = self._find(id_) if standing or question.approval.url else None
                standing = self._settle(id_, question, form, offer)
                # With no form to compare it with, it stands as it is, and from now on.
                is_blind = standing and standing.is_blind
                return self._ledger.confirm(id_, standing) if standing and is_blind else standing
            except ServerError:
                if offer:
                    self._settle(id_, question, None, offer)
        return None

    def withdraw(self, id_: str, reason: str) -> None:
        """Close a question of an earlier run, if it is still open."""
        if question := self._ledger.question(id_):
            self.look(question, withdrawal(reason))

    def soon(self, work: Callable[..., T], *args: Any) -> Future[T]:
        """Do work that waits on one of a few threads, however many calls have some."""

        async def in_turn() -> T:
            async with self._turns:
                return await run_in_thread(work, *args)

        return run_in_background(in_turn(), contextvars.copy_context())

    def watch(self, question: Question) -> Future[Answer]:
        """The future is cancelled if the call stops waiting."""
        answer: Future[Answer] = Future()
        with self._lock:
            if not self._waiting:
                self._is_empty = new_future()
                self._looking = run_in_background(self._keep(self._is_empty), contextvars.Context())
            self._waiting[answer] = question
        return answer

    def unwatch(self, answer: Future[Answer]) -> Future[None]:
        """The future is done when the desk does nothing more for this call's sake."""
        with self._lock:
            del self._waiting[answer]
            answer.cancel()
            if self._waiting:
                return done_future()
            self._is_empty.set_result(None)
            return self._looking

    def _settle(
        self, id_: str, question: Question | None, form: Form | None, offer: Answer | None = None
    ) -> Answer | None:
        """Fill both places with the first answer, or else `offer`, and return the one that stands.

        `question` is the store's, and is `None` if this store has no such open question.
        """
        stored, on_form = self._ledger.answer(id_), None
        if self._forms and form:
            proposal = stored or (offer and offer.given(blindly=not question))
            on_form = self._forms.fill(form, proposal)
        if question and not stored:
            if on_form:
                stored = self._ledger.record(id_, on_form.given(blindly=False), question.record)
            elif offer:
                is_blind = bool(question.approval.url)
                stored = self._ledger.record(id_, offer.given(blindly=is_blind), question.record)
        if stored and stored.is_blind and on_form:
            stored = self._ledger.confirm(id_, first(stored, on_form))
        standing = stored or on_form
        with suppress(StoreError, ServerError):  # the answer stands without these
            if stored:
                self._ledger.close(id_)
            if self._forms and form and on_form and standing:
                self._forms.finish(form, standing)
        return standing

    def _find(self, id_: str) -> Form | None:
        return self._forms.find(id_) if self._forms else None

    async def _keep(self, is_empty: Future[None]) -> None:
        while not await wait_done(is_empty, _LOOK_SECONDS):
            looks = [self.soon(self._pass_on, each) for each in await run_in_thread(self._closed)]
            for look in looks:
                await wait_done(look)

    def _closed(self) -> list[Question]:
        """The awaited questions that have been closed in either place."""
        with self._lock:
            awaited = {q.approval.id: q for a, q in self._waiting.items() if not a.done()}
        closed: set[str] = set()
        with suppress(Exception):  # whatever fails in one place, the other and the next look go on
            closed |= awaited.keys() - self._ledger.open_ids()
        with suppress(Exception):
            if self._forms and awaited:
                closed |= self._forms.closed_among(list(awaited))
        return [awaited[id_] for id_ in closed]

    def _pass_on(self, question: Question) -> None:
        if standing := self.look(question):
            with self._lock:
                for answer, awaited in self._waiting.items():
                    if awaited.approval.id == question.approval.id and not answer.done():
                        answer.set_result(standing)


def withdrawal(reason: str) -> Answer:
    return Answer(decision="withdrawn", via="run", reason=reason)


_desks = PerProcess(WeakValueDictionary[object, Desk])


def desk_at(store: Store, forms: Forms | None) -> Desk:
    """The process's desk for a store and a server."""
    key = store.root, repr(store.policy.storage_options), forms
    return _desks.get().setdefault(key, Desk(store, forms))

"""The lease keeper: carries out one scope's `LeasePolicy` for all the runs of the process."""

import asyncio
import math
import random
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from uuid import UUID, uuid4

from toolsched.backends.prefect.limits import Limits
from toolsched.backends.prefect.request_queue import Priority
from toolsched.core.errors import ServerError
from toolsched.core.lease_policy import LeasePolicy
from toolsched.core.leases import GiveBack, Look, Renew, Request, Rest, Take
from toolsched.runtime.protocols import Ticket
from toolsched.threads import done_future, new_future, wait_done
from toolsched.values.text import describe


class LeaseKeeper:
    """The `Leases` of a scope. It has a task on the channel's loop while anything is held."""

    def __init__(
        self, scope: str, limits: Limits, start: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self._scope = scope
        self._limits = limits
        self._start = start
        self._lock = threading.Lock()
        self._policy: LeasePolicy[Ticket] = LeasePolicy(time.monotonic, random.Random())
        self._waiting: dict[Ticket, Future[str | None]] = {}
        self._is_working = False
        self._stirred: Future[None] = new_future()
        self._at_rest: list[Future[None]] = []
        self._last_holder: UUID | None = None

    @property
    def cause(self) -> str | None:
        with self._lock:
            return self._policy.cause

    @property
    def is_wanted(self) -> bool:
        """Whether another process is known to wait for the scope while this one holds it."""
        with self._lock:
            return self._policy.is_wanted

    def open(self) -> None:
        with self._lock:
            self._policy.open_runs += 1

    def enter(self, ticket: Ticket) -> Future[str | None] | None:
        with self._changing() as policy:
            policy.enter(ticket, exclusive=ticket.exclusive, writer_follows=ticket.writer_follows)
            if policy.is_running(ticket):
                return None
            answer = self._waiting[ticket] = new_future()
        # Calls that became ready together enter in this turn of the loop, and share a lease.
        asyncio.get_running_loop().call_soon(self._stir)
        return answer

    def linger(self, ticket: Ticket) -> None:
        with self._changing() as policy:
            policy.linger(ticket)
        self._stir()

    def leave(self, ticket: Ticket) -> None:
        with self._changing() as policy:
            self._waiting.pop(ticket, None)
            policy.leave(ticket)
        self._stir()

    def has_lapsed(self, ticket: Ticket) -> bool:
        with self._lock:
            return self._policy.has_lapsed(ticket)

    def close(self) -> Future[None]:
        with self._lock:
            self._policy.open_runs -= 1
            if self._policy.open_runs > 0:
                return done_future()
        return self._comes_to_rest()

    def abandon(self) -> Future[None]:
        """Give back everything. What still runs is a daemon thread, and ends with the process."""
        with self._lock:
            self._policy.abandon()
        return self._comes_to_rest()

    def _comes_to_rest(self) -> Future[None]:
        with self._lock:
            if not self._is_working:
                return done_future()
            self._at_rest.append(at_rest := new_future())
        self._stir()
        return at_rest

    @contextmanager
    def _changing(self) -> Iterator[LeasePolicy[Ticket]]:
        """Change the policy's state, and then tell the calls that it has answered."""
        with self._lock:
            yield self._policy
            answers = [(self._waiting.pop(each, None), why) for each, why in self._policy.answers]
            self._policy.answers.clear()
        for future, refusal in answers:
            if future:
                future.set_result(refusal)

    def _stir(self) -> None:
        with self._lock:
            if self._is_working and not self._stirred.done():
                self._stirred.set_result(None)
            elif not (self._is_working or self._policy.is_done):
                self._is_working = True
                self._start(self._work())

    async def _work(self) -> None:
        steps, answer = self._policy.steps(), None
        while True:
            with self._changing():
                try:
                    step = (
                        steps.throw(answer) if isinstance(answer, Exception) else steps.send(answer)
                    )
                except StopIteration:
                    step, self._is_working = None, False
                stirred = self._stirred = new_future() if self._stirred.done() else self._stirred
                while self._at_rest and not isinstance(step, Request):
                    self._at_rest.pop().set_result(None)
            if step is None:
                return
            if isinstance(step, Rest):
                answer = None
                await wait_done(
                    stirred, None if step.until == math.inf else step.until - time.monotonic()
                )
            else:
                answer = await self._answer(step)

    async def _answer(self, request: Request) -> Any:
        with self._lock:
            priority = Priority.HOLDER if self._policy.holds_the_scope else Priority.LEASE
        try:
            match request:
                case Take(kind, slots):
                    return await self._limits.take(
                        self._scope, kind, slots, self._holder(), priority
                    )
                case Look(kind):
                    return await self._limits.read(self._scope, kind, priority)
                case Renew(lease_id):
                    return await self._limits.renew(lease_id)
                case GiveBack(lease_id):
                    return await self._limits.give_back(lease_id)
        except ServerError as error:
            return error
        except Exception as error:  # an answer that makes no sense must not end the keeper
            return ServerError(f"the Prefect server's answer was not understood: {describe(error)}")

    def _holder(self) -> UUID:
        """The task run that the UI shows as holding the slots. No two leases may share one."""
        with self._lock:
            ticket = self._policy.first_waiting
        if not ticket or ticket.task_run_id == self._last_holder:
            return uuid4()
        self._last_holder = ticket.task_run_id
        return ticket.task_run_id

"""The lease keeper: carries out one scope's `LeasePolicy` for all the runs of the process."""

import asyncio
import logging
import math
import random
import threading
import time
from collections.abc import Callable, Coroutine, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

from toolsched.backends.prefect.limits import ScopeLimits, has_died
from toolsched.backends.prefect.poller import LimitPoller
from toolsched.backends.prefect.request_queue import Priority
from toolsched.core.errors import ServerError
from toolsched.core.lease_policy import CHANGE, LeasePolicy
from toolsched.core.leases import (
    GiveBack,
    ListHolders,
    Look,
    Poll,
    Reclaim,
    Renew,
    Request,
    Steps,
    Take,
)
from toolsched.processes import signed_id, signer
from toolsched.runtime.protocols import Ticket
from toolsched.threads import done_future, new_future, run_shielded, supervised, wait_done
from toolsched.values.text import describe

logger = logging.getLogger("toolsched")


class LeaseKeeper:
    """The `Leases` of a scope. It has a task on the channel's loop while anything is held."""

    def __init__(
        self,
        scope: str,
        limits: ScopeLimits,
        poller: LimitPoller,
        start: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._scope = scope
        self._limits = limits
        self._poller = poller
        self._start = start
        self._lock = threading.Lock()
        self._policy: LeasePolicy[Ticket] = LeasePolicy(
            time.monotonic, random.Random(), lambda: limits.channel.queue.has_backlog
        )
        self._waiting: dict[Ticket, Future[str | None]] = {}
        self._jobs: dict[Hashable, asyncio.Task[None]] = {}  # of the policy, each at one step
        self._is_working = False
        self._stirred: Future[None] = new_future()
        self._at_rest: list[Future[None]] = []
        self._last_holder: UUID | None = None

    @property
    def cause(self) -> str | None:
        with self._lock:
            return self._limits.channel.holdup or self._policy.cause

    @property
    def is_wanted(self) -> bool:
        """Whether another process is known to wait for the scope while this one holds it."""
        with self._lock:
            return self._policy.is_wanted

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

    def release(self) -> Future[None]:
        """Give back what no call is using. The future is done when it has been, or cannot be."""
        with self._lock:
            self._policy.stop_lingering()
            if not self._is_working:
                return done_future()
            self._at_rest.append(at_rest := new_future())
        self._stir()
        return at_rest

    def abandon(self) -> Future[None]:
        """Give back everything. What still runs is a daemon thread, and ends with the process."""
        with self._lock:
            self._policy.abandon()
        return self.release()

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
                self._start(supervised(f"The leases of scope {self._scope!r}", self._work))

    async def _work(self) -> None:
        """Start the steps that are due, whenever anything has changed, until nothing is held."""
        jobs = self._jobs
        while True:
            with self._changing() as policy:
                stirred = self._stirred = new_future() if self._stirred.done() else self._stirred
                for job, step in policy.due_steps(jobs):
                    jobs[job] = asyncio.create_task(self._perform(job, step, next(step, None)))
                if policy.is_done and CHANGE not in jobs:
                    self._is_working = False
                    while jobs:
                        jobs.popitem()[1].cancel()
                while self._at_rest and CHANGE not in jobs:
                    # Later, when the cancelled tasks have ended and the loop's thread can park.
                    at_rest = self._at_rest.pop()
                    asyncio.get_running_loop().call_later(0.002, at_rest.set_result, None)
                if not self._is_working:
                    return
                alarm = policy.alarm
            await wait_done(stirred, None if alarm == math.inf else alarm - time.monotonic())

    async def _perform(self, job: Hashable, step: Steps[None], request: Request | None) -> None:
        try:
            while request:
                answer = await self._answer(request)
                with self._changing(), suppress(StopIteration):
                    request = None
                    is_error = isinstance(answer, ServerError)
                    request = step.throw(answer) if is_error else step.send(answer)
        except Exception:
            logger.exception("A step for the leases of scope %r failed.", self._scope)
            await asyncio.sleep(1)  # or it would fail again at once
        self._jobs.pop(job, None)
        self._stir()

    async def _answer(self, request: Request) -> Any:
        limits, scope = self._limits, self._scope
        with self._lock:
            priority = Priority.HOLDER if self._policy.holds_the_scope else Priority.LEASE
        try:
            match request:
                case Take(kind, slots):
                    return await limits.take(scope, kind, slots, self._holder(), priority)
                case Look(kind):
                    return await limits.read(scope, kind, priority)
                case Poll():
                    return await self._poller.poll(scope, request)
                case ListHolders(kind):
                    return await limits.holders(scope, kind)
                case Reclaim(holders):
                    if is_needed := any(map(has_died, holders)):
                        await run_shielded(limits.reclaim(scope))
                    return is_needed
                case Renew(lease_id):
                    return await limits.renew(lease_id)
                case GiveBack(lease_id):
                    return await limits.give_back(lease_id)
        except ServerError as error:
            return error
        except Exception as error:  # the calls must hear of it, or they would wait for ever
            return ServerError(f"a request to the Prefect server failed: {describe(error)}")

    def _holder(self) -> UUID:
        """A name for a new lease, by which a waiter on this machine can tell that we have died.

        The UI shows the task run of that id as holding the slots. No two leases may share one.
        """
        with self._lock:
            ticket = self._policy.first_waiting
        if not ticket or ticket.task_run_id == self._last_holder or not signer(ticket.task_run_id):
            return signed_id()
        self._last_holder = ticket.task_run_id
        return ticket.task_run_id

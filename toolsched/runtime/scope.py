"""A scope within the process, and the hold that a call has on it.

A call waits first for the arbiter, which knows the calls of this process, and then for the leases,
which keep other processes out. It keeps both until none of its code runs any more.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from toolsched.core.arbiter import Arbiter, Ruling
from toolsched.core.calls import Outcome
from toolsched.core.claims import Access
from toolsched.runlog.entry import Cause, LogEntry
from toolsched.runtime.job import Refused
from toolsched.runtime.protocols import Leases, NoLeases, Ticket
from toolsched.runtime.waits import behind
from toolsched.threads import PerProcess, new_future, wait_done

_LOG_AFTER = 1.0
_ANSWER_SECONDS = 0.1
_NESTED_SECONDS = 2.0  # longer than a hand-off between processes takes


class Scope:
    def __init__(self, name: str | None) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.arbiter: Arbiter[Hold] = Arbiter()


class _Scopes:
    """A scope lives as long as a run or a call refers to it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.nested: dict[Hold, None] = {}  # the calls of tools that have had to wait
        self.by_name: WeakValueDictionary[str, Scope] = WeakValueDictionary()


_scopes = PerProcess(_Scopes)

_parents: ContextVar[tuple["Hold", ...]] = ContextVar("toolsched parents", default=())


def scope_named(name: str | None) -> Scope:
    """The process's one scope of that name. Without a name, one that nothing else shares."""
    if name is None:
        return Scope(None)
    scopes = _scopes.get()
    with scopes.lock:
        return scopes.by_name.setdefault(name, Scope(name))


class Hold:
    """Made in the call's own context. There, a running call of the same scope is its parent.

    The calls that a tool starts work under its hold, and take turns only among themselves. Those
    in another scope wait there like any other, unless that wait could never end.
    """

    def __init__(self, scope: Scope, leases: Leases, entry: LogEntry, ticket: Ticket) -> None:
        self.ended: Future[None] = new_future()
        self._entry = entry
        self._ticket = ticket
        self._keepers = 1
        self._why: Callable[[], Cause | None] = lambda: None
        self._cause: Cause | None = None
        self._verdict: Future[str | None] | None = None  # the arbiter's, if it is awaited
        self._lease: Future[str | None] | None = None
        self._overdue: threading.Timer | None = None
        self._within: Scope | None = None
        self._outer = _parents.get()  # the calls that it runs inside, outermost first
        parent = next((o for o in reversed(self._outer) if o._scope.name == scope.name), None)
        self._parent = parent if parent and parent.keep(self.ended) else None
        self._scope: Scope = self._parent._inner_scope() if self._parent else scope
        self._leases: Leases = NoLeases() if self._parent else leases

    def ask(self, access: Access) -> bool:
        """Say whether the call may start at once, or must `wait`. Either way `release` follows.

        Raises:
            Refused: It never may.
        """
        if self._parent and self._ticket.exclusive and not self._parent._ticket.exclusive:
            outer = self._parent._entry.tool
            mistake = (
                f"an exclusive call cannot run inside '{outer}', which runs beside "
                f"other calls. Declare '{outer}' exclusive (read_only=False)."
            )
            raise Refused(Outcome.error(mistake, "ExclusiveUnderParallel"))
        with self._scope.lock:
            ruling = self._scope.arbiter.enter(self, access)
            self._verdict = None if ruling.start else new_future()
        if self._verdict:
            _announce(ruling)
            if self._outer and self._is_deadlocked():
                raise self._deadlock()
            return False
        self._lease = self._leases.enter(self._ticket)
        return not self._lease

    async def wait(self, patience: float, warn: Callable[[str], None]) -> None:
        """Wait until the call may start, or raise `Refused`."""
        began = time.monotonic()
        if self._verdict:
            await self._wait(self._verdict, self._conflict, began, patience, warn)
            self._lease = self._leases.enter(self._ticket)
        if self._lease:
            await self._wait(self._lease, self._limit, began, patience, warn)

    @property
    def is_nested(self) -> bool:
        return self._parent is not None

    def cause(self) -> Cause | None:
        """What it waits for now, or else what it was last seen to wait for."""
        self._cause = self._why() or self._cause
        return self._cause

    @property
    def has_lapsed(self) -> bool:
        return self._leases.has_lapsed(self._ticket)

    def become_parent(self) -> None:
        """Be the parent of the calls that are made in this context."""
        _parents.set((*(each for each in self._outer if each._keepers), self))

    def keep(self, work: Future[Any]) -> bool:
        """Last until this is done too, unless the hold has ended already."""
        with self._scope.lock:
            if not self._keepers:
                return False
            self._keepers += 1
        work.add_done_callback(self._let_go)
        return True

    def release(self, grace: float) -> None:
        """The call has its result. If its code runs on past `grace`, others stop waiting for it."""
        with self._scope.lock:
            if self._keepers > 1:
                self._overdue = threading.Timer(grace, self._declare_overdue)
                self._overdue.daemon = True
                self._overdue.start()
                self._leases.linger(self._ticket)
        self._let_go()

    def _let_go(self, _: object = None) -> None:
        with self._scope.lock:
            self._keepers -= 1
            if self._keepers:
                return
            if self._overdue:
                self._overdue.cancel()
            self._leases.leave(self._ticket)
            ruling = self._scope.arbiter.leave(self)
        _scopes.get().nested.pop(self, None)
        _announce(ruling)
        self.ended.set_result(None)

    def _is_deadlocked(self) -> bool:
        """Whether it waits, by way of other calls of the process, for one that it runs inside."""
        scopes = _scopes.get()
        with scopes.lock:
            scopes.nested[self] = None
            awaited, seen = [self], {self}
            for hold in awaited:
                with hold._scope.lock:
                    ahead = hold._scope.arbiter.blockers(hold)
                inside = [each for each in scopes.nested.copy() if hold in each._outer]
                awaited += {*ahead, *inside} - seen
                seen.update(awaited)
            if is_deadlocked := not seen.isdisjoint(self._outer):
                del scopes.nested[self]
            return is_deadlocked

    def _may_deadlock_elsewhere(self) -> bool:
        """Another process waits for an outer call's scope, and may be the one that holds this.

        Its calls cannot be seen. But a circle of such waits has to go down the alphabet somewhere,
        so only that wait gives up.
        """
        name = self._scope.name or ""
        return any(
            each._keepers and each._leases.is_wanted and (each._scope.name or "") > name
            for each in self._outer
        )

    def _deadlock(self) -> Refused:
        outer = self._outer[-1]
        return Refused(
            Outcome.skipped(
                f"it runs inside {outer._entry} of scope '{outer._scope.name}' and needs scope "
                f"'{self._scope.name}', whose holder waits in turn, so neither could go on"
            )
        )

    def _declare_overdue(self) -> None:
        with self._scope.lock:
            ruling = self._scope.arbiter.overdue(self)
        _announce(ruling)

    def _inner_scope(self) -> Scope:
        with self._scope.lock:
            self._within = self._within or Scope(self._scope.name)
            return self._within

    def _conflict(self) -> Cause | None:
        with self._scope.lock:
            if not (blocker := self._scope.arbiter.blocker(self)):
                return None
        other, key = blocker
        return behind(other._entry, key, " of another batch")

    def _limit(self) -> Cause | None:
        return Cause(why, is_elsewhere=True) if (why := self._leases.cause) else None

    async def _wait(
        self,
        verdict: Future[str | None],
        cause: Callable[[], Cause | None],
        began: float,
        patience: float,
        warn: Callable[[str], None],
    ) -> None:
        """Log a wait that has become long, and end one that has become too long."""
        where, is_logged = f"a slot in scope '{self._scope.name}'", False
        self._why = lambda: None if verdict.done() else cause()
        self.cause()
        while not verdict.done():
            step = _LOG_AFTER if self._outer or not is_logged else patience
            deadline = min(began + patience, time.monotonic() + step)
            if await wait_done(verdict, max(deadline - time.monotonic(), _ANSWER_SECONDS)):
                break
            if not (why := cause()):
                continue
            # Only the call's text passes the shapers, so only that names the resource.
            if time.monotonic() - began >= patience:
                waited = f"it waited {patience:g} s for {where}, where "
                raise Refused(replace(Outcome.skipped(f"{waited}{why}"), kind=waited + why.text))
            if time.monotonic() - began >= _NESTED_SECONDS and self._may_deadlock_elsewhere():
                raise self._deadlock()
            if not is_logged:
                warn(f"Waiting for {where}: {why.text}.")
            is_logged = True
        if refusal := verdict.result():
            raise Refused(Outcome.skipped(refusal))


def _announce(ruling: Ruling[Hold]) -> None:
    for hold in ruling.start:
        assert hold._verdict
        hold._verdict.set_result(None)
    for hold, late in ruling.refused:
        assert hold._verdict
        why = f"it conflicts with {late._entry}, which was given up on and is still running"
        hold._verdict.set_result(why)

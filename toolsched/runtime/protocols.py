"""What the runtime asks of a back end: a `Recorder`, `Leases`, `RateLimit`s and `Forms`."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol
from uuid import UUID

from toolsched.core.calls import Outcome
from toolsched.runlog.durable import Publisher
from toolsched.runlog.entry import Cause, LogEntry
from toolsched.runlog.labels import RunLabels
from toolsched.runtime.pause import Pause
from toolsched.spill.store import Store
from toolsched.turns.approvals import Forms
from toolsched.turns.registry import Registry

Ending = Literal["Completed", "Failed", "Cancelled"]


@dataclass(frozen=True, slots=True)
class Task:
    """A call as a recorder shows it."""

    entry: LogEntry
    is_known: bool  # whether its tool is one of the scheduler's, and not a model's invention
    scope: str | None
    exclusive: bool
    tags: tuple[str, ...]
    upstream: Sequence[LogEntry]
    outside_upstream: Sequence[UUID] = ()  # task runs that are no calls of its batch


class Recorder(Publisher, Protocol):
    """Records one run. Its methods may be called from any thread and any event loop."""

    @property
    def run_id(self) -> str: ...
    @property
    def flow_run_id(self) -> str | None:
        """`None`, like `url`, until the flow run exists."""

    @property
    def url(self) -> str | None: ...
    @property
    def cancelled(self) -> Future[None]:
        """Done once an operator has cancelled the run."""

    @property
    def pause(self) -> Pause: ...

    def expect(self, entry: LogEntry, *, is_known: bool) -> None:
        """A call has arrived, of one of the scheduler's tools or of an unknown one."""

    def waiting(self, task: Task, cause: Cause) -> bool:
        """Show that a call waits, unless the recorder is too busy. Says whether it did."""

    def viewer_url(self, store: Store) -> str | None: ...

    async def run(self, task: Task, body: Callable[[], Awaitable[Outcome]]) -> None:
        """Await `body` as the call's task. Until that begins, this may be cancelled."""

    def count_another_attempt(self) -> None:
        """Called within `body`."""

    async def show(self, task: Task, outcome: Outcome, is_worthwhile: Callable[[], bool]) -> None:
        """Record a call that did not run, behind those that do, if it is worthwhile by then."""

    def close(self, ending: Ending, message: str) -> None:
        """End the run. Its last records are made and sent in the background."""


@dataclass(frozen=True, slots=True, eq=False)
class Ticket:
    """A call's request to pass under its scope's leases."""

    exclusive: bool
    task_run_id: UUID
    writer_follows: bool  # its batch has an exclusive call yet to end


class Leases(Protocol):
    """One run's use of its scope across processes, from any thread and any event loop."""

    @property
    def cause(self) -> str | None:
        """What calls are waiting for, unless it is only the server's answer."""

    @property
    def is_wanted(self) -> bool:
        """Whether another process is known to wait for the scope."""

    def enter(self, ticket: Ticket) -> Future[str | None] | None:
        """`None` if the call may pass at once, or else a future of that or of why it never will."""

    def linger(self, ticket: Ticket) -> None:
        """The call has its result, while its thread goes on."""

    def leave(self, ticket: Ticket) -> None: ...

    def has_lapsed(self, ticket: Ticket) -> bool:
        """Whether another process may have overlapped the call after all."""


class RateStatus(NamedTuple):
    is_free: bool
    seconds: float  # until the next token is to be expected


class RateLimit(Hashable, Protocol):
    """A tool's rate across processes. Its futures may hold a `ServerError`."""

    def look(self) -> Future[RateStatus]: ...

    def take(self) -> Future[RateStatus]:
        """If the answer `is_free`, one attempt has been counted."""


class Backend(Protocol):
    """Chosen by the settings, and ready for use."""

    async def record(
        self, labels: RunLabels, scope: str | None, inherited: Recorder | None, *, wants_url: bool
    ) -> Recorder:
        """Begin a run. With `wants_url`, wait a bounded time for its flow run.

        A forked child gives the run that it has inherited, to add to it.
        """

    def lease(self, scope: str | None) -> Leases: ...

    def rate_limit(self, tool: str, per_second: float) -> RateLimit | None:
        """`None` where a rate holds within the process alone."""

    @property
    def forms(self) -> Forms | None: ...
    @property
    def registry(self) -> Registry | None: ...


class NoLeases:
    """For a scope that only this process uses."""

    cause = None
    is_wanted = False

    def enter(self, ticket: Ticket) -> None:
        pass

    def linger(self, ticket: Ticket) -> None:
        pass

    def leave(self, ticket: Ticket) -> None:
        pass

    def has_lapsed(self, ticket: Ticket) -> bool:
        return False

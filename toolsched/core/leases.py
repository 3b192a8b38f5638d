"""Leases on a scope's limits: what a process holds, what that covers, and how to ask for more.

A scope has three limits on the server. Processes keep out of each other's way with two of them:

- A writer leases the *exclusive* slot, then looks until nobody else holds a *parallel* slot.
- A reader leases parallel slots, then looks at the exclusive one. If that is held, it gives its
  slots back.

Each takes its own lease before it looks at the other's, so of two that race, at least one sees
the other. The third limit, *waiting*, limits nothing: a slot of it asks the holders to make way.

Nothing here does I/O. A step is a generator that yields requests and is sent their answers.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar
from uuid import UUID

from toolsched.core.errors import ServerError

Kind = Literal["parallel", "exclusive", "waiting"]

DEFAULT_SIZES: dict[Kind, int] = {"parallel": 100, "exclusive": 1, "waiting": 1_000_000}
LEASE_SECONDS = 60  # the least that Prefect grants
RENEW_SECONDS = 10  # while calls run; three times as long while none does
WRITER = "another batch holds the exclusive slot"

_TRUSTED_SECONDS = LEASE_SECONDS - 5
_RETRY_SECONDS = 1


class Take(NamedTuple):
    """Answered by a `Grant`, or `None`."""

    kind: Kind
    slots: int


class Look(NamedTuple):
    """Answered by a `Usage`."""

    kind: Kind


class Poll(NamedTuple):
    """A look that may wait some seconds, to share a request with other scopes.

    Answered by a `Usage` for each kind.
    """

    kinds: Sequence[Kind]
    within: float


class ListHolders(NamedTuple):
    """Answered by the holder's id for each lease that toolsched has on the limit."""

    kind: Kind


class Reclaim(NamedTuple):
    """Give back the leases of holders that have died. Answered by whether there were any."""

    holders: Sequence[UUID]


class Renew(NamedTuple):
    """Answered by whether the lease still stood."""

    lease_id: str


class GiveBack(NamedTuple):
    """Fails only if the lease is sure to stand. Sent twice, it could free another's slots."""

    lease_id: str


class Grant(NamedTuple):
    lease_id: str
    limit: int


class Usage(NamedTuple):
    limit: int
    held: int
    active: bool = True
    version: object = None  # changes whenever a slot changes hands


Request = Take | Look | Poll | ListHolders | Reclaim | Renew | GiveBack
_T = TypeVar("_T")
Steps = Generator[Request, Any, _T]


@dataclass(eq=False)
class Lease:
    id: str
    kind: Kind
    slots: int
    renewed_at: float
    retry_at: float = -math.inf  # after a request about it has failed


class Holdings:
    """What one process holds of one scope."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.leases: list[Lease] = []
        self.owed: list[Lease] = []  # no longer counted on, and not yet taken back
        self.sizes = dict(DEFAULT_SIZES)  # as last seen
        self.may_read = False  # no other process can be writing
        self.may_write = False  # no other process can be running a call
        self.lapses = 0
        self.in_the_way: tuple[Kind, Usage] | None = None  # what the latest look found, if so
        self._clock = clock
        # Once refused, look before asking again. A refusal is two writes to the server's database,
        # and on SQLite a write fails whatever an operator is saving just then.
        self._was_refused = self._was_full = False

    def held(self, kind: Kind) -> int:
        return sum(lease.slots for lease in self.leases if lease.kind == kind)

    @property
    def room(self) -> int:
        """How many parallel calls may run. A process that is alone has the whole limit."""
        if self.may_write:
            return self.sizes["parallel"]
        return self.held("parallel") if self.may_read else 0

    def expire(self) -> None:
        """Stop counting on what the server may have taken back, as after a long stall."""
        now = self._clock()
        for lease in [each for each in self.leases if now - each.renewed_at > _TRUSTED_SECONDS]:
            self._lose(lease)

    def renewal_due(self, lease: Lease, *, is_in_use: bool) -> float:
        return max(lease.retry_at, lease.renewed_at + RENEW_SECONDS * (1 if is_in_use else 3))

    def expect_refusal(self) -> None:
        self._was_refused = True

    # A step that acquires returns what it is waiting for, or `None`.

    def acquire_exclusive(self) -> Steps[str | None]:
        if cause := (yield from self.take_exclusive()):
            return cause
        if (usage := (yield from self.look("parallel"))).held > self.held("parallel"):
            self.in_the_way = "parallel", usage
            return "other batches are running parallel calls"
        self.may_write = bool(self.held("exclusive"))
        return None

    def acquire_parallel(self, slots: int) -> Steps[str | None]:
        """Lease that many more, or as many as are free."""
        if not self.may_read and self._was_refused and (yield from self._writer_is_in()):
            return WRITER
        cause = (yield from self.take_parallel(slots)) if slots > 0 else None
        if self.held("parallel") and not self.may_read:
            if (yield from self._writer_is_in()):
                return WRITER
            self.may_read = bool(self.held("parallel"))
        return cause

    def take_exclusive(self) -> Steps[str | None]:
        """The slot alone, which keeps other writers out but does not wait for readers."""
        if self.held("exclusive"):
            return None
        is_shut = self._was_refused and (
            (yield from self._writer_is_in()) or not self.sizes["exclusive"]
        )
        if is_shut or not (yield from self.take("exclusive", 1)):
            if not (is_shut or self._was_refused):
                yield from self.look("exclusive")  # to name the cause rightly
            self._was_refused = True
            return WRITER if self.sizes["exclusive"] else "the exclusive limit is 0"
        # An operator may have raised the limit, but a writer still has to be the only one.
        if self.sizes["exclusive"] > 1:
            is_shared = True
            try:
                is_shared = yield from self._writer_is_in()
            finally:
                for lease in self.of("exclusive") if is_shared else ():
                    self.owe(lease)
        self.may_read |= bool(self.held("exclusive"))
        return None if self.held("exclusive") else WRITER

    def take_parallel(self, slots: int) -> Steps[str | None]:
        slots = min(slots, self.sizes["parallel"] - self.held("parallel"))
        if slots > 0 and not self._was_full and (yield from self.take("parallel", slots)):
            return None
        usage = yield from self.look("parallel")
        free = min(max(slots, 1), usage.limit - usage.held)
        self.in_the_way = None if free > 0 else ("parallel", usage)
        self._was_full = not (free > 0 and (yield from self.take("parallel", free)))
        return self.when_full() if self._was_full else None

    def when_full(self) -> str:
        size = self.sizes["parallel"]
        return f"all {size} parallel slots are held" if size else "the parallel limit is 0"

    # Single requests.

    def take(self, kind: Kind, slots: int) -> Steps[bool]:
        asked_at = self._clock()
        grant: Grant | None = yield Take(kind, slots)
        if grant:
            self.sizes[kind] = grant.limit
            self.leases.append(Lease(grant.lease_id, kind, slots, asked_at))
        self.expire()
        return grant is not None

    def look(self, kind: Kind) -> Steps[Usage]:
        usage: Usage = yield Look(kind)
        self.sizes[kind], self.in_the_way = usage.limit, None
        self.expire()
        return usage

    def poll(self, kinds: Sequence[Kind], within: float) -> Steps[dict[Kind, Usage]]:
        found: dict[Kind, Usage] = yield Poll(kinds, within)
        self.sizes |= {kind: usage.limit for kind, usage in found.items()}
        return found

    def renew(self, lease: Lease) -> Steps[None]:
        asked_at = self._clock()
        try:
            if (yield Renew(lease.id)):
                lease.renewed_at = asked_at
            elif lease in self.leases:
                self._lose(lease)
        except ServerError:  # the lease is good until it expires
            lease.retry_at = self._clock() + _RETRY_SECONDS

    def give_back(self, lease: Lease) -> Steps[None]:
        """While the server is away it is tried again, until the lease has expired anyway."""
        if lease in self.leases:
            self.owe(lease)
        try:
            yield GiveBack(lease.id)
        except ServerError:
            lease.retry_at = self._clock() + _RETRY_SECONDS
            if self._clock() < lease.renewed_at + LEASE_SECONDS:
                return
        self.owed.remove(lease)

    def of(self, kind: Kind) -> list[Lease]:
        return [lease for lease in self.leases if lease.kind == kind]

    def _writer_is_in(self) -> Steps[bool]:
        usage = yield from self.look("exclusive")
        self._was_refused = usage.held > self.held("exclusive")
        self.in_the_way = ("exclusive", usage) if self._was_refused or not usage.limit else None
        return self._was_refused

    def _lose(self, lease: Lease) -> None:
        self.lapses += lease.kind != "waiting"
        self.owe(lease)

    def owe(self, lease: Lease) -> None:
        """Stop counting on a lease, which is then due to be given back."""
        self.leases.remove(lease)
        self.owed.append(lease)
        lease.retry_at = -math.inf
        self.may_write &= bool(self.held("exclusive"))
        # Writers stay out for as long as one lease or another has been held without a gap.
        self.may_read &= bool(self.held("exclusive") or self.held("parallel"))

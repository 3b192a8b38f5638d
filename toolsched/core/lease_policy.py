"""The lease policy: when a process takes, keeps and returns a scope's slots for its calls.

Calls that the arbiter has cleared queue here, and pass in order while the leases cover them. One
lease covers any number of calls, from any batch, so most pass without a request. For a turn of
[read, read, write], the process takes the exclusive slot and looks at the parallel limit. That is
two requests, and the next turn needs none.

The policy has these jobs. Each takes one step at a time, and none waits for another, so that a
request that hangs or is throttled delays no renewal.

- *Renew* each lease that is due.
- *Change* what is held, by the first of these that applies:
  1. Give back a lease that no call has needed for a moment. The moment is long enough to bridge a
     model's turn, and very short once another process has been seen to want the scope.
  2. Swap a lease for a smaller one, if the calls that run need less.
  3. Acquire what the first call in the queue lacks. A wait that lasts is announced.
- *Look around* once a tenure, whether anyone waits or a limit was cut. If so, make way: let the
  running calls end, give everything back, and pause.
- *Await a change* in a limit that has long stood in the way, in place of trying again and again.
- *Check the holders* of that limit, who may have died.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Generic, TypeVar
from uuid import UUID

from toolsched.core.errors import ServerError
from toolsched.core.leases import (
    WRITER,
    Holdings,
    Kind,
    Lease,
    ListHolders,
    Look,
    Reclaim,
    Steps,
    Usage,
)

T = TypeVar("T", bound=Hashable)

CHANGE = "change"  # the one job that must be let finish its step

TENURE = 1.0
LINGER = 0.7
_LONGEST_LINGER = 5.0
_CONTESTED_LINGER = 0.03  # longer than the gap between one call and the next
_CONTESTED_FOR = 10.0
_LOOK_WHEN_IDLE = 0.35
_MAKE_WAY = 0.25  # longer than the longest pause between a waiter's tries
_ANNOUNCE_AFTER = 0.2
_CHECK_HOLDERS = 0.4
_SHORT_WAIT = 2.0
_SLOWEST_POLL = 1.5


def _poll_seconds(waited: float) -> float:
    """A wait that has lasted will not miss a little more."""
    return min(waited / 8, _SLOWEST_POLL)


@dataclass
class _Obstacle:
    """The limit that the queue waits for, as it has stood since some time."""

    kind: Kind
    usage: Usage
    since: float
    check_at: float
    holders: Sequence[UUID] | None = None
    has_leaked: bool = False


class LeasePolicy(Generic[T]):
    """`answers` gathers each call that may pass, with `None`, or that never will, with why."""

    def __init__(
        self, clock: Callable[[], float], random: Random, has_backlog: Callable[[], bool]
    ) -> None:
        self.answers: list[tuple[T, str | None]] = []
        self.alarm = math.inf  # when a step will be due, unless a call or a step ends before
        self._clock = clock
        self._random = random
        self._has_backlog = has_backlog
        self._holdings = Holdings(clock)

        self._queue: OrderedDict[T, bool] = OrderedDict()  # each with whether it is exclusive
        self._running: dict[T, tuple[bool, int]] = {}  # and with the lapses before it passed
        self._stragglers: set[T] = set()
        self._queued, self._busy = Counter[bool](), Counter[bool]()
        self._writer_follows = False

        self._cause: str | None = None
        self._obstacle: _Obstacle | None = None
        self._may_linger = self._others_wait = False
        self._making_way_since: float | None = None
        self._blocked_since: float | None = None
        self._surplus_since: float | None = None
        self._wrote_at = self._ran_at = self._looked_at = self._acquired_at = -math.inf
        self._contested_until = self._retry_at = self._shrink_at = -math.inf
        self._tenure = TENURE
        self._looks = 0

    # What calls do.

    def enter(self, call: T, *, exclusive: bool, writer_follows: bool = False) -> None:
        self._queue[call] = exclusive
        self._queued[exclusive] += 1
        self._writer_follows, self._may_linger = writer_follows, True
        self._let_through()

    def linger(self, call: T) -> None:
        """The call has its result while its thread goes on. Making way does not wait for it."""
        if call in self._running:
            self._stragglers.add(call)

    def leave(self, call: T) -> None:
        """For a call that has ended, or that gives up its wait."""
        if call in self._queue:
            was_writer = self._next_is_writer
            self._queued[self._queue.pop(call)] -= 1
            self._obstacle = self._obstacle if was_writer == self._next_is_writer else None
        elif call in self._running:
            exclusive, _ = self._running.pop(call)
            self._stragglers.discard(call)
            self._busy[exclusive] -= 1
            self._ran_at = self._clock()
            self._wrote_at = self._ran_at if exclusive else self._wrote_at
        self._let_through()

    def stop_lingering(self) -> None:
        """No further call is expected, so what is not in use is given back at once."""
        self._may_linger = False

    def abandon(self) -> None:
        """The process is ending, and its calls with it."""
        for call in [*self._queue, *self._running]:
            self.leave(call)

    def has_lapsed(self, call: T) -> bool:
        """Whether a lease was lost while the call ran, so that another may have overlapped it."""
        self._holdings.expire()
        return call in self._running and self._running[call][1] != self._holdings.lapses

    def is_running(self, call: T) -> bool:
        return call in self._running

    @property
    def is_done(self) -> bool:
        return not (self._queue or self._running or self._holdings.leases or self._holdings.owed)

    @property
    def holds_the_scope(self) -> bool:
        """Whether it has slots, and is not just trying again for more."""
        return bool(self._holdings.leases) and not self._cause

    @property
    def is_wanted(self) -> bool:
        """Whether another process was waiting for the scope when this one, its holder, looked."""
        return self._others_wait and self._holdings.may_read

    @property
    def first_waiting(self) -> T | None:
        return next(iter(self._queue), None)

    @property
    def cause(self) -> str | None:
        """Why the queue stands still, unless it is only for the server's answer."""
        if self._is_making_way:
            return "another batch is waiting for its turn"
        if self._obstacle and self._obstacle.has_leaked:
            return (
                f"the {self._obstacle.kind} limit counts active slots that no lease of toolsched "
                "backs (`toolsched limits --free` takes them back)"
            )
        has_no_room = 0 < self._holdings.room <= self._busy[False]
        is_full = self._queue and not self._next_is_writer and has_no_room
        return self._cause or (self._holdings.when_full() if is_full and not self._lacks else None)

    # What the process does for them.

    def due_steps(self, busy: Container[Hashable]) -> Iterator[tuple[Hashable, Steps[None]]]:
        """The next step of each job that is not busy. Each must begin before anything changes."""
        holdings, self.alarm = self._holdings, math.inf
        self._let_through()
        for lease in [each for each in holdings.leases if each not in busy]:
            if self._is_due(holdings.renewal_due(lease, is_in_use=bool(self._running))):
                yield lease, holdings.renew(lease)
        if CHANGE not in busy and (step := self._next_change()):
            yield CHANGE, step
        if "look around" not in busy and holdings.may_read and self._is_due(self._next_look):
            yield "look around", self._look_around()
        if obstacle := self._obstacle:
            if "await a change" not in busy and self._is_long_wait:
                yield "await a change", self._await_change(obstacle)
            if "check the holders" not in busy and self._is_due(obstacle.check_at):
                yield "check the holders", self._check_holders(obstacle)

    def _next_change(self) -> Steps[None] | None:
        if lease := self._spare():
            return self._holdings.give_back(lease)
        if self._is_oversized() and self._is_due(self._shrink_at):
            return self._shrink()
        if self._making_way_since is not None and len(self._running) == len(self._stragglers):
            # The longer the other has waited, the longer it takes to see that its turn has come.
            now = self._clock()
            self._retry_at = now + _MAKE_WAY + _poll_seconds(now - self._making_way_since)
            self._making_way_since = self._obstacle = None
            self._let_through()
        if self._lacks and not self._is_long_wait and self._is_due(self._retry_at):
            return self._acquire()
        return None

    def _let_through(self) -> None:
        holdings = self._holdings
        holdings.expire()
        self._others_wait &= holdings.may_read
        while self._queue and not self._is_making_way:
            call, exclusive = next(iter(self._queue.items()))
            if not (holdings.may_write if exclusive else self._busy[False] < holdings.room):
                break
            del self._queue[call]
            self._queued[exclusive] -= 1
            self._busy[exclusive] += 1
            self._running[call] = exclusive, holdings.lapses
            self.answers.append((call, None))
            self._cause = self._blocked_since = self._obstacle = None
        if not self._queue:
            self._cause = self._blocked_since = self._obstacle = None
        if holdings.held("parallel") <= self._readers:
            self._surplus_since = None
        elif self._surplus_since is None:
            self._surplus_since = self._clock()

    @property
    def _is_making_way(self) -> bool:
        return self._making_way_since is not None

    @property
    def _next_is_writer(self) -> bool:
        return next(iter(self._queue.values()), False)

    @property
    def _writes(self) -> bool:
        return bool(self._busy[True]) or (self._next_is_writer and not self._is_making_way)

    @property
    def _readers(self) -> int:
        """The parallel calls that run, or that would if there were slots."""
        are_next = not (self._next_is_writer or self._is_making_way)
        return self._busy[False] + self._queued[False] * are_next

    @property
    def _lacks(self) -> bool:
        holdings = self._holdings
        if holdings.may_write or self._is_making_way:
            return False
        may_grow = holdings.room < max(holdings.sizes["parallel"], 1)
        return self._writes or (self._readers > holdings.room and may_grow)

    def _is_due(self, moment: float) -> bool:
        """A moment that has not come sets the alarm."""
        if moment <= self._clock():
            return True
        self.alarm = min(self.alarm, moment)
        return False

    # Giving back.

    def _has_lingered(self, since: float | None) -> bool:
        if since is None:
            return False
        if self._is_making_way or not self._may_linger:
            return True
        if (now := self._clock()) < self._contested_until:
            return self._is_due(since + _CONTESTED_LINGER)
        # In a backlog turns are further apart, and giving back and taking again would add to it.
        latest = min(now + LINGER / 2, since + _LONGEST_LINGER) if self._has_backlog() else since
        return self._is_due(max(since + LINGER, latest))

    def _exclusive_is_idle(self) -> bool:
        holdings = self._holdings
        if self._writes or not holdings.held("exclusive"):
            return False
        return not holdings.may_write or self._has_lingered(self._wrote_at)

    def _spare(self) -> Lease | None:
        holdings = self._holdings
        surplus = holdings.held("parallel") - self._busy[False]
        if surplus >= 0 and self._exclusive_is_idle():  # first, as every waiter watches it
            return holdings.of("exclusive")[0]
        if not holdings.may_read or self._has_lingered(self._surplus_since):
            unwanted = holdings.held("parallel") - self._readers if holdings.may_read else surplus
            for lease in holdings.of("parallel"):
                if lease.slots <= unwanted:
                    return lease
        if self._blocked_since is None and holdings.held("waiting"):
            return holdings.of("waiting")[0]
        return next((each for each in holdings.owed if self._is_due(each.retry_at)), None)

    def _is_oversized(self) -> bool:
        holdings = self._holdings
        if not (self._busy[False] and holdings.may_read) or self._writes:
            return False
        if holdings.held("exclusive"):
            return holdings.may_write and self._exclusive_is_idle()
        # Whoever asked us to make way needs all of the slots, or will ask again.
        return not self._is_making_way and self._has_lingered(self._surplus_since)

    def _shrink(self) -> Steps[None]:
        """Lease what the running calls need, which makes the larger lease spare."""
        holdings = self._holdings
        self._shrink_at = self._clock() + TENURE
        with suppress(ServerError):
            if holdings.held("exclusive"):
                missing = self._busy[False] - holdings.held("parallel")
                if not (yield from holdings.take_parallel(missing)):
                    self._shrink_at = -math.inf
            elif (yield from holdings.take("parallel", self._busy[False])):
                self._give_up_all_but(holdings.of("parallel")[-1:])
            elif not (yield from holdings.acquire_exclusive()):
                # The limit is too full to hold both. The exclusive slot bridges the gap, but only
                # for a process that is alone: another reader could take the slots meanwhile.
                self._give_up_all_but([])
                self._shrink_at = -math.inf

    def _give_up_all_but(self, kept: list[Lease]) -> None:
        holdings = self._holdings
        if holdings.held("exclusive") or self._busy[False] <= sum(each.slots for each in kept):
            for lease in holdings.of("parallel"):
                if lease not in kept:
                    holdings.owe(lease)

    # Acquiring.

    def _acquire(self) -> Steps[None]:
        holdings, began, had_cover = self._holdings, self._clock(), self._holdings.may_read
        try:
            cause = yield from (holdings.acquire_exclusive() if self._writes else self._to_read())
        except ServerError as error:
            self.answers += [(call, str(error)) for call in self._queue]
            self._queue.clear()
            self._queued.clear()
            self._retry_at = self._clock() + TENURE * bool(self._running)
            return
        now = self._clock()
        # Slots that were slow to come by are kept for longer, or little else would get done.
        self._tenure = min(max(TENURE, 5 * (now - began)), 5 * TENURE)
        self._wrote_at = now if holdings.may_write else self._wrote_at
        if self._cause or not had_cover:
            self._looked_at = self._acquired_at = now
        seen, known = holdings.in_the_way if cause else None, self._obstacle
        if not (known and seen == (known.kind, known.usage)):
            self._obstacle = seen and _Obstacle(*seen, since=now, check_at=now + _CHECK_HOLDERS)
        if not cause:
            return
        self._cause, self._contested_until = cause, now + _CONTESTED_FOR
        self._blocked_since = began if self._blocked_since is None else self._blocked_since
        waited = now - self._blocked_since
        self._retry_at = now + self._pause(waited, now - began)
        if self._queue and waited > _ANNOUNCE_AFTER and not holdings.held("waiting"):
            with suppress(ServerError):
                yield from holdings.take("waiting", 1)

    def _to_read(self) -> Steps[str | None]:
        holdings, now = self._holdings, self._clock()
        if not (holdings.may_read or holdings.held("parallel")):
            if self._writer_follows and now >= self._contested_until:
                # One lease then serves the reads and the write, and steps down if it must.
                if not (yield from holdings.acquire_exclusive()):
                    return None
                self._contested_until = now + _CONTESTED_FOR
            elif self._cause == WRITER and now - (self._blocked_since or now) > TENURE:
                # A writer needs one request to get in and a reader two, so readers could starve.
                yield from holdings.take_exclusive()
        return (yield from holdings.acquire_parallel(self._readers - holdings.held("parallel")))

    def _pause(self, waited: float, took: float) -> float:
        """Seconds until a waiter's next try.

        The server keeps no queue, and tries slow it. So only those whose turn it should be try
        often: a writer that is next, and whoever has waited out a few tenures.
        """
        is_next = self._holdings.held("exclusive")
        is_eager = is_next or waited < _ANNOUNCE_AFTER or waited > 2.5 * TENURE
        mean = 0.025 if is_eager and waited < 10 * TENURE else 0.12
        return min(max(mean, took), 0.15) * self._random.uniform(0.7, 1.3)

    # Waiting long.

    @property
    def _is_long_wait(self) -> bool:
        """Whether the wait is announced, and nothing has moved for a while."""
        if not (self._obstacle and self._holdings.held("waiting")):
            return False
        return self._is_due(self._obstacle.since + _SHORT_WAIT)

    def _await_change(self, obstacle: _Obstacle) -> Steps[None]:
        within = _poll_seconds(self._clock() - obstacle.since)
        with suppress(ServerError):  # the next try tells the calls
            found = yield from self._holdings.poll([obstacle.kind], within)
            if found[obstacle.kind] == obstacle.usage:
                return
        self._obstacle = None

    def _check_holders(self, obstacle: _Obstacle) -> Steps[None]:
        """They are listed once. Those on this machine can then be checked without a request."""
        holdings, kind = self._holdings, obstacle.kind
        if obstacle.usage.held <= holdings.held(kind):
            obstacle.check_at = math.inf
            return
        try:
            if obstacle.holders is None:
                obstacle.holders = holders = yield ListHolders(kind)
                if len(holders) <= len(holdings.of(kind)):  # or the holder has only just left
                    obstacle.has_leaked = (yield Look(kind)) == obstacle.usage
            if (yield Reclaim(obstacle.holders)):
                self._obstacle = None
            obstacle.check_at = self._clock() + _CHECK_HOLDERS
        except ServerError:  # a dead holder's lease still expires
            obstacle.check_at = self._clock() + 10 * TENURE

    # Making way.

    @property
    def _next_look(self) -> float:
        if self._cause and not self._running:
            return math.inf  # it is this process that waits
        is_newly_idle = not (self._running or self._queue) and self._looked_at < self._ran_at
        if is_newly_idle and self._tenure == TENURE:
            return self._ran_at + _LOOK_WHEN_IDLE
        return self._looked_at + self._tenure

    def _look_around(self) -> Steps[None]:
        holdings, ours = self._holdings, self._own_waits
        self._looks += 1
        kinds: list[Kind] = ["waiting"]
        was_cut = self._is_making_way and not self._others_wait
        if was_cut or self._looks % 2 == 0:
            kinds += ["parallel", "exclusive"] if holdings.held("exclusive") else ["parallel"]
        within = _poll_seconds(self._clock() - self._acquired_at) / 2 if self._running else 0
        found: dict[Kind, Usage] = {}
        with suppress(ServerError):  # the leases in hand are good without it
            found = yield from holdings.poll(kinds, within)
        now = self._looked_at = self._clock()
        self._tenure = TENURE
        self._others_wait = bool(found) and found["waiting"].held > max(ours, self._own_waits)
        if self._others_wait:
            holdings.expect_refusal()
        if not (self._others_wait or any(each.held > each.limit for each in found.values())):
            self._making_way_since = None
            return
        self._contested_until = now + _CONTESTED_FOR
        if holdings.may_read and not self._is_making_way:
            self._making_way_since = now

    @property
    def _own_waits(self) -> int:
        leases = [*self._holdings.leases, *self._holdings.owed]
        return sum(lease.kind == "waiting" for lease in leases)

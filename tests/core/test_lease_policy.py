"""Processes play the lease policy against a model of the server, on a clock that is simulated."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from itertools import count
from random import Random

import pytest

from toolsched.core.errors import ServerError
from toolsched.core.lease_policy import LeasePolicy
from toolsched.core.leases import (
    DEFAULT_SIZES,
    LEASE_SECONDS,
    GiveBack,
    Grant,
    Look,
    Renew,
    Rest,
    Take,
    Usage,
)


class World:
    """The clock, the server's limits, and the calls that are truly running."""

    def __init__(self, seed=0, failures=0, **sizes):
        self.random, self.failures = Random(seed), failures
        self.now, self._events, self._order = 0.0, [], count()
        self.sizes, self._leases, self.requests = DEFAULT_SIZES | sizes, {}, []
        self.running = set()

    def after(self, seconds, action, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, args))

    def run(self, until=3600):
        while self._events and self._events[0][0] <= until:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        self.now = until

    def held(self, kind):
        leases = self._leases.values()
        return sum(slots for of, slots, until in leases if of == kind and until > self.now)

    def answer(self, request):
        self.requests.append(request)
        if self.random.random() < self.failures:
            return ServerError("it is away")
        match request:
            case Take(kind, slots) if self.held(kind) + slots <= self.sizes[kind]:
                assert slots > 0
                self._leases[id_ := str(next(self._order))] = kind, slots, self.now + LEASE_SECONDS
                return Grant(id_, self.sizes[kind])
            case Look(kind):
                return Usage(self.sizes[kind], self.held(kind))
            case Renew(id_):
                kind, slots, until = self._leases[id_]
                if until > self.now:
                    self._leases[id_] = kind, slots, self.now + LEASE_SECONDS
                return until > self.now
            case GiveBack(id_):
                del self._leases[id_]
        return None


@dataclass(eq=False)
class Call:
    process: "Process"
    exclusive: bool
    seconds: float
    entered: float = math.inf
    started: float = math.inf
    refusal: str | None = None
    was_overlapped: bool = False
    has_lapsed: bool = False


class Process:
    """The arbiter and the keeper of one process. Each request takes a while, there and back."""

    def __init__(self, world):
        self.world, self.calls = world, []
        self.policy = LeasePolicy(lambda: world.now, world.random)
        self.policy.open_runs = 1
        self.frozen_until = 0
        self._steps = self._rest = None
        self._ready, self._inside = [], set()

    def ask(self, *calls):
        """Each is a pair of whether it writes and how long it takes."""
        self._ready += (made := [Call(self, *each) for each in calls])
        self.calls += made
        self._admit()

    def after(self, seconds, action, *args):
        def when_thawed():
            if self.world.now < self.frozen_until:
                return self.world.after(self.frozen_until - self.world.now, when_thawed)
            return action(*args)

        self.world.after(seconds, when_thawed)

    def _admit(self):
        while self._ready and not any(
            each.exclusive or self._ready[0].exclusive for each in self._inside
        ):
            self._inside.add(call := self._ready.pop(0))
            call.entered, follows = self.world.now, any(each.exclusive for each in self._ready)
            self.policy.enter(call, exclusive=call.exclusive, writer_follows=follows)
        self._obey()
        self.after(0, self.stir)

    def stir(self):
        if not (self._steps or self.policy.is_done):
            self._steps = self.policy.steps()
            self._step(None)
        elif self._rest:
            self._wake(self._rest)

    def _wake(self, rest):
        if self._rest is rest:
            self._rest = None
            self._step(None)

    def _step(self, answer):
        resume = self._steps.throw if isinstance(answer, Exception) else self._steps.send
        try:
            step = resume(answer)
        except StopIteration:
            step = self._steps = None
        if isinstance(step, Rest):
            assert step.until > self.world.now, "it would spin"
            self._rest = step
            if step.until < math.inf:
                self.after(step.until - self.world.now + 1e-6, self._wake, step)
        elif step:
            there, back = (self.world.random.uniform(0.001, 0.012) for _ in range(2))
            self.world.after(there, lambda: self.after(back, self._step, self.world.answer(step)))
        self._obey()

    def _obey(self):
        answers, self.policy.answers = self.policy.answers, []
        for call, refusal in answers:
            call.refusal = refusal
            if not call.refusal:
                for other in self.world.running:
                    if other.process is not self and (call.exclusive or other.exclusive):
                        call.was_overlapped = other.was_overlapped = True
                call.started = self.world.now
                self.world.running.add(call)
                readers = sum(not each.exclusive for each in self.world.running)
                assert readers <= self.world.sizes["parallel"] or self.frozen_until
            self.after(0 if call.refusal else call.seconds, self._leave, call)

    def _leave(self, call):
        call.has_lapsed = self.policy.has_lapsed(call)
        self.world.running.discard(call)
        self._inside.remove(call)
        self.policy.leave(call)
        self._admit()


def crowd(seed, failures=0):
    dice = Random(seed)
    sizes = {"parallel": dice.choice([1, 3, 10, 100]), "exclusive": dice.choice([1, 1, 1, 3])}
    world = World(seed, failures, **sizes)
    processes = [Process(world) for _ in range(dice.randint(2, 4))]
    for process in processes:
        writes = dice.choice([0, 0.25, 0.25, 1])
        for _ in range(dice.randint(1, 8)):
            lengths = dice.choices([0.001, 0.05, 0.3, 2, 15], [10, 20, 5, 1, 0.2], k=6)
            calls = [(dice.random() < writes, seconds) for seconds in lengths]
            process.after(dice.uniform(0, 6), process.ask, *calls)
    return world, processes


def assert_nothing_is_held(world, processes):
    assert [world.held(kind) for kind in DEFAULT_SIZES] == [0, 0, 0]
    assert all(process.policy.is_done for process in processes)


@pytest.mark.parametrize("seeds", [range(at, at + 50) for at in (0, 50, 100)], ids=str)
def test_no_write_is_overlapped_every_call_runs_and_nothing_is_held_at_the_end(seeds):
    for seed in seeds:
        world, processes = crowd(seed)
        world.run()
        calls = [call for process in processes for call in process.calls]
        assert not any(call.was_overlapped or call.has_lapsed or call.refusal for call in calls)
        last = max(call.started + call.seconds for call in calls)
        assert last < 10 + sum(call.seconds + 0.3 for call in calls), seed

        world, processes = crowd(seed)
        world.run(until=last + 1)
        assert_nothing_is_held(world, processes)


def test_requests_that_fail_cost_calls_but_no_safety_and_no_slot():
    for seed in range(60):
        world, processes = crowd(seed, failures=0.15)
        world.run()
        for call in (call for process in processes for call in process.calls):
            assert not call.was_overlapped
            assert call.started < math.inf or call.refusal == "it is away"
        assert_nothing_is_held(world, processes)


@pytest.mark.parametrize("busy_writes", [True, False])
@pytest.mark.parametrize("visitor_writes", [True, False])
def test_nobody_starves_behind_processes_that_never_rest(busy_writes, visitor_writes):
    for seed in range(10):
        world = World(seed)
        for process in (Process(world), Process(world)):
            for at in range(600):
                process.after(at * 0.05, process.ask, (busy_writes, 0.1))
        visitor = Process(world)
        visitor.after(2, visitor.ask, (visitor_writes, 0.01))
        world.run(until=25)
        assert visitor.calls[0].started < 12


def test_a_call_that_is_overlapped_during_a_freeze_knows_it():
    world = World()
    frozen, other = Process(world), Process(world)
    frozen.ask((True, 80), (True, 1))
    world.after(1, setattr, frozen, "frozen_until", 81)
    other.after(2, other.ask, (True, 30))
    world.run()
    during, after = frozen.calls
    assert during.was_overlapped and during.has_lapsed
    assert not (after.was_overlapped or after.has_lapsed)
    assert_nothing_is_held(world, [frozen, other])


def test_a_holder_soon_knows_that_another_process_waits():
    world = World()
    holder, other = Process(world), Process(world)
    holder.ask((True, 40))
    other.after(30, other.ask, (False, 1))
    for moment, is_wanted in [(30, False), (32, True), (39, True), (41, False)]:
        world.run(until=moment)
        assert (holder.policy.is_wanted, other.policy.is_wanted) == (is_wanted, False)


def test_one_lease_serves_a_conversation_and_outlives_it_by_under_a_second():
    world = World()
    process = Process(world)
    for turn in range(3):
        process.after(0.3 * turn, process.ask, (False, 0.05), (False, 0.05), (True, 0.05))
    world.run(until=0.7)
    assert world.requests == [Take("exclusive", 1), Look("parallel")]
    world.run(until=1.69)
    assert_nothing_is_held(world, [process])


def test_the_last_run_to_end_gives_the_lease_back_at_once():
    world = World()
    process = Process(world)
    process.ask((True, 0.05))
    world.run(until=0.11)
    process.policy.open_runs = 0
    process.stir()
    world.run(until=0.14)
    assert_nothing_is_held(world, [process])


@pytest.mark.parametrize("limit", [100, 10])
@pytest.mark.parametrize("before", [[], [(True, 0.05)]], ids=["reads", "after a write"])
def test_one_long_read_of_ten_keeps_one_slot(limit, before):
    world = World(parallel=limit)
    Process(world).ask(*before, *[(False, 0.05)] * 9, (False, 200))
    for moment in (1.2, 150):
        world.run(until=moment)
        assert (world.held("parallel"), world.held("exclusive")) == (1, 0)
    assert Counter(map(type, world.requests))[Take] <= 5

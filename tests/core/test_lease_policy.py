"""Processes play the lease policy against a model of the server, on a clock that is simulated."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from itertools import count
from random import Random

import pytest

from toolsched.core.errors import ServerError
from toolsched.core.lease_policy import CHANGE, LeasePolicy
from toolsched.core.leases import (
    DEFAULT_SIZES,
    LEASE_SECONDS,
    GiveBack,
    Grant,
    ListHolders,
    Look,
    Poll,
    Reclaim,
    Renew,
    Take,
    Usage,
)


class World:
    """The clock, the server's limits, and the calls that are truly running."""

    def __init__(self, seed=0, failures=0, **sizes):
        self.random, self.failures = Random(seed), failures
        self.now, self._events, self._order = 0.0, [], count()
        self.sizes, self._leases, self.requests = DEFAULT_SIZES | sizes, {}, []
        self.running, self.versions, self.has_backlog = set(), Counter(), False
        self.stale, self.hangs = Counter(), ()  # slots that no lease backs; requests never answered

    def after(self, seconds, action, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, args))

    def run(self, until=3600):
        while self._events and self._events[0][0] <= until:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        self.now = until

    def leases(self, kind):
        return [each for each in self._leases.values() if each.kind == kind and each.end > self.now]

    def held(self, kind):
        return self.stale[kind] + sum(each.slots for each in self.leases(kind))

    def usage(self, kind):
        return Usage(self.sizes[kind], self.held(kind), version=self.versions[kind])

    def answer(self, request, process):
        self.requests.append(request)
        if self.random.random() < self.failures:
            return ServerError("it is away")
        match request:
            case Take(kind, slots):
                assert slots > 0
                self.versions[kind] += 1  # a refusal is a write too
                if self.held(kind) + slots <= self.sizes[kind]:
                    lease = Granted(kind, slots, self.now + LEASE_SECONDS, process)
                    self._leases[id_ := str(next(self._order))] = lease
                    return Grant(id_, self.sizes[kind])
            case Look(kind):
                return self.usage(kind)
            case Poll(kinds):
                return {kind: self.usage(kind) for kind in kinds}
            case ListHolders(kind):
                return [each.process for each in self.leases(kind)]
            case Reclaim(holders):
                self.requests.pop()  # it costs none while they live
                dead = [each for each in holders if each.frozen_until == math.inf]
                self._leases = {i: e for i, e in self._leases.items() if e.process not in dead}
                return bool(dead)
            case Renew(id_) if (lease := self._leases.get(id_)) and lease.end > self.now:
                lease.end = self.now + LEASE_SECONDS
                return True
            case GiveBack(id_):
                self.versions[self._leases.pop(id_).kind] += 1
        return None


@dataclass
class Granted:
    kind: str
    slots: int
    end: float
    process: "Process"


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
        self.policy = LeasePolicy(lambda: world.now, world.random, lambda: world.has_backlog)
        self.frozen_until = 0
        self._jobs, self._alarms = {}, set()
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
        for job, step in self.policy.due_steps(self._jobs):
            self._jobs[job] = step
            self._advance(job, step, None)
        if self.policy.is_done and CHANGE not in self._jobs:
            self._jobs.clear()
        elif (alarm := self.policy.alarm) < math.inf and alarm not in self._alarms:
            assert alarm > self.world.now, "it would spin"
            self._alarms.add(alarm)
            self.after(alarm - self.world.now + 1e-6, self._ring, alarm)
        self._obey()

    def _ring(self, alarm):
        if alarm == self.policy.alarm:
            self.stir()
        self._alarms.discard(alarm)

    def _advance(self, job, step, answer):
        if self._jobs.get(job) is not step:
            return
        try:
            request = (step.throw if isinstance(answer, Exception) else step.send)(answer)
        except StopIteration:
            self.after(0, lambda: (self._jobs.pop(job, None), self.stir()))
            return
        there, back = (self.world.random.uniform(0.001, 0.012) for _ in range(2))

        def arrive():
            self.after(back, self._advance, job, step, self.world.answer(request, self))

        if not isinstance(request, self.world.hangs):
            self.world.after(there + getattr(request, "within", 0), arrive)
        self.after(0, self._obey)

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


def test_a_process_that_expects_no_more_calls_gives_the_lease_back_at_once():
    world = World()
    process = Process(world)
    process.ask((True, 0.05))
    world.run(until=0.11)
    process.policy.stop_lingering()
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


def test_an_idle_lease_outlasts_a_backlog_but_not_for_ever():
    world = World()
    world.has_backlog, process = True, Process(world)
    process.ask((True, 0.05))
    world.run(until=4)
    assert world.held("exclusive") == 1
    world.run(until=6)
    assert_nothing_is_held(world, [process])


@pytest.mark.parametrize("hanging", [Poll, Take])
def test_a_request_that_hangs_delays_no_renewal(hanging):
    world = World()
    process = Process(world)
    process.ask((True, 0.05), (False, 200))  # a smaller lease is then asked for
    world.after(0.2, setattr, world, "hangs", hanging)
    world.run()
    assert not process.calls[1].has_lapsed


@pytest.mark.parametrize("killed_at", [0.5, 3, 100])
@pytest.mark.parametrize("was_writing", [True, False])
def test_the_slots_of_a_process_that_died_come_back_within_a_second(killed_at, was_writing):
    world = World()
    killed, waiter = Process(world), Process(world)
    killed.ask((was_writing, 200))
    waiter.after(0.3, waiter.ask, (True, 1))
    world.after(killed_at, setattr, killed, "frozen_until", math.inf)
    world.run(until=killed_at + 1)
    assert killed_at < waiter.calls[0].started < math.inf


@pytest.mark.parametrize("kind", ["exclusive", "parallel"])
def test_active_slots_that_no_lease_backs_are_named_as_the_cause(kind):
    world = World()
    waiter = Process(world)
    world.stale[kind] = 1
    waiter.ask((True, 1))
    world.run(until=1)
    assert f"the {kind} limit counts active slots that no lease" in waiter.policy.cause
    world.stale.clear()
    world.run(until=1.2)
    assert waiter.calls[0].started < math.inf


@pytest.mark.parametrize(
    ("sizes", "holder", "writes"),
    [
        ({}, [(True, 300)], True),
        ({}, [(True, 300)], False),
        ({}, [(False, 300)], True),
        ({"parallel": 1}, [(False, 300)], False),
        ({"parallel": 0}, [], False),
        ({"exclusive": 0}, [], True),
    ],
)
def test_a_wait_writes_nothing_that_could_fail_an_operators_save(sizes, holder, writes):
    world = World(**sizes)
    Process(world).ask(*holder)
    waiter = Process(world)
    waiter.after(0.2, waiter.ask, (writes, 1))
    world.run(until=0.9)
    before = world.versions.copy()
    world.run(until=200)
    assert (world.versions, waiter.calls[0].started) == (before, math.inf)


def test_a_long_wait_asks_little_and_ends_soon_after_its_cause():
    world = World(exclusive=0)
    waiter = Process(world)
    waiter.ask((True, 1))
    world.run(until=60)
    world.requests.clear()
    world.run(until=120)
    assert len(world.requests) <= 42
    world.sizes["exclusive"] = 1
    world.run(until=121.7)
    assert waiter.calls[0].started < math.inf


def test_a_waiter_that_has_slowed_down_still_gets_the_next_turn():
    for seed in range(10):
        world = World(seed)
        busy, waiter = Process(world), Process(world)
        busy.ask(*[(True, 30 + seed / 7)] * 3)
        waiter.after(1, waiter.ask, (True, 1))
        world.run()
        assert waiter.calls[0].started < busy.calls[1].started


def test_a_read_is_not_left_waiting_for_what_a_write_that_gave_up_lacked():
    world = World(exclusive=0)
    process = Process(world)
    write, read = Call(process, True, 1), Call(process, False, 1)
    process._inside.add(read)
    for call in (write, read):
        process.policy.enter(call, exclusive=call.exclusive)
    process.stir()
    world.run(until=30)
    process.policy.leave(write)
    process.stir()
    world.run(until=30.5)
    assert read.started < math.inf


@pytest.mark.parametrize("writes", [True, False])
def test_a_waiter_keeps_trying_while_it_sees_nothing_in_its_way(writes):
    world = World()
    answer, process = world.answer, Process(world)

    def lose_grants(request, process):
        is_lost = world.now < 10 and isinstance(request, Take) and request.kind != "waiting"
        return None if is_lost else answer(request, process)

    world.answer = lose_grants
    process.ask((writes, 1))
    world.run(until=11)
    assert process.calls[0].started < math.inf


def test_an_operators_pause_reaches_a_lease_that_lingers_from_turn_to_turn():
    world = World()
    process = Process(world)
    for turn in range(20):
        process.after(0.6 * turn, process.ask, (True, 0.01))
    world.after(1, world.sizes.update, {"exclusive": 0})
    world.run(until=20)
    assert max(call.started for call in process.calls if call.started < math.inf) < 3

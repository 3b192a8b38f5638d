"""One turn, delivered to several owners that are killed and stalled at every step of its record.

Each owner has a thread, but only one moves at a time, from one side of a store operation to the
next. A seed decides who moves, who dies, who is taken for dead, and which operation fails.
"""

import random
import threading
from collections import Counter
from contextlib import suppress

import pytest

from tests.support.batches import calls
from toolsched import PlanError, StoreError, TurnError
from toolsched.core.calls import Outcome
from toolsched.turns.call_state import AskedApproval, StoredOutcome
from toolsched.turns.owner import Owner
from toolsched.turns.record import TurnRecord

KINDS = ["read", "write", "approved write", "approved repeatable", "write"]


class Killed(BaseException):
    pass


class World:
    def __init__(self, seed, *, stalls=True, faults=0.0, kills=0.0, kill_at=None):
        self.dice = random.Random(seed)
        self.stalls, self.faults, self.kills, self.kill_at = stalls, faults, kills, kill_at
        self.files, self.late, self.processes = {}, [], []
        self.ran, self.spent, self.values, self.order = Counter(), Counter(), {}, []
        self.starter, self.answers, self.steps = {}, [], 0
        self.is_my_move = threading.Semaphore(0)

    def play(self, *batches):
        moving = [Process(self, batch) for batch in batches]
        while moving := [each for each in moving if not each.is_gone]:
            process = self.dice.choice(moving)
            for _ in range(self.dice.choice([1, 1, 3, 20])):  # the others stall meanwhile
                if not process.is_gone:
                    self.steps += 1
                    process.move(self.steps == self.kill_at or self.dice.random() < self.kills)
            if self.late and self.dice.random() < 0.3:
                self.files.setdefault(*self.late.pop())
        for process in self.processes:
            assert not process.fault, process.fault


class Process:
    """It is its own store, so that each operation can wait for its move."""

    def __init__(self, world, batch):
        self.world, self.batch = world, batch
        self.is_gone = self.is_killed = self.was_refused = False
        self.fault = None
        self.owner = Owner(pid=len(world.processes), born=0, machine="", token="")
        self._may_move = threading.Semaphore(0)
        world.processes.append(self)
        threading.Thread(target=self._live, daemon=True).start()
        world.is_my_move.acquire()

    def move(self, kill):
        self.is_killed = kill
        self._may_move.release()
        self.world.is_my_move.acquire()

    def step(self):
        self.world.is_my_move.release()
        self._may_move.acquire()
        if self.is_killed:
            raise Killed

    def create(self, name, data):
        self.step()
        if self.world.dice.random() < self.world.faults:
            self.world.late += [(name, data)] * self.world.dice.randrange(2)
            raise StoreError("it may yet land")
        stored = self.world.files.setdefault(name, data)
        self.step()
        return stored

    def names(self, folder):
        self.step()
        return [name for name in self.world.files if name.startswith(folder)]

    def get(self, name):  # a file never changes, so when it is read makes no difference
        return self.world.files.get(name)

    def exists(self, name):
        return name in self.world.files

    def _live(self):
        try:
            with suppress(Killed, TurnError, StoreError):
                self._deliver(TurnRecord(self, "shop", "turn", self.owner))
        except PlanError:
            self.was_refused = True
        except BaseException as error:
            self.fault = repr(error)
        self.is_gone = True
        self.world.is_my_move.release()

    def _seems_gone(self, owner, _):
        world = self.world
        return world.processes[owner.pid].is_gone or (world.stalls and world.dice.random() < 0.2)

    def _deliver(self, record):
        while record.acquire(self.batch, self._seems_gone):
            pass
        outcomes = [self._call(record, at, call.name) for at, call in enumerate(self.batch)]
        record.commit(release=True)
        self.world.answers.append((self.batch, outcomes))

    def _call(self, record, at, kind):
        world, repeatable = self.world, "write" not in kind
        if outcome := record.state(at).recall(repeatable, self.get):
            if outcome.status == "interrupted" and not (world.stalls or world.faults):
                assert world.starter.get(at, self).is_gone or at not in world.starter
            return outcome
        asked = record.state(at).approval
        if "approved" in kind and not (asked and asked.is_good_for(kind)):
            asked = AskedApproval.of(f"{world.dice.getrandbits(64):x}", kind)
            record.update(at, record.state(at).asked(asked))
            record.commit()
        if kind != "read":
            before = record.state(at)
            record.update(at, before.starting(repeatable=repeatable))
            try:
                record.commit()
            except StoreError:
                record.update(at, before)
                return Outcome.skipped("its start could not be stored")
        world.starter[at] = self
        world.ran[at] += 1
        world.spent[asked and asked.id] += 1
        world.order += [at] * (not repeatable)
        value = f"{at} by {self.owner.pid}"
        world.values.setdefault(at, []).append(value)
        self.step()
        outcome = Outcome("ok", value, value)
        record.update(at, record.state(at).ended(StoredOutcome.of(outcome, lambda _: None)))
        with suppress(StoreError):
            record.commit()
        return outcome


def check(world):
    writes = [at for at, kind in enumerate(KINDS) if "write" in kind]
    assert all(world.ran[at] <= 1 for at in writes)
    assert all(times == 1 for id_, times in world.spent.items() if id_)
    told = {}
    for _, outcomes in world.answers:
        for at, outcome in enumerate(outcomes):
            if outcome.status == "ok":
                assert outcome.value in world.values[at]
            if outcome.status != "skipped" and not world.faults:
                assert told.setdefault(at, outcome) == outcome


def finish(world):
    """One more delivery, which nothing disturbs."""
    world.stalls, world.kills, world.kill_at, faults, world.faults = False, 0, None, world.faults, 0
    world.starter.clear()
    world.play(calls(*KINDS))
    world.faults = faults
    return [outcome.status for outcome in world.answers[-1][1]]


def test_an_owner_may_die_at_every_step():
    whole = World(0)
    whole.play(calls(*KINDS))
    assert whole.steps > 20
    for step in range(1, whole.steps + 1):
        world = World(step, kill_at=step)
        world.play(calls(*KINDS))
        assert finish(world).count("ok") >= len(KINDS) - 1
        check(world)


@pytest.mark.parametrize(
    "troubles",
    [
        {"stalls": False},
        {"stalls": False, "kills": 0.03},
        {"stalls": True, "kills": 0.02},
        {"stalls": True, "kills": 0.01, "faults": 0.1},
    ],
    ids=["at once", "kills", "kills and stalls", "kills, stalls and a failing store"],
)
def test_no_write_runs_twice_and_results_are_true(troubles):
    for seed in range(120):
        world = World(seed, **troubles)
        world.play(*[calls(*KINDS)] * 4)
        statuses = finish(world)
        check(world)
        assert set(statuses) <= {"ok", "interrupted"}, seed
        if troubles == {"stalls": False}:
            assert (len(world.answers), set(statuses)) == (5, {"ok"})
        if not troubles["stalls"]:
            assert world.order == sorted(world.order)


def test_of_two_batches_that_race_for_an_id_one_is_refused():
    for seed in range(50):
        world = World(seed, stalls=False)
        world.play(calls("write"), calls("read", "write"))
        assert sorted(each.was_refused for each in world.processes) == [False, True]
        ((batch, outcomes),) = world.answers
        assert len(outcomes) == len(batch) == world.ran.total()

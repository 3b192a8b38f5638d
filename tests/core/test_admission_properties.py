"""Drives admission and the arbiter through random batches, against the rules spelled out."""

from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from toolsched import Call, Hints, Tool
from toolsched.core.admission import Admission, Phase
from toolsched.core.arbiter import Arbiter
from toolsched.core.claims import ALL_BUT_NAMED, Reach
from toolsched.core.edges import Edges
from toolsched.core.graph import link_strictly
from toolsched.tools.toolbox import Toolbox

FILES = ["/x/a", "/x/b", "/x/d/e", "/y"]
PATHS = [*FILES, "/x", "/x/d"]
NAMES = ["crm", "mail"]
# A claim on a name touches that resource, and also a part of what any server may touch.
SHARED = [*PATHS, "crm/claimed", "mail/claimed"]
PLACES = [*SHARED, *NAMES]
REACHES = {"plain": PLACES, "served": SHARED, "crm": ["crm"], "mail": ["mail"]}


def claim(name):
    return lambda arguments: [Path(each) if each in PATHS else each for each in arguments[name]]


def body(reads=(), writes=()):
    raise AssertionError("the test plays the tools")


def served(name, reach):
    tool = Tool(fn=body, name=name)
    tool.reach = reach
    return tool


TOOLBOX = Toolbox(
    [
        Tool(fn=body, name="plain"),
        served("served", ALL_BUT_NAMED),
        served("crm", Reach.only("crm")),
        served("mail", Reach.only("mail")),
        Tool(fn=body, name="reader", reads=claim("reads"), hints=Hints(read_only=True)),
        Tool(fn=body, name="writer", reads=claim("reads"), writes=claim("writes")),
    ],
    read_only_tools=(),
    missing={},
)


@dataclass(eq=False)
class Step:
    """A call, with what it truly touches. Its hints and claims are true to that."""

    call: Call
    fails: bool
    reads: set
    writes: set
    is_barrier: bool
    is_confined: bool

    def conflicts_with(self, other):
        mine, theirs = self.reads | self.writes, other.reads | other.writes
        overlap = self.writes & theirs or other.writes & mine
        has_barrier = self.is_barrier or other.is_barrier
        return bool(overlap) or (has_barrier and not (self.is_confined or other.is_confined))


def covered(places):
    """The files under these places, and the places, as a folder is a resource too."""
    return {each for each in PLACES for place in places if f"{each}/".startswith(f"{place}/")}


@st.composite
def batches(draw):
    size = draw(st.integers(1, 12))
    ranks = draw(st.permutations(range(size)))  # dependencies point down in rank, so no cycle
    maybe, places = st.sampled_from([None, None, True, False]), st.sampled_from(PATHS + NAMES)
    steps = []
    for position, rank in enumerate(ranks):
        lower = [str(other) for other in range(size) if ranks[other] < rank]
        name = draw(st.sampled_from([*REACHES, "plain", "reader", "writer", "writer"]))
        arguments = {key: draw(st.lists(places, max_size=2)) for key in ("reads", "writes")}
        hints = Hints()
        if name in REACHES:
            destructive = draw(st.sampled_from([None, None, None, False, True]))
            hints = Hints(read_only=draw(maybe), idempotent=draw(maybe), destructive=destructive)
        call = Call(
            id=str(position),
            name=name,
            arguments=arguments,
            hints=hints,
            depends_on=draw(st.lists(st.sampled_from(lower), max_size=2)) if lower else [],
            stop_after=draw(st.integers(0, 11)) == 11,
        )
        overlaps = hints.read_only if hints.idempotent is None else hints.idempotent
        reach = set(PLACES if call.stop_after else REACHES.get(name, ()))
        writes_all = call.stop_after or (name in REACHES and (hints.destructive or not overlaps))
        reads = reach or covered(arguments["reads"])
        writes = covered(arguments["writes"]) if name == "writer" else set()
        is_confined = len(reach) == 1
        is_barrier = bool(writes_all) and not is_confined
        writes = reach if writes_all else writes
        steps.append(Step(call, draw(st.booleans()), reads, writes, is_barrier, is_confined))
    return steps


def in_serial_order(steps):
    placed = []
    while left := [step for step in steps if step not in placed]:
        ids = {step.call.id for step in placed}
        placed.append(next(step for step in left if ids.issuperset(step.call.depends_on)))
    return placed


def access_of(step):
    return TOOLBOX.traits(step.call).access(step.call.arguments)


def look(step, world):
    return {place: world[place] for place in step.reads | step.writes}


def change(step, seen, world):
    """A read-modify-write, so that any overlap or reordering leaves a trace."""
    world.update({place: (*seen[place], step.call.id) for place in step.writes})
    return ("error" if step.fails else "ok", seen)


def run_serially(steps):
    world, results, stopped = dict.fromkeys(PLACES, ()), {}, False
    for step in in_serial_order(steps):
        results[step] = ("skipped", None) if stopped else change(step, look(step, world), world)
        stopped = stopped or (step.call.stop_after and not step.fails)
    return results, world


class Batch:
    def __init__(self, steps, cap):
        self.steps, self.cap = steps, cap
        self.order = [steps[i] for i in link_strictly([step.call for step in steps]).order]
        self.admission = Admission(cap)
        self.unsubmitted = list(self.order)

    def at(self, *phases):
        return [step for step in self.order if self.admission.phase(step) in phases]


class Process:
    """Plays batches of one scope under one arbiter, choosing at random what happens next."""

    def __init__(self, batches, cap):
        self.batches = [Batch(steps, cap) for steps in batches]
        self.arbiter = Arbiter()
        self.world = dict.fromkeys(PLACES, ())
        self.waiting, self.granted, self.began = [], [], []
        self.running, self.lingering, self.results = {}, {}, {}

    def batch_of(self, step):
        return next(batch for batch in self.batches if step in batch.steps)

    def events(self):
        for batch in self.batches:
            yield from [(self.submit, step) for step in batch.unsubmitted[:1]] * 3
            yield from ((self.place, step) for step in batch.at(Phase.DUE))
            yield from ((self.enqueue, step) for step in batch.at(Phase.CLEARED))
            seated = (s for s in batch.at(Phase.SEATED) if s not in self.waiting + self.granted)
            yield from ((self.enter, step) for step in seated)
        yield from ((self.begin, step) for step in self.granted)
        yield from ((self.settle, step) for step in self.running)
        yield from ((self.time_out, step) for step in self.running)
        yield from ((self.release, step) for step in self.lingering)

    def submit(self, batch, step):
        batch.unsubmitted.remove(step)
        after = [batch.steps[int(id_)] for id_ in step.call.depends_on]
        has_claims = TOOLBOX.traits(step.call).has_claims
        self.carry_out(batch.admission.submit(step, None if has_claims else access_of(step), after))

    def place(self, batch, step):
        earlier = batch.order[: batch.order.index(step)]
        assert all(each in self.results for each in earlier if each.is_barrier)
        self.carry_out(batch.admission.place(step, access_of(step)))

    def enqueue(self, batch, step):
        self.carry_out(batch.admission.enqueue(step))

    def enter(self, batch, step):
        self.waiting.append(step)
        self.obey(self.arbiter.enter(step, access_of(step)))

    def begin(self, batch, step):
        self.granted.remove(step)
        assert batch.admission.begin(step)
        self.running[step] = look(step, self.world)
        self.began.append(step)

    def settle(self, batch, step):
        self.answer(step, change(step, self.running.pop(step), self.world))
        self.obey(self.arbiter.leave(step))
        if step.call.stop_after and not step.fails:
            self.carry_out(batch.admission.stop())
        self.carry_out(batch.admission.settle(step))

    def time_out(self, batch, step):
        """The result is given now, and the effect lands later."""
        if not step.fails:
            return self.settle(batch, step)
        self.lingering[step] = self.running.pop(step)
        self.answer(step, ("error", self.lingering[step]))
        return self.carry_out(batch.admission.settle(step))

    def release(self, batch, step):
        change(step, self.lingering.pop(step), self.world)
        self.obey(self.arbiter.leave(step))

    def answer(self, step, result):
        assert step not in self.results, "a call has two results"
        self.results[step] = result

    def carry_out(self, moves):
        for step in moves.skipped:
            assert step not in self.running
            self.answer(step, ("skipped", None))
        for step in moves.skipped:
            self.waiting = [each for each in self.waiting if each is not step]
            self.granted = [each for each in self.granted if each is not step]
            self.obey(self.arbiter.leave(step))

    def obey(self, ruling):
        for step, late in ruling.refused:
            assert step.conflicts_with(late)
            self.waiting.remove(step)
        for step in ruling.start:
            ahead = self.waiting[: self.waiting.index(step)]
            has_jumped = any(map(step.conflicts_with, ahead))
            assert not (has_jumped and (step.writes or step.is_barrier)), "only a read may overtake"
            self.waiting.remove(step)
            self.granted.append(step)
        for step, _ in ruling.refused:
            self.answer(step, ("skipped", None))
            self.carry_out(self.batch_of(step).admission.settle(step))

    def check(self):
        inside = [*self.granted, *self.running, *self.lingering]
        assert not any(one.conflicts_with(other) for one, other in combinations(inside, 2))
        for at, step in enumerate(self.waiting):
            assert any(map(step.conflicts_with, inside + self.waiting[:at])), "it waits for nothing"
            assert step.conflicts_with(self.arbiter.blocker(step)[0])
        for batch in self.batches:
            seated = len(batch.at(Phase.SEATED, Phase.RUNNING))
            assert seated == batch.cap if batch.at(Phase.QUEUED) else seated <= batch.cap
            for step in batch.at(Phase.BLOCKED, Phase.CLEARED, Phase.QUEUED, Phase.SEATED):
                needs = [batch.steps[int(id_)] for id_ in step.call.depends_on]
                needs += filter(step.conflicts_with, batch.order[: batch.order.index(step)])
                is_cleared = batch.admission.phase(step) is not Phase.BLOCKED
                assert is_cleared == all(each in self.results for each in needs)

    def play(self, random, interfere=lambda: None):
        while events := list(self.events()):
            event, step = random.choice(events)
            event(self.batch_of(step), step)
            self.check()
            interfere()
        assert not self.arbiter
        assert set(self.results) == {step for batch in self.batches for step in batch.steps}


randoms = st.integers().map(Random)


@settings(max_examples=200)
@given(batches(), st.integers(1, 4), randoms)
def test_any_schedule_ends_as_the_serial_one_and_leaves_no_call_waiting(steps, cap, random):
    process = Process([steps], cap)
    assert process.batches[0].order == in_serial_order(steps)
    process.play(random)
    assert (process.results, process.world) == run_serially(steps)


@settings(max_examples=100)
@given(st.lists(batches(), min_size=2, max_size=4), st.integers(1, 4), randoms)
def test_any_interleaving_of_batches_equals_some_serial_order(several, cap, random):
    process = Process(several, cap)
    process.play(random)
    world = dict.fromkeys(PLACES, ())
    for step in process.began:
        assert process.results[step] == change(step, look(step, world), world)
    assert world == process.world
    for batch in process.batches:
        ran = [step for step in batch.order if step in process.began]
        for first, second in combinations(ran, 2):
            if first.conflicts_with(second):
                assert process.began.index(first) < process.began.index(second)


@settings(max_examples=100)
@given(st.lists(batches(), min_size=1, max_size=3), st.integers(1, 4), randoms)
def test_every_call_has_one_result_however_a_batch_is_stopped_or_given_up_on(several, cap, random):
    process = Process(several, cap)

    def interfere():
        chance = random.random()
        if chance < 0.02:
            batch = random.choice(process.batches)
            process.carry_out(batch.admission.stop(lasting=chance < 0.01))
            assert not batch.at(*(phase for phase in Phase if phase < Phase.RUNNING))
        elif chance < 0.4 and process.lingering:
            process.obey(process.arbiter.overdue(next(iter(process.lingering))))

    process.play(random, interfere)


@settings(max_examples=100)
@given(batches())
def test_the_edges_that_people_see_are_true_and_imply_every_conflict(steps):
    edges, behind = Edges(), {}
    for step in steps:
        direct = edges.add(step, access_of(step))
        assert all(step.conflicts_with(other) for other in direct)
        implied = set(direct).union(*(behind[other] for other in direct))
        assert {other for other in behind if step.conflicts_with(other)} <= implied
        behind[step] = implied

"""Drives the state machine through random batches, and checks it against the rules spelled out."""

from dataclasses import dataclass
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from toolsched import Call, Hints, Tool
from toolsched.core.admission import Admission
from toolsched.core.edges import Edges
from toolsched.core.graph import link_strictly
from toolsched.tools.toolbox import Toolbox

FILES = ["/x/a", "/x/b", "/x/d/e", "/y"]
PLACES = [*FILES, "/x", "/x/d"]


def claim(name):
    return lambda arguments: map(Path, arguments[name])


def body(reads=(), writes=()):
    raise AssertionError("the test plays the tools")


TOOLBOX = Toolbox(
    [
        Tool(fn=body, name="plain"),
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

    def conflicts_with(self, other):
        mine, theirs = self.reads | self.writes, other.reads | other.writes
        overlap = self.writes & theirs or other.writes & mine
        return bool(overlap) or self.is_barrier or other.is_barrier


def covered(places):
    """The files under these places, and the places, as a folder is a resource too."""
    return {each for each in PLACES for place in places if f"{each}/".startswith(f"{place}/")}


@st.composite
def batches(draw):
    size = draw(st.integers(1, 12))
    ranks = draw(st.permutations(range(size)))  # dependencies point down in rank, so no cycle
    maybe, places = st.sampled_from([None, None, True, False]), st.sampled_from(PLACES)
    steps = []
    for position, rank in enumerate(ranks):
        lower = [str(other) for other in range(size) if ranks[other] < rank]
        name = draw(st.sampled_from(["plain", "plain", "reader", "writer", "writer"]))
        arguments = {key: draw(st.lists(places, max_size=2)) for key in ("reads", "writes")}
        hints = Hints()
        if name == "plain":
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
        is_barrier = call.stop_after or (name == "plain" and (hints.destructive or not overlaps))
        reads = set(PLACES) if name == "plain" else covered(arguments["reads"])
        writes = covered(arguments["writes"]) if name == "writer" else set()
        if is_barrier:
            reads = writes = set(PLACES)
        steps.append(Step(call, draw(st.booleans()), reads, writes, bool(is_barrier)))
    return steps


def in_serial_order(steps):
    placed = []
    while left := [step for step in steps if step not in placed]:
        ids = {step.call.id for step in placed}
        placed.append(next(step for step in left if ids.issuperset(step.call.depends_on)))
    return placed


def access_of(step):
    return TOOLBOX.conduct(step.call).access(step.call.arguments)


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


class Host:
    """Plays the batch, choosing at random what happens next."""

    def __init__(self, steps, cap):
        self.steps, self.cap = steps, cap
        self.order = [steps[i] for i in link_strictly([step.call for step in steps]).order]
        self.admission = Admission(cap)
        self.world = dict.fromkeys(PLACES, ())
        self.unsubmitted = list(self.order)
        self.cleared, self.queued, self.lingering = [], [], []
        self.running, self.results = {}, {}

    def events(self):
        yield from [(self.submit, step) for step in self.unsubmitted[:1]] * 3
        yield from ((self.approve, step) for step in self.cleared)
        yield from ((self.settle, step) for step in self.running)
        yield from ((self.time_out, step) for step in self.running)
        yield from ((self.release, step) for step, _ in self.lingering)

    def submit(self, step):
        self.unsubmitted.remove(step)
        after = [self.steps[int(id_)] for id_ in step.call.depends_on]
        return self.admission.submit(step, access_of(step), after)

    def approve(self, step):
        self.cleared.remove(step)
        self.queued.append(step)
        return self.admission.approve(step)

    def settle(self, step):
        self.answer(step, change(step, self.running.pop(step), self.world))
        stop = "stopped" if step.call.stop_after and not step.fails else None
        return self.admission.settle(step, stop=stop)

    def time_out(self, step):
        """The result is given now, and the effect lands later."""
        if not step.fails:
            return self.settle(step)
        seen = self.running.pop(step)
        self.answer(step, ("error", seen))
        self.lingering.append((step, seen))
        return self.admission.settle(step, lingers=True)

    def release(self, step):
        change(step, dict(self.lingering)[step], self.world)
        self.lingering = [each for each in self.lingering if each[0] is not step]
        return self.admission.release(step)

    def answer(self, step, result):
        assert step not in self.results, "a call has two results"
        self.results[step] = result

    def carry_out(self, moves):
        self.cleared += moves.cleared
        for step, _ in moves.skip:
            assert step not in self.running
            self.answer(step, ("skipped", None))
        for step in moves.start:
            assert step is min(set(self.queued) - set(self.results), key=self.order.index)
            self.queued.remove(step)
            self.running[step] = look(step, self.world)
        self.cleared = [step for step in self.cleared if step not in self.results]
        self.queued = [step for step in self.queued if step not in self.results]

    def is_admissible(self, step):
        live = {step for step, _ in self.lingering}
        earlier = self.order[: self.order.index(step)]
        return all(
            self.steps[int(id_)] in self.results for id_ in step.call.depends_on
        ) and not any(
            step.conflicts_with(other) and (other in live or other not in self.results)
            for other in earlier
        )

    def check(self):
        assert len(self.running) <= self.cap
        assert not self.queued or len(self.running) == self.cap, "a slot is free, and a call waits"
        for step in set(self.order) - set(self.unsubmitted) - set(self.results):
            is_let_in = step in (*self.cleared, *self.queued, *self.running)
            assert is_let_in == self.is_admissible(step)

    def play(self, data, interfere=lambda: None):
        while events := list(self.events()):
            event, step = data.draw(st.sampled_from(events))
            self.carry_out(event(step))
            self.check()
            interfere()


@settings(max_examples=250)
@given(batches(), st.integers(1, 4), st.data())
def test_any_schedule_ends_as_the_serial_one_and_leaves_no_call_waiting(steps, cap, data):
    host = Host(steps, cap)
    assert host.order == in_serial_order(steps)
    host.play(data)
    assert (host.results, host.world) == run_serially(steps)


@settings(max_examples=100)
@given(batches(), st.integers(1, 4), st.data())
def test_every_call_has_one_result_however_a_batch_is_stopped_or_given_up_on(steps, cap, data):
    host = Host(steps, cap)

    def interfere():
        chance = data.draw(st.integers(0, 15))
        if chance == 15:
            host.carry_out(host.admission.stop("cancelled"))
            assert not host.cleared + host.queued
        elif chance > 8 and host.lingering:
            late, _ = host.lingering[0]
            moves = host.admission.overdue(late, "overdue")
            assert all(step.conflicts_with(late) for step, _ in moves.skip)
            host.carry_out(moves)

    host.play(data, interfere)
    assert set(host.results) == set(steps)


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

"""One turn at a time. Each contestant has a process of its own, and they take turns."""

import asyncio
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from statistics import median

from benchmarks.bench_server import SPAWN, fresh_server, in_a_fresh_process, until_idle
from benchmarks.contestants import (
    CONTESTANTS,
    DEFAULTS,
    IN_PROCESS,
    ON_PREFECT,
    OURS,
    PLAYERS,
    UNLEASED,
    UNRECORDED,
)
from benchmarks.report import Table, Target
from benchmarks.workloads import WORKLOADS, world
from toolsched import Call, Scheduler, backends

_OFF_PREFECT = (IN_PROCESS, UNRECORDED, "LangGraph")
_CLOSE_TO_A_TARGET = list(product([DEFAULTS, UNLEASED], ["W2 open", "W3 open"]))
_runner = asyncio.Runner()


@dataclass
class Score:
    walls: list[float] = field(default_factory=list)
    cpus: list[float] = field(default_factory=list)
    faults: set[str] = field(default_factory=set)

    @property
    def ms(self):
        return median(self.walls) * 1000

    @property
    def cpu_ms(self):
        return median(self.cpus) * 1000


@cache
def _turn(contestant, workload):
    return PLAYERS[contestant](WORKLOADS[workload])


def _play(contestant, workload):
    turn = _turn(contestant, workload)
    world.__init__()
    cpu = time.process_time()
    wall = _runner.run(turn())
    backends.flush()  # sending them counts as CPU, but nobody waits for it
    return wall, time.process_time() - cpu, world.faults(WORKLOADS[workload])


@contextmanager
def racing(contestants):
    """A function that plays one turn, and the `Score`s that it fills, by contestant and work."""
    scores = defaultdict(Score)

    def play(who, what):
        wall, cpu, faults = workers[who].submit(_play, who, what).result()
        scores[who, what].walls.append(wall)
        scores[who, what].cpus.append(cpu)
        scores[who, what].faults.update(faults)

    with ExitStack() as stack:
        workers = {who: stack.enter_context(ProcessPoolExecutor(1, SPAWN)) for who in contestants}
        # Imports and connections are not timed.
        for warming in [worker.submit(_play, who, "W3") for who, worker in workers.items()]:
            warming.result()
        yield play, scores


def _race(server, options):
    with racing(CONTESTANTS) as (play, scores):
        everything = list(product(CONTESTANTS, WORKLOADS))
        again = everything if options.thorough else _CLOSE_TO_A_TARGET
        for who, what in everything + again * (options.rounds - 1):
            if who not in _OFF_PREFECT:  # an open run has a pause of its own
                until_idle(server, pause=0 if WORKLOADS[what].in_open_run else 1)
            play(who, what)
        until_idle(server)
        for _ in range(5 * options.rounds):  # these take milliseconds, and are close
            for who in _OFF_PREFECT:
                play(who, "W1")
    return scores


async def _one_call_batches(rounds):
    """Seconds for one batch of 30 writes and for 30 of one, and whether all kept their order."""
    order, times = [], {"one": [], "thirty": []}

    async def note(n: int):
        order.append(n)
        await asyncio.sleep(0.01)

    scheduler = Scheduler([note])
    calls = [Call(id=str(n), name="note", arguments={"n": n}) for n in range(30)]
    for _ in range(rounds):
        for kind, batches in {"one": [calls], "thirty": [[call] for call in calls]}.items():
            async with scheduler.open() as run:
                await asyncio.sleep(1.5)  # for the server to record the last round
                began = time.perf_counter()
                await asyncio.gather(*map(run.execute, batches))
                times[kind].append(time.perf_counter() - began)
    return median(times["one"]), median(times["thirty"]), order == [*range(30)] * 2 * rounds


def report(options):
    with fresh_server() as server:
        scores = _race(server, options)
        one, thirty, is_in_order = in_a_fresh_process(_one_call_batches, options.rounds)
    rows = [["Critical path", *(f"{each.critical_path:,}" for each in WORKLOADS.values()), ""]]
    for who in CONTESTANTS:
        faults = sorted({fault for what in WORKLOADS for fault in scores[who, what].faults})
        cells = (f"{scores[who, what].ms:,.0f}" for what in WORKLOADS)
        rows.append([who, *cells, f"No: {', '.join(faults)}" if faults else "Yes"])
    yield Table(["Median ms", *WORKLOADS, "Safe?"], rows)
    if options.chart:
        from benchmarks import chart

        chart.draw(scores, options.chart)
    yield from _targets(scores)
    yield Target("30 one-call batches against one of 30: time", thirty / one, "at most", 2)
    yield Target("30 one-call batches: out of order", not is_in_order, "at most", 0)


def _targets(scores):
    def lead(what, peers):
        return min(scores[who, what].ms for who in peers) / scores[DEFAULTS, what].ms

    faults = sum(len(scores[who, what].faults) for who in OURS for what in WORKLOADS)
    yield Target("Unsafe turns of toolsched", faults, "at most", 0)
    for what, limit in {"W1": 4, "W3": 1.25, "W4": 1.25}.items():
        ratio = lead(what, [ON_PREFECT])
        yield Target(f"{what}: times faster than {ON_PREFECT}", ratio, "at least", limit)
    per_call = scores[DEFAULTS, "W1"].cpu_ms / len(WORKLOADS["W1"].calls)
    yield Target("W1: client CPU a call, in ms", per_call, "at most", 7)
    for who, limit in {DEFAULTS: 1.10, UNLEASED: 1.05}.items():
        for what in ("W2 open", "W3 open"):
            ratio = scores[who, what].ms / WORKLOADS[what].critical_path
            yield Target(f"{what}, {who}: times the critical path", ratio, "at most", limit)
    ratio = scores[IN_PROCESS, "W1"].ms / scores[UNRECORDED, "W1"].ms
    yield Target(f"W1 in process: times as long as {UNRECORDED}", ratio, "at most", 1)
    peers = [who for who in CONTESTANTS if who not in OURS]
    orderly = [who for who in peers if not scores[who, "W4"].faults]
    yield Target("Claims: times faster than any safe peer", lead("Claims", orderly), "at least", 6)
    yield Target("Stream: times sooner than any peer", lead("Stream", peers), "at least", 1.4)

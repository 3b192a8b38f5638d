"""What two features add to the client's CPU on W1, where the calls themselves do nothing."""

import cProfile
import operator
import pstats
import time
from pathlib import Path
from statistics import median

import toolsched
from benchmarks.bench_server import fresh_home, fresh_server, in_a_fresh_process
from benchmarks.contestants import CONTESTANTS, DEFAULTS, IN_PROCESS, WITHOUT_VALUES
from benchmarks.race import racing
from benchmarks.report import Table, Target
from benchmarks.workloads import WORKLOADS

_EVENTS = Path(toolsched.__file__).with_name("events")


def of_values(options):
    """Showing each call's arguments and result in the UI."""
    pair = DEFAULTS, WITHOUT_VALUES
    with fresh_server(), racing(pair) as (play, scores):
        for who in pair * 5 * options.rounds:
            play(who, "W1")
    rows = [[who, f"{scores[who, 'W1'].cpu_ms:.0f}"] for who in pair]
    yield Table(["W1", "Median ms of client CPU"], rows)
    # Round by round, since the cores' speed drifts by more than values cost.
    ratio = median(map(operator.truediv, *(scores[who, "W1"].cpus for who in pair)))
    yield Target("W1: client CPU that showing values adds, in %", 100 * (ratio - 1), "at most", 15)


def of_events(options):
    """Events, with nobody listening and no OpenTelemetry SDK.

    They cannot be turned off, so a profile tells their share: all that is called in
    toolsched/events, with whatever that calls, over the rest of the turn. Two things err on the
    high side: the rest is smallest in process, and a profiler slows short functions most.
    """
    with fresh_home():
        added = 100 * median(in_a_fresh_process(_shares_of_events, 5 * options.rounds))
    yield Table(["W1 in process", "% of CPU added"], [["Events that nobody hears", f"{added:.1f}"]])
    yield Target("W1: CPU that events add with nobody listening, in %", added, "at most", 5)


async def _shares_of_events(rounds):
    turn, shares = CONTESTANTS[IN_PROCESS](WORKLOADS["W1"]), []
    await turn()
    for _ in range(rounds):
        with cProfile.Profile(time.thread_time) as profile:
            await turn()
        stats = pstats.Stats(profile)
        events = sum(
            with_callees
            for function, (*_, callers) in stats.stats.items()
            if _is_of_events(function)
            for caller, (*_, with_callees) in callers.items()
            if not _is_of_events(caller)
        )
        assert events, f"the profile has no call into {_EVENTS}"
        shares.append(events / (stats.total_tt - events))
    return shares


def _is_of_events(function):
    file, _line, _name = function
    return Path(file).is_relative_to(_EVENTS)

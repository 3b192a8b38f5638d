"""`make bench`: prints the tables of docs/performance.md, and then the targets, met and missed."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal

import cyclopts

from benchmarks import conversations, gateway, idle, overhead, race, scale, startup
from benchmarks.bench_server import SPAWN
from benchmarks.report import Options, Table, Target, findings_of

_TIMED = {
    "conversations": conversations.on_sqlite,
    "many": conversations.ten_times_as_many,
    "postgres": conversations.on_postgres,
    "race": race.report,
    "gateway": gateway.times,
    "scale": scale.report,
    "startup": startup.report,
}
# These count requests, CPU or memory, so they run side by side once the others have ended.
_UNTIMED = {
    "idle": idle.report,
    "values": overhead.of_values,
    "events": overhead.of_events,
    "gateway-memory": gateway.memory,
}
_SMALL = {"rounds": 1, "conversations": 2, "calls": 50, "idle_seconds": 5}


def main(
    *parts: Literal[*_TIMED, *_UNTIMED],
    rounds: int | None = None,
    small: bool = False,
    thorough: bool = False,
    chart: Path | None = None,
) -> int:
    """Measure toolsched against its peers and its targets. Exits with 1 if a part breaks.

    Args:
        parts: What to measure; by default, all.
        rounds: How often a short measure is repeated; 3 by default.
        small: Use tiny sizes, to see that the benchmark works. Its figures then mean nothing.
        thorough: Add what takes long and decides no target: the records of 500 conversations, 500
            in process, Pydantic AI on PostgreSQL, 10,000 calls on Prefect, all rounds of the race.
        chart: Where to save a chart of the race, as `.svg` or `.png`.
    """
    sizes = (_SMALL if small else {}) | ({"rounds": rounds} if rounds else {})
    options = Options(**sizes, thorough=thorough, chart=chart)
    targets, broken = [], []
    for part, findings in _run(parts or [*_TIMED, *_UNTIMED], options):
        tables = [each for each in findings if isinstance(each, Table)]
        print(f"## {part}", *tables, "", sep="\n\n", end="", flush=True)
        targets += [each for each in findings if isinstance(each, Target)]
        broken += [] if findings else [part]

    for heading, is_met in {"Targets met": True, "Targets missed": False}.items():
        rows = [each.row for each in targets if each.is_met == is_met]
        table = Table(["Measure", "Result", "Target"], rows) if rows else "None."
        print(f"## {heading}\n\n{table}\n")
    if broken:
        print(f"These parts broke, and their targets are in neither list: {', '.join(broken)}")
    return int(bool(broken))


def _run(parts, options):
    """Each part's name and findings, as they come."""
    for part in (each for each in parts if each in _TIMED):
        yield part, findings_of(part, _TIMED[part], options)
    with ProcessPoolExecutor(len(_UNTIMED), SPAWN) as pool:
        begun = {
            part: pool.submit(findings_of, part, _UNTIMED[part], options)
            for part in parts
            if part in _UNTIMED
        }
        for part, findings in begun.items():
            yield part, findings.result()


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))

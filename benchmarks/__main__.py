"""`make bench`: prints the tables of docs/performance.md, and then the targets, met and missed."""

import sys
import time
import traceback
from pathlib import Path
from typing import Literal

import cyclopts

from benchmarks import conversations, gateway, idle, overhead, race, scale, startup
from benchmarks.report import Options, Table, Target

PARTS = {
    "conversations": conversations.on_sqlite,
    "many": conversations.ten_times_as_many,
    "postgres": conversations.on_postgres,
    "idle": idle.report,
    "race": race.report,
    "values": overhead.of_values,
    "events": overhead.of_events,
    "gateway": gateway.report,
    "scale": scale.report,
    "startup": startup.report,
}
_SMALL = {"rounds": 1, "conversations": 2, "calls": 50, "idle_seconds": 5}


def main(
    *parts: Literal[*PARTS],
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
        thorough: Also wait for the records of 500 conversations, run 10,000 calls on Prefect, and
            let the peers play every round of the race.
        chart: Where to save a chart of the race, as `.svg` or `.png`.
    """
    sizes = (_SMALL if small else {}) | ({"rounds": rounds} if rounds else {})
    options = Options(**sizes, thorough=thorough, chart=chart)
    targets, broken = [], []
    for part in parts or PARTS:
        began = time.monotonic()
        print(f"## {part}\n", flush=True)
        try:
            for found in PARTS[part](options):
                if isinstance(found, Target):
                    targets.append(found)
                else:
                    print(found, end="\n\n", flush=True)
        except Exception:  # the other parts are still worth having
            traceback.print_exc()
            broken.append(part)
        print(f"{part} took {time.monotonic() - began:.0f} s", file=sys.stderr)

    for heading, is_met in {"Targets met": True, "Targets missed": False}.items():
        rows = [each.row for each in targets if each.is_met == is_met]
        table = Table(["Measure", "Result", "Target"], rows) if rows else "None."
        print(f"## {heading}\n\n{table}\n")
    if broken:
        print(f"These parts broke, and their targets are in neither list: {', '.join(broken)}")
    return int(bool(broken))


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))

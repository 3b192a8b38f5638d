"""How long a fresh process takes to import toolsched, and to plan a message."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.report import Table, Target

_EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BASELINE = "from prefect import flow"
COMMANDS = {
    BASELINE: ["-c", BASELINE],
    "import toolsched": ["-c", "import toolsched"],
    "toolsched plan": ["-m", "toolsched", "plan", "message.json", "--tools", "file_tools.py"],
}


def _time(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=_EXAMPLES, capture_output=True, check=True)
    return time.perf_counter() - start


def report(options):
    """The interpreter's own start is included."""
    rounds = [[*map(_time, COMMANDS.values())] for _ in range(options.rounds)]
    seconds = dict(zip(COMMANDS, map(median, zip(*rounds, strict=True)), strict=True))
    rows = [[f"`{command}`", f"{1000 * each:,.0f}"] for command, each in seconds.items()]
    yield Table(["In a fresh process", "Median ms"], rows)
    for command, limit in {"import toolsched": 0.25, "toolsched plan": 0.5}.items():
        share = seconds[command] / seconds[BASELINE]
        yield Target(f"`{command}`: share of `{BASELINE}`", share, "under", limit)

"""How long a fresh process takes to import toolsched, and to plan a message."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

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


def measure(rounds):
    """Median seconds by command, the interpreter's own start included."""
    times = [[_time(arguments) for arguments in COMMANDS.values()] for _ in range(rounds)]
    return dict(zip(COMMANDS, map(median, zip(*times, strict=True)), strict=True))

"""The turns that every contestant answers, and the tools, which notice what is unsafe."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    title: str
    calls: list[tuple[str, dict]]
    critical_path: float  # in ms
    cap: int = 100
    in_open_run: bool = False  # timed inside a flow run that is already open
    gap: float = 0  # seconds that the model takes to write each call


def _reads(count, ms=200):
    return [("read", {"n": n, "ms": ms}) for n in range(count)]


def _edits(files, ms):
    return [("edit", {"path": f"{file}.txt", "n": n, "ms": ms}) for n, file in enumerate(files)]


# Each call has arguments of its own, or Prefect's default cache would merge them.
_W3 = [*_reads(6), ("write", {"ms": 200}), *_reads(12)[6:]]
WORKLOADS = {
    "W1": Workload("100 no-op calls", _reads(100, ms=0), 0),
    "W2": Workload("15 reads, cap 10", _reads(15), 400, cap=10),
    "W3": Workload("6 reads, a write, 6 reads", _W3, 600),
    "W4": Workload("10 edits of one file", _edits([0] * 10, 50), 500),
    "W2 open": Workload("W2 in an open run", _reads(15), 400, cap=10, in_open_run=True),
    "W3 open": Workload("W3 in an open run", _W3, 600, in_open_run=True),
    "Claims": Workload("10 edits of 10 files", _edits(range(10), 200), 200, in_open_run=True),
    "Stream": Workload(
        "8 reads, streamed",
        [("read", {"n": n, "ms": 900 - 100 * n}) for n in range(8)],
        1000,
        in_open_run=True,
        gap=0.1,
    ),
}


@dataclass
class World:
    """What the tools act on."""

    files: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    spans: list[tuple[str, float, float]] = field(default_factory=list)

    def faults(self, workload):
        """What went wrong in a turn, in words."""
        found = []
        if len(self.spans) != len(workload.calls):
            found.append("drops calls")
        edits = sum(name == "edit" for name, _ in workload.calls)
        if lost := edits - sum(map(len, self.files.values())):
            found.append(f"loses {lost} of {edits} edits")
        for name, start, end in self.spans:
            if name == "write" and sum(a < end and start < b for _, a, b in self.spans) > 1:
                found.append("reads during a write")
        running = (sum(a <= now < b for _, a, b in self.spans) for _, now, _ in self.spans)
        if max(running, default=0) > workload.cap:
            found.append("ignores the cap")
        return found


world = World()


async def _work(name, ms):
    start = time.perf_counter()
    await asyncio.sleep(ms / 1000)
    world.spans.append((name, start, time.perf_counter()))


async def read(n: int, ms: int) -> str:
    """Take some time, and change nothing."""
    await _work("read", ms)
    return "ok"


async def write(ms: int) -> str:
    """Take some time, during which nothing else may run."""
    await _work("write", ms)
    return "ok"


async def edit(path: str, n: int, ms: int) -> str:
    """Read a file, take some time, and write it back with one more line."""
    lines = world.files[path]
    await _work("edit", ms)
    world.files[path] = [*lines, n]
    return "ok"

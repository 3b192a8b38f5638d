"""10,000 calls against 1,000: time and memory, planned and run."""

import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import psutil

from benchmarks.bench_server import SPAWN, fresh_home, fresh_server, until_idle
from benchmarks.report import Table, Target
from toolsched import Call, Scheduler, tool
from toolsched.threads import start_thread

SHAPES = {
    "Wide": lambda n: Call(id=str(n), name="look"),
    "Chained": lambda n: Call(id=str(n), name="look", depends_on=[str(n - 1)] if n else []),
    "Alternating": lambda n: Call(id=str(n), name="change" if n % 2 else "look"),
}


@tool(read_only=True)
async def look():
    return "ok"


async def change():
    return "ok"


def _batch(shape, size):
    return [SHAPES[shape](n) for n in range(size)]


def _plan(shape, sizes):
    """The sizes take turns, and a turn plans as many calls at each, so both meet the same noise."""
    scheduler = Scheduler([look, change])
    batches = {size: _batch(shape, size) for size in sizes}
    times = {size: [] for size in sizes}
    for size in sizes * 5:
        repeats = max(sizes) // size
        start = time.perf_counter()
        for _ in range(repeats):
            scheduler.schedule(batches[size])
        times[size].append((time.perf_counter() - start) / repeats)
    return [(median(times[size]), _peak(scheduler, batches[size])) for size in sizes]


def _peak(scheduler, calls):
    tracemalloc.start()
    scheduler.schedule(calls)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _run(shape, size, backend):
    scheduler = Scheduler([look, change], backend=backend)
    calls, me = _batch(shape, size), psutil.Process()
    scheduler.execute(calls[:2])
    before = peak = me.memory_info().rss
    start = time.perf_counter()
    running = start_thread(lambda: (scheduler.execute(calls), time.perf_counter()))
    while not running.done():
        peak = max(peak, me.memory_info().rss)
        time.sleep(0.05)
    results, end = running.result()
    assert [result.status for result in results] == ["ok"] * size
    return end - start, peak - before


def _fresh(work, *arguments):
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(work, *arguments).result()


def _on_prefect(shape, sizes):
    # The server goes first, or it would spend minutes on recording the large run.
    with ProcessPoolExecutor(1, SPAWN) as last, fresh_server() as server:
        until_idle(server)
        small = _fresh(_run, shape, sizes[0], "prefect")
        until_idle(server)
        return [small, last.submit(_run, shape, sizes[1], "prefect").result()]


def report(options):
    """Each figure is from a process of its own."""
    sizes, found = (options.calls, 10 * options.calls), {}
    for shape in SHAPES:
        with fresh_home():
            found[f"{shape}, planned"] = _fresh(_plan, shape, sizes)
            found[f"{shape}, run in process"] = [_fresh(_run, shape, n, "inprocess") for n in sizes]
        if options.thorough:
            found[f"{shape}, run on Prefect"] = _on_prefect(shape, sizes)
    rows = [[what, *(_cell(*each) for each in pair)] for what, pair in found.items()]
    yield Table(["Batch of no-op calls", *(f"{size:,} calls" for size in sizes)], rows)
    for index, cost in enumerate(["time", "memory"]):
        worst = max(large[index] / max(small[index], 1e-9) for small, large in found.values())
        yield Target(f"Ten times the calls: worst ratio of {cost}", worst, "at most", 12)


def _cell(seconds, size):
    return f"{1000 * seconds:,.0f} ms, {size / 1e6:.1f} MB"

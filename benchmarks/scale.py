"""10,000 calls against 1,000: time and memory, planned and run."""

import multiprocessing
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import psutil

from toolsched import Call, Scheduler, tool
from toolsched.threads import start_thread

SIZES = (1_000, 10_000)
SHAPES = {
    "wide": lambda n: Call(id=str(n), name="look"),
    "chained": lambda n: Call(id=str(n), name="look", depends_on=[str(n - 1)] if n else []),
    "alternating": lambda n: Call(id=str(n), name="change" if n % 2 else "look"),
}


@tool(read_only=True)
async def look():
    return "ok"


async def change():
    return "ok"


def _batch(shape, size):
    return [SHAPES[shape](n) for n in range(size)]


def _plan(shape):
    """The sizes take turns, and a turn plans as many calls at each, so both meet the same noise."""
    scheduler = Scheduler([look, change])
    batches = {size: _batch(shape, size) for size in SIZES}
    times = {size: [] for size in SIZES}
    for size in SIZES * 7:
        repeats = max(SIZES) // size
        start = time.perf_counter()
        for _ in range(repeats):
            scheduler.schedule(batches[size])
        times[size].append((time.perf_counter() - start) / repeats)
    return [(median(times[size]), _peak(scheduler, batches[size])) for size in SIZES]


def _peak(scheduler, calls):
    tracemalloc.start()
    scheduler.schedule(calls)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _run(shape, size):
    scheduler, calls, me = Scheduler([look, change]), _batch(shape, size), psutil.Process()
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


def measure():
    """Seconds and bytes at each of `SIZES`, by shape and step. Each has a process of its own."""
    from benchmarks.bench_server import fresh_server, until_idle  # not for those processes to load

    found = {}
    context = multiprocessing.get_context("spawn")
    for shape in SHAPES:
        # The server goes first, or it would spend minutes on recording the large run.
        with (
            ProcessPoolExecutor(1, context, max_tasks_per_child=1) as small,
            ProcessPoolExecutor(1, context) as large,
            fresh_server() as server,
        ):
            until_idle(server)
            found[shape, "planned"] = small.submit(_plan, shape).result()
            found[shape, "run"] = [small.submit(_run, shape, SIZES[0]).result()]
            until_idle(server)
            found[shape, "run"].append(large.submit(_run, shape, SIZES[1]).result())
    return found

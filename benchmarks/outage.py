"""Stops a stock Prefect server under steady turns, starts it again, and audits what it shows."""

import asyncio
import os
import sys
import threading
import time
import uuid
from collections import Counter, defaultdict
from datetime import datetime
from statistics import median

import cyclopts
import psutil

from benchmarks.bench_server import fresh_home
from tests.support.postgres import free_port, stock_prefect
from tests.support.prefect_api import Api
from tests.support.waiting import eventually

_UP_SECONDS = 20
_CALL_SECONDS = 0.05
_TOOLS = ["look", "look", "change"]
_PAGE = 200
_QUIET_SECONDS = 30


async def look() -> None:
    await asyncio.sleep(_CALL_SECONDS)


async def change() -> None:
    await asyncio.sleep(_CALL_SECONDS)


class Service(threading.Thread):
    """Takes turns at a steady rate, each a request of its own, and files them by `phase`."""

    def __init__(self, per_second, with_batch_id):
        super().__init__()
        self.phase = "before"
        self.seconds, self.memory = defaultdict(list), defaultdict(list)
        self.spans, self.failed = {}, 0  # when each turn began and ended, by its id
        self._interval, self._with_batch_id = 1 / per_second, with_batch_id

    def run(self):
        asyncio.run(self._serve())

    async def _serve(self):
        from toolsched import Scheduler, tool

        async with (
            Scheduler([tool(look, read_only=True), change], leases=False) as scheduler,
            asyncio.TaskGroup() as turns,
        ):
            while phase := self.phase:
                turns.create_task(self._turn(scheduler, phase))
                self.memory[phase].append(psutil.Process().memory_info().rss)
                await asyncio.sleep(self._interval)

    async def _turn(self, scheduler, phase):
        id_, began = uuid.uuid4().hex, time.time()
        calls = [{"id": f"{id_}-{n}", "name": name} for n, name in enumerate(_TOOLS)]
        batch_id = id_ if self._with_batch_id else None
        try:
            results = await scheduler.aexecute(calls, scope=id_, batch_id=batch_id)
        except Exception:
            self.failed += 1
            return
        self.failed += any(result.status != "ok" for result in results)
        self.spans[id_] = began, time.time()
        self.seconds[phase].append(time.time() - began)


def _until_quiet(api, expected):
    """Seconds until the server had all task runs, or else had stopped gaining any."""
    began = changed = time.monotonic()
    count = 0
    while count < expected and time.monotonic() - changed < _QUIET_SECONDS:
        time.sleep(1)
        if (now := api.ask("POST", "/task_runs/count", {})) != count:
            count, changed = now, time.monotonic()
    return changed - began


def _all(api, kind):
    rows = []
    while page := api.ask("POST", f"/{kind}/filter", {"offset": len(rows), "limit": _PAGE}):
        rows += page
    return rows


def _audit(api, spans):
    ended = {run["id"] for run in _all(api, "flow_runs") if run["state_name"] == "Completed"}
    shown, mistimed = Counter(), 0
    for task in _all(api, "task_runs"):
        turn = task["name"].split()[1].partition("-")[0]
        if turn in spans and task["state_name"] == "Completed" and task["flow_run_id"] in ended:
            times = [datetime.fromisoformat(task[key]) for key in ("start_time", "end_time")]
            mistimed += not spans[turn][0] <= times[0].timestamp() <= spans[turn][1]
            mistimed += not spans[turn][0] <= times[1].timestamp() <= spans[turn][1]
            shown[turn] += 1
    return {
        "runs missing or not ended": len(spans) - len(shown),
        "flow runs too many": max(0, len(ended) - len(spans)),
        "task runs missing": len(_TOOLS) * len(spans) - shown.total(),
        "times outside their turn": mistimed,
    }


def main(*, seconds: float = 300, per_second: float = 5, batch_id: bool = False) -> int:
    """Report turns that failed and records that are missing. Exits with 1 unless all are 0.

    Args:
        seconds: How long the server stays stopped.
        per_second: Turns, each of two reads and a write of 50 ms, with leases=False.
        batch_id: Give each turn one.
    """
    service = Service(per_second, batch_id)
    with fresh_home() as home:
        (home / "stock").mkdir()
        place = {"home": str(home / "stock"), "port": free_port()}
        try:
            with stock_prefect(**place) as api_url:
                os.environ["PREFECT_API_URL"] = api_url
                service.start()
                eventually(lambda: service.spans or service.failed, timeout=180)
                time.sleep(_UP_SECONDS)
                service.phase = "stopped"
            time.sleep(seconds)
            with stock_prefect(**place), Api(api_url) as api:
                service.phase = "after"
                time.sleep(_UP_SECONDS)
                caught_up = _UP_SECONDS + _until_quiet(api, len(_TOOLS) * len(service.spans))
                service.phase = None
                service.join()
                _until_quiet(api, len(_TOOLS) * len(service.spans))
                faults = {"turns failed": service.failed} | _audit(api, service.spans)
        finally:
            service.phase = None
    print("| Server | Turns | Median, ms | Slowest, ms | Peak memory, MB |")
    print("|---|--:|--:|--:|--:|")
    for phase, taken in service.seconds.items():
        times = f"{1000 * median(taken):.0f} | {1000 * max(taken):.0f}"
        print(f"| {phase} | {len(taken):,} | {times} | {max(service.memory[phase]) / 1e6:.0f} |")
    print(f"\nThe server had caught up within {caught_up:.0f} s of its return.")
    print(", ".join(f"{what}: {count}" for what, count in faults.items()))
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))

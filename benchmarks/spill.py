"""What one huge result costs: `python -m benchmarks.spill`. Prints a Markdown table.

It starts a Prefect server and moto's S3 server of its own, and runs each store in a new process.
"""

import os
import resource
import sqlite3
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import cyclopts
import psutil

from benchmarks.bench_server import SPAWN, fresh_server
from tests.support.s3 import metered, moto_server
from toolsched import Call, Scheduler, SpillPolicy, backends, tool
from toolsched.localserver import control
from toolsched.settings import load_settings
from toolsched.values.text import size_text

_FLUSH_SECONDS = 8  # the server records task runs and events in batches


@tool(read_only=True)
def lines(size: int) -> str:
    return ("x" * 99 + "\n") * (size // 100)


def _database_size():
    """The pages in use, those still in the write-ahead log included."""
    backends.flush()
    time.sleep(_FLUSH_SECONDS)
    with closing(sqlite3.connect(control.folder(load_settings().home) / "prefect.db")) as database:
        query = (
            "select (page_count - freelist_count) * page_size "
            "from pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return database.execute(query).fetchone()[0]


def _run(scheduler, name, **arguments):
    with scheduler.open() as run:
        (result,) = scheduler.execute([Call(id="1", name=name, arguments=arguments)])
    assert result.status == "ok", result.output
    return run, result


def _spill(policy, size):
    scheduler = Scheduler([lines], spill=policy)
    _run(scheduler, "lines", size=50_100)  # imports, connections and the flow's first rows
    database, resident = _database_size(), psutil.Process().memory_info().rss
    run, result = _run(scheduler, "lines", size=size)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    log = load_settings().home / "runs" / f"{run.id}.jsonl"
    return result.spill.locator, {
        "Given to the model": size_text(len(result.output.encode())),
        "Run log": size_text(log.stat().st_size),
        "Added to Prefect's database": size_text(_database_size() - database),
        "Peak memory of the process": f"{size_text(peak)} ({peak / size:.2f} times)",
        "Of that, added by the run": size_text(peak - resident),
    }


def _in_new_process(policy, size):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(_spill, policy, size).result()


def _local(size):
    folder = load_settings().home / "spills"
    _, figures = _in_new_process(SpillPolicy(url=folder), size)
    written = sum(file.stat().st_size for file in folder.rglob("*.txt"))
    return figures | {"Written to the store": size_text(written)}


def _s3(size):
    with moto_server() as server, metered(server) as (s3, traffic):
        policy = SpillPolicy(url=s3.url, storage_options=s3.storage_options, timeout=60)
        locator, figures = _in_new_process(policy, size)
        figures["Written to the store"] = size_text(traffic["up"])
        traffic.clear()
        _run(Scheduler([], spill=policy), "read_spill", locator=locator, offset=size // 2)
        backends.flush()  # while the server still runs
        return figures | {"Fetched for one `read_spill` page": size_text(traffic["down"])}


def main(*, megabytes: int = 200) -> None:
    """Spill one result to a local folder and to S3."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with fresh_server():
        on_disk, in_s3 = _local(megabytes * 10**6), _s3(megabytes * 10**6)
    print(f"| One result of {megabytes} MB | Local folder | S3 |\n|---|--:|--:|")
    for name, figure in in_s3.items():
        print(f"| {name} | {on_disk.get(name, '')} | {figure} |")


if __name__ == "__main__":
    cyclopts.run(main)

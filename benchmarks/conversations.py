"""The conversation of `agents.py`, alone and many at once, all in one process."""

import asyncio
import os
import sys
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from statistics import median

import psutil

from benchmarks import agents
from benchmarks.bench_server import in_a_fresh_process, stock_server, until_idle
from benchmarks.contestants import DEFAULTS, IN_PROCESS, ON_PREFECT, OURS, UNLEASED, UNRECORDED
from benchmarks.report import Table, Target
from tests.support.prefect_api import Api

STYLES = {"open run": True, "request a turn": False}
ON_DBOS = "Pydantic AI on DBOS"
_PEERS = {
    ON_DBOS: agents.pydantic_ai_on_dbos,
    UNRECORDED: agents.pydantic_ai,
    ON_PREFECT: agents.pydantic_ai_on_prefect,  # last, as it leaves the server busy
}
_QUIET_SECONDS = 30  # without a new record, after which the rest count as missing


@dataclass(frozen=True)
class Row:
    who: str
    style: str
    count: int

    @property
    def is_recorded(self):
        return self.who in (DEFAULTS, UNLEASED)

    def __str__(self):
        return ", ".join(filter(None, [self.who, self.style]))


@dataclass
class Score:
    seconds: float  # until the last conversation has ended
    failed: int
    threads: int
    memory: int  # the peak growth of the process, in bytes
    alone: float | None = None
    records: float | None = None  # seconds more, until the server has its last
    missing: int | None = None  # task runs
    unended: int | None = None  # flow runs


_on_sqlite: dict[Row, Score] = {}  # one part compares its rows with another's


def on_sqlite(options):
    count, scores = options.conversations, _on_sqlite
    rows = [Row(who, style, count) for who in OURS for style in STYLES]
    rows += [Row(who, "", count) for who in _PEERS]
    with stock_server() as server:
        scores |= {row: _score(server, row, options.rounds) for row in rows}
    yield _table({row: scores[row] for row in rows})

    dbos, prefect = (scores[Row(who, "", count)].seconds for who in (ON_DBOS, ON_PREFECT))
    for row in (row for row in rows if row.who in OURS):
        score, what = scores[row], f"{count} at once, {row}"
        ratio = score.alone / agents.CRITICAL_PATH
        yield Target(f"One alone, {row}: times the critical path", ratio, "at most", 1.15)
        if row.who == IN_PROCESS:
            ratio = score.seconds / agents.CRITICAL_PATH
            yield Target(f"{what}: times the critical path", ratio, "at most", 1.5)
        else:
            share, lead = (1, 3) if row.who == DEFAULTS else (1 / 3, 5)
            yield Target(f"{what}: share of DBOS's time", score.seconds / dbos, "at most", share)
            ratio = prefect / score.seconds
            yield Target(f"{what}: times faster than {ON_PREFECT}", ratio, "at least", lead)
    yield from _faults(f"{count} on SQLite", {row: scores[row] for row in rows})


def ten_times_as_many(options):
    few, many, scores = options.conversations, 10 * options.conversations, {}
    for style in STYLES:
        # The next style gets a new server, as this one has minutes of recording to do.
        with stock_server() as server:
            if (row := Row(DEFAULTS, style, few)) not in _on_sqlite:
                _on_sqlite[row] = _score(server, row)
            for who in (IN_PROCESS, DEFAULTS) if options.thorough else (DEFAULTS,):
                row = Row(who, style, many)
                scores[row] = _score(server, row, waits_for_records=options.thorough)
    yield _table(scores)
    for style in STYLES:
        small, large = _on_sqlite[Row(DEFAULTS, style, few)], scores[Row(DEFAULTS, style, many)]
        what = f"{many} against {few}, {style}"
        yield Target(f"{what}: time", large.seconds / small.seconds, "at most", 12)
        yield Target(f"{what}: memory", large.memory / max(small.memory, 1), "at most", 12)
    yield from _faults(f"{many} on SQLite", scores)


def on_postgres(options):
    count = options.conversations
    rows = [Row(who, style, count) for who in (DEFAULTS, UNLEASED) for style in STYLES]
    rows += [Row(ON_PREFECT, "", count)] if options.thorough else []
    with stock_server(on_postgres=True) as server:
        scores = {row: _score(server, row, rounds=1) for row in rows}
    yield _table(scores)
    yield from _faults(f"{count} on PostgreSQL", scores)


def _table(scores):
    """A column that no row has is left out."""
    (count,) = {row.count for row in scores}
    cells = {"Who": [row.who for row in scores], "Style": [row.style for row in scores]}
    for heading, field, form in [
        ("One alone, s", "alone", "{:.2f}".format),
        (f"Last of {count}, s", "seconds", "{:.2f}".format),
        ("Failed", "failed", str),
        ("Records, s later", "records", "{:.0f}".format),
        ("Task runs missing", "missing", str),
        ("Threads", "threads", str),
        ("MB", "memory", lambda size: f"{size / 1e6:.1f}"),
    ]:
        values = [getattr(score, field) for score in scores.values()]
        if set(values) != {None}:
            cells[heading] = ["" if each is None else form(each) for each in values]
    return Table(list(cells), list(zip(*cells.values(), strict=True)))


def _faults(what, scores):
    ours = [score for row, score in scores.items() if row.who in OURS]
    yield Target(f"{what}: conversations failed", sum(each.failed for each in ours), "at most", 0)
    yield Target(f"{what}: most threads", max(each.threads for each in ours), "under", 40)
    if audited := [each for each in ours if each.missing is not None]:
        yield Target(f"{what}: task runs missing", sum(s.missing for s in audited), "at most", 0)
        yield Target(f"{what}: runs left Running", sum(s.unended for s in audited), "at most", 0)


def _score(server, row, rounds=0, *, waits_for_records=True):
    print(f"{row.count} of {row}", file=sys.stderr)
    return in_a_fresh_process(_play, server.pid, row, rounds, waits_for_records)


async def _play(server_pid, row, rounds, waits_for_records):
    if row.who in OURS:
        converse = agents.toolsched(in_open_run=STYLES[row.style], **OURS[row.who])
    else:
        converse = _PEERS[row.who]()
    settle = partial(asyncio.to_thread, _settle, psutil.Process(server_pid), row)

    await converse()  # imports and connections are not timed
    alone = []
    for _ in range(rounds):
        await settle()
        alone.append(await _at_once(converse, 1))
    await settle()
    began = datetime.now(UTC)
    score = await _at_once(converse, row.count)
    score.alone = median(each.seconds for each in alone) if alone else None
    score.failed += sum(each.failed for each in alone)
    if row.is_recorded and waits_for_records:
        expected = row.count * agents.TURNS * len(agents.CALLS)
        found = await asyncio.to_thread(_await_records, began, expected)
        score.records, score.missing, score.unended = found
    elif row.is_recorded:
        psutil.Process(server_pid).kill()  # or this process would stay to send them
    return score


def _settle(server, row):
    from toolsched import backends

    if row.is_recorded or row.who == ON_PREFECT:
        backends.flush()
        until_idle(server, pause=0)


async def _at_once(converse, count):
    async def timed():
        try:
            await converse()
        finally:
            ends.append(time.perf_counter())

    me, ends = psutil.Process(), []
    before = peak = me.memory_info().rss
    threads, began = 0, time.perf_counter()
    everyone = asyncio.gather(*(timed() for _ in range(count)), return_exceptions=True)
    while not (await asyncio.wait([everyone], timeout=0.05))[0]:
        threads, peak = max(threads, threading.active_count()), max(peak, me.memory_info().rss)
    errors = [each for each in everyone.result() if each is not None]
    if errors:
        print(f"{len(errors)} failed, the first with {errors[0]!r:.500}", file=sys.stderr)
    return Score(max(ends) - began, len(errors), threads, peak - before)


def _await_records(since, expected):
    """Seconds until the last record came, task runs that never did, and flow runs not ended.

    Nothing hurries the records: they come as they would in a service that goes on running.
    """

    def count(kind, state):
        wanted = {"start_time": {"after_": since.isoformat()}, "state": {"type": {"any_": [state]}}}
        return api.ask("POST", f"/{kind}/count", {kind: wanted})

    began = changed = time.monotonic()
    lacking = None
    with Api(os.environ["PREFECT_API_URL"]) as api:
        while time.monotonic() - changed < _QUIET_SECONDS:
            now = expected - count("task_runs", "COMPLETED"), count("flow_runs", "RUNNING")
            if now != lacking:
                lacking, changed = now, time.monotonic()
            if lacking == (0, 0):
                break
            time.sleep(0.5)
    return changed - began, *lacking

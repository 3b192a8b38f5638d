"""Runs many calls over several processes, kills some with SIGKILL, and audits what happened.

A killed process is started again and resumes its batch. Nobody frees its slots: they return when
its lease ends, a minute later. The processes form several scopes, so the rest go on meanwhile.
"""

import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import cyclopts

from benchmarks.bench_server import fresh_server
from benchmarks.contention import Ledger, Player, audit, playing

_KILL_WITHIN = 0.8  # of a scope's calls, so that there is still a process to kill


def main(
    *, calls: int = 10_000, scopes: int = 4, processes: int = 2, kills: int = 2, seed: int = 1
) -> int:
    """Report calls lost, writes repeated and overlaps. Exits with 1 unless all are 0.

    Args:
        calls: In all. A quarter of them are writes.
        scopes: How many scopes.
        processes: In each scope.
        kills: In each scope.
        seed: Decides the batches, and after how many calls each kill comes.
    """
    with fresh_server(), tempfile.TemporaryDirectory() as folder:
        teams = _teams(Path(folder), calls, scopes, processes, seed)
        began = time.monotonic()
        with playing([player for team in teams.values() for player in team]) as running:
            _kill_at_random(teams, running, kills, random.Random(seed))
        took = time.monotonic() - began
        audits = [audit(ledger, team) for ledger, team in teams.items()]
        killed = sum(len(ledger.events("killed")) for ledger in teams)

    faults = Counter()
    for each in audits:
        faults.update(each.faults)
    print(f"{calls:,} calls, {scopes * processes} processes, {killed} kills, {took:.0f} s")
    print(f"writes cut by a kill and reported as interrupted: {sum(a.interrupted for a in audits)}")
    for name in ("calls lost", "writes repeated", "overlaps", "updates lost"):
        print(f"{name}: {faults[name]}")
    return int(faults.total() > 0)


def _teams(folder, calls, scopes, processes, seed):
    teams, everyone = {}, scopes * processes
    for number in range(everyone):
        ledger = Ledger(folder / f"soak-{number % scopes}")
        ledger.folder.mkdir(exist_ok=True)
        share = len(range(number, calls, everyone))
        player = Player(str(ledger.folder), f"p{number}", seed, share, batch_size=100, seconds=0.01)
        teams.setdefault(ledger, []).append(player)
    return teams


def _kill_at_random(teams, running, kills, dice):
    due = {}
    for ledger, team in teams.items():
        latest = sum(player.calls for player in team) * _KILL_WITHIN
        due[ledger] = sorted(dice.uniform(1, latest) for _ in range(kills))
    while any(process.poll() is None for process in running.values()):
        for ledger, team in teams.items():
            alive = [player for player in team if running[player].poll() is None]
            if alive and due[ledger] and len(ledger.events("begin")) >= due[ledger][0]:
                del due[ledger][0]
                victim = dice.choice(alive)
                if len(due[ledger]) % 2 == 0:  # every other kill, the last included
                    victim = _next_to_write(ledger, alive) or victim
                running[victim].kill()
                running[victim].wait()
                ledger.note("killed", victim.name)
                running[victim] = victim.start()
        time.sleep(0.5)
    for player, process in running.items():
        if process.returncode:
            print(f"{player.name} failed:\n{player.said()}", file=sys.stderr)


def _next_to_write(ledger, players):
    """The player that has just begun a write. Few kills at a random time would cut one."""
    deadline = time.monotonic() + 5
    with (ledger.folder / "ledger").open() as lines:
        lines.seek(0, os.SEEK_END)
        while time.monotonic() < deadline:
            if not (line := lines.readline()):
                time.sleep(0.002)
            elif (event := json.loads(line))["event"] == "begin" and event["exclusive"]:
                return next((each for each in players if each.name == event["who"]), None)
    return None


if __name__ == "__main__":
    cyclopts.run(main)

"""Processes that run mixed batches in one scope, and a ledger that shows what really happened.

The tools append to the ledger as they begin and end. Appends are atomic, so the order of its
lines is the order of events across processes, whatever toolsched believes.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

import toolsched
from toolsched import Call, Scheduler, tool

_ROOT = Path(__file__).resolve().parents[1]
_WRITES = 0.25


@dataclass(frozen=True)
class Ledger:
    """One scope's events, and the counter that its writes add to. The folder names the scope."""

    folder: Path

    def note(self, event, who, **fields):
        line = json.dumps({"event": event, "who": who, "at": time.monotonic(), **fields})
        with (self.folder / "ledger").open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def events(self, *kinds):
        """Those of these kinds, or else all."""
        (self.folder / "ledger").touch()
        whole_lines = (self.folder / "ledger").read_text().split("\n")[:-1]
        return [e for e in map(json.loads, whole_lines) if not kinds or e["event"] in kinds]

    def count(self):
        counter = self.folder / "counter"
        return int(counter.read_text()) if counter.exists() else 0

    def set_count(self, count):
        draft = self.folder / f"counter.{os.getpid()}"
        draft.write_text(str(count))
        draft.replace(self.folder / "counter")


@dataclass(frozen=True)
class Player:
    """One process's share of the work."""

    folder: str
    name: str
    seed: int
    calls: int
    batch_size: int
    seconds: float
    one_run: bool = False
    source: str = str(_ROOT)  # the folder whose toolsched it runs

    def batches(self):
        dice = random.Random(f"{self.seed}/{self.name}")
        keys = [f"{self.name}/{number}" for number in range(self.calls)]
        names = ["write" if dice.random() < _WRITES else "look" for _ in keys]
        calls = [Call(id=k, name=n, arguments={"key": k}) for k, n in zip(keys, names, strict=True)]
        return [calls[at : at + self.batch_size] for at in range(0, self.calls, self.batch_size)]

    def start(self, env=None):
        command = [sys.executable, "-P", __file__, json.dumps(asdict(self))]
        env = os.environ | {"PYTHONPATH": self.source} | (env or {})
        with Path(self.folder, f"{self.name}.log").open("ab") as log:
            return subprocess.Popen(command, cwd=_ROOT, env=env, stderr=log)

    def said(self):
        return Path(self.folder, f"{self.name}.log").read_text()

    def play(self):
        ledger = Ledger(Path(self.folder))

        @contextmanager
        def noted(key, exclusive):
            ledger.note("begin", self.name, key=key, exclusive=exclusive)
            yield
            ledger.note("end", self.name, key=key, exclusive=exclusive)

        @tool(read_only=True)
        def look(key: str) -> str:
            with noted(key, exclusive=False):
                time.sleep(self.seconds)
            return key

        def write(key: str) -> str:
            with noted(key, exclusive=True):
                count = ledger.count()
                time.sleep(self.seconds)
                ledger.set_count(count + 1)
            return key

        scheduler = Scheduler([look, write], scope=ledger.folder.name)
        with scheduler.open() if self.one_run else nullcontext():
            ledger.note("ready", self.name, source=toolsched.__file__)
            while not (ledger.folder / "go").exists():
                time.sleep(0.05)
            for batch in self.batches():
                ledger.note("asked", self.name)
                results = scheduler.execute(batch, batch_id=f"{ledger.folder.name}/{batch[0].id}")
                answers = {each.id: [each.status, each.output] for each in results}
                ledger.note("answered", self.name, answers=answers)


@contextmanager
def playing(players, env=None):
    """The process of each player. They begin together, and none outlives the block."""
    processes = {}
    try:
        for player in players:
            processes[player] = player.start(env)
        for player, process in processes.items():
            ledger = Ledger(Path(player.folder))
            while all(each["who"] != player.name for each in ledger.events("ready")):
                assert process.poll() is None, player.said()
                time.sleep(0.1)
        for player in players:
            Path(player.folder, "go").touch()
        yield processes
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


@dataclass
class Audit:
    """`faults` counts what must never happen. The rest is for information."""

    faults: Counter = field(default_factory=Counter)
    most_at_once: int = 0
    handoffs: list[float] = field(default_factory=list)
    longest_wait: float = 0


def audit(ledger, players):
    found = Audit()
    _check_overlaps(ledger, found)
    _check_answers(ledger, players, found)
    _time_waits(ledger, found)
    return found


def _check_overlaps(ledger, found):
    running, found.faults["overlaps"] = {}, 0
    for each in ledger.events("begin", "end"):
        if each["event"] == "begin":
            found.faults["overlaps"] += any(
                each["exclusive"] or other["exclusive"] for other in running.values()
            )
            running[each["key"]] = each
            found.most_at_once = max(found.most_at_once, len(running))
        else:
            del running[each["key"]]


def _check_answers(ledger, players, found):
    """A call is lost unless it ran and got its own answer."""
    answers = {k: v for each in ledger.events("answered") for k, v in each["answers"].items()}
    ended = {each["key"]: each["exclusive"] for each in ledger.events("end")}
    found.faults["calls lost"] = 0
    for player in players:
        for call in (call for batch in player.batches() for call in batch):
            is_lost = answers.get(call.id) != ["ok", call.id] or call.id not in ended
            found.faults["calls lost"] += is_lost
    writes = Counter(each["key"] for each in ledger.events("begin") if each["exclusive"])
    found.faults["writes repeated"] = writes.total() - len(writes)
    found.faults["updates lost"] = max(0, sum(ended.values()) - ledger.count())


def _time_waits(ledger, found):
    """A hand-off runs from one process's last call to the first of another that was waiting."""
    running, idle_since, last = Counter(), {}, None
    for each in ledger.events("asked", "begin", "end"):
        who, now = each["who"], each["at"]
        if each["event"] == "begin":
            if not running[who]:
                found.longest_wait = max(found.longest_wait, now - idle_since[who])
            if last and last["who"] != who and not running.total() and idle_since[who] < last["at"]:
                found.handoffs.append(now - last["at"])
            running[who] += 1
        else:
            idle_since[who] = now
            if each["event"] == "end":
                running[who] -= 1
                last = each


if __name__ == "__main__":
    Player(**json.loads(sys.argv[1])).play()

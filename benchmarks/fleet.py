"""The soak of a service on several machines, where every turn arrives twice and processes die.

The driver is the load balancer, the model and the staff. It sends each turn to two processes, sends
a request again whose process died, and gives each approval two answers at once.
"""

import asyncio
import multiprocessing
import os
import random
import time
from contextlib import ExitStack, suppress

import psutil

from benchmarks.bench_server import fresh_home, fresh_server, stock_server
from benchmarks.contention import Ledger
from benchmarks.fleet_audit import FleetAudit
from benchmarks.fleet_instance import Died, Instance, Place
from tests.support.s3 import seaweedfs_server

_TOOLS = {"look": 75, "write": 23.5, "refund": 1.5}
_TURN_CALLS = 20
_CONVERSATIONS_IN_A_SCOPE = 2
_YES = 0.85
_APART_SECONDS = 0.05  # the most by which a second delivery is late; half of them are not
_REPORTS = 10
_EXAMPLES = 3
# A process is forked from one that has imported these, so a restart costs next to nothing.
_IMPORTS = ["benchmarks.fleet_instance", "toolsched.runtime.open_run", "toolsched.settings"]
_SERVER_IMPORTS = ["toolsched.backends.prefect.recorder", "s3fs"]


def soak(setup, *, calls, scopes, processes, kills, seed):
    """Print the audit, and return how many faults it has found."""
    has_server = setup != "inprocess"
    with ExitStack() as stack:
        folder = stack.enter_context(fresh_home())
        if setup == "fleet":
            stack.enter_context(stock_server(on_postgres=True))
            os.environ |= stack.enter_context(seaweedfs_server()).env
        elif setup == "local":
            stack.enter_context(fresh_server())
        else:
            os.environ["TOOLSCHED_BACKEND"] = "inprocess"
        os.environ.setdefault("TOOLSCHED_SPILL__URL", f"{folder}/store")
        ledger, began = Ledger(folder), time.monotonic()
        places = [
            Place(ledger, folder / f"home-{n}", f"machine-{n}" if setup == "fleet" else None)
            for n in range(processes)
        ]
        starter = multiprocessing.get_context("forkserver")
        starter.set_forkserver_preload(_IMPORTS + _SERVER_IMPORTS * has_server)
        asyncio.run(Fleet(starter, places, calls, kills, seed).run(scopes))
        took = time.monotonic() - began
        audit = FleetAudit(ledger.events(), has_leases=has_server)

    print(f"{calls:,} calls, {processes} processes, {scopes} scopes, {took:.0f} s")
    print(", ".join(f"{count:,} {name}" for name, count in audit.counts.items()))
    for name, found in audit.faults.items():
        print(f"{name}: {len(found)}", *found[:_EXAMPLES], sep="\n    ")
    return sum(map(len, audit.faults.values()))


class Fleet:
    """The first half of its processes are never killed, so that their memory can be followed."""

    def __init__(self, starter, places, calls, kills, seed):
        self._starter, self._places, self._ledger = starter, places, places[0].ledger
        self._calls, self._answered = calls, 0
        self._seed, self._dice = seed, random.Random(seed)
        self._turns = iter(range(0, calls, _TURN_CALLS))  # by the number of their first call
        self._kills_after = sorted(self._dice.uniform(0, 0.9 * calls) for _ in range(kills))
        self._instances = []
        self._progress = asyncio.Condition()

    async def run(self, scopes):
        self._instances = [
            Instance(self._starter, f"p{n}", place) for n, place in enumerate(self._places)
        ]
        try:
            async with asyncio.TaskGroup() as work:
                killing = work.create_task(self._kill())
                work.create_task(self._report())
                for number in range(scopes * _CONVERSATIONS_IN_A_SCOPE):
                    work.create_task(self._converse(f"tenant-{number % scopes}"))
                await self._until(self._calls)
                killing.cancel()
            for each in self._instances:
                with suppress(Died):
                    await each.ask("stop")
        finally:
            for each in self._instances:
                each.process.kill()

    async def _converse(self, scope):
        for first in self._turns:
            dice, turn = random.Random(f"{self._seed}/{first}"), f"{scope}/{first}"
            size = min(_TURN_CALLS, self._calls - first)
            tools = dice.choices(list(_TOOLS), list(_TOOLS.values()), k=size)
            self._ledger.note("planned", "driver", turn=turn, tools=tools)
            while pending := await self._deliver_twice(scope, turn, tools):
                for id_, position in pending.items():
                    await self._answer_twice(scope, f"{turn}/{position}", id_)
            async with self._progress:
                self._answered += size
                self._progress.notify_all()

    async def _deliver_twice(self, scope, turn, tools):
        """The approvals that the turn waits for, with the positions of their calls."""
        blocks = [
            {"type": "tool_use", "id": str(at), "name": name, "input": {"key": f"{turn}/{at}"}}
            for at, name in enumerate(tools)
        ]
        message = {"role": "assistant", "content": blocks}

        async def deliver(instance, delay):
            await asyncio.sleep(delay)
            while True:
                self._ledger.note("sent", instance.name, turn=turn)
                with suppress(Died):
                    reply = await self._ask(instance, "deliver", message, scope, turn)
                    break
                instance = self._dice.choice(self._living())
            if reply:
                self._ledger.note("replied", instance.name, turn=turn, results=reply["results"])
            return reply.get("pending", {})

        delays = 0, max(0, self._dice.uniform(-_APART_SECONDS, _APART_SECONDS))
        one, other = await asyncio.gather(*map(deliver, self._two(), delays))
        return one | other

    async def _answer_twice(self, scope, key, id_):
        async def answer(instance):
            is_yes = self._dice.random() < _YES
            self._ledger.note("offered", instance.name, key=key, id=id_, is_yes=is_yes)
            with suppress(Died):
                if (await self._ask(instance, "answer", id_, scope, is_yes)).get("stands"):
                    self._ledger.note("stood", instance.name, key=key, is_yes=is_yes)

        await asyncio.gather(*map(answer, self._two()))

    async def _ask(self, instance, method, *arguments):
        reply = await instance.ask(method, *arguments)
        if error := reply.get("error"):
            self._ledger.note("raised", instance.name, error=error)
        return {} if error else reply

    async def _kill(self):
        for number, answered in enumerate(self._kills_after):
            await self._until(answered)
            at = self._dice.randrange(len(self._instances) // 2, len(self._instances))
            victim = self._instances[at]
            if number % 2:
                victim.kill()
            else:  # few kills at a random time would cut a write
                with suppress(Died):
                    await victim.ask("die_in_next_write")
            await victim.has_died.wait()
            self._instances[at] = Instance(self._starter, f"p{at}.{number}", victim.place)

    async def _report(self):
        spared = [psutil.Process(e.process.pid) for e in self._instances[: len(self._places) // 2]]
        for part in range(1, _REPORTS + 1):
            await self._until(self._calls * part / _REPORTS)
            usage = "; ".join(
                f"{each.memory_info().rss / 1e6:.1f} MB, {each.num_fds()} open files"
                for each in spared
            )
            print(f"after {self._answered:,} calls: {usage}", flush=True)

    async def _until(self, answered):
        async with self._progress:
            await self._progress.wait_for(lambda: self._answered >= answered)

    def _living(self):
        return [each for each in self._instances if not each.has_died.is_set()]

    def _two(self):
        return self._dice.sample(self._living(), 2)

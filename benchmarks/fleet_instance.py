"""One process of a service, as the fleet's soak runs it, and the handle by which it is driven.

Its tools append to a ledger as they begin and end. So the ledger says what really ran, where and in
which order, whatever toolsched believes.
"""

import asyncio
import itertools
import os
import secrets
import signal
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from benchmarks.contention import Ledger
from toolsched import ApprovalError, Scheduler, tool

_WORK_SECONDS = 0.003  # long enough for an overlap to show


class Died(Exception):
    """The process ended before it had replied."""


@dataclass(frozen=True)
class Place:
    """Where a process runs. With a `host` of its own, no other can ask the system if it lives."""

    ledger: Ledger
    home: Path
    host: str | None


class Instance:
    """The driver's end of a process."""

    def __init__(self, processes, name, place):
        self.name, self.place = name, place
        self.has_died = asyncio.Event()
        self._pipe, theirs = processes.Pipe()
        self.process = processes.Process(target=_serve, args=(name, place, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self._numbers, self._awaited = itertools.count(), {}
        asyncio.get_running_loop().add_reader(self._pipe, self._receive)

    async def ask(self, method, *arguments):
        """Call a method of its `Service`. Raises `Died`."""
        number = next(self._numbers)
        try:
            self._pipe.send((number, method, arguments))
        except OSError:
            raise Died from None
        self._awaited[number] = asyncio.get_running_loop().create_future()
        return await self._awaited[number]

    def kill(self):
        self.place.ledger.note("killed", self.name)
        self.process.kill()

    def _receive(self):
        try:
            number, reply = self._pipe.recv()
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(self._pipe)
            self._pipe.close()
            self.has_died.set()
            for each in self._awaited.values():
                if not each.done():
                    each.set_exception(Died())
        else:
            if not (awaited := self._awaited.pop(number)).cancelled():
                awaited.set_result(reply)


class Service:
    """The process's end."""

    def __init__(self, name, ledger):
        self._name, self._ledger = name, ledger
        self._is_doomed = False
        self.is_done = asyncio.Event()

        @tool(read_only=True)
        async def look(key: str) -> str:
            return await self._work(key, is_write=False)

        async def write(key: str) -> str:
            return await self._work(key, is_write=True)

        refund = tool(write, name="refund", needs_approval=True)
        self.scheduler = Scheduler([look, write, refund], approval_wait=0, autostart=False)

    async def deliver(self, message, scope, batch_id):
        reply = await self.scheduler.arespond(message, scope=scope, batch_id=batch_id)
        results = [[each.status, each.output] for each in reply.results]
        return {"results": results, "pending": {each.id: each.call_id for each in reply.pending}}

    async def answer(self, id_, scope, is_yes):
        send = self.scheduler.approve if is_yes else self.scheduler.deny
        try:
            await asyncio.to_thread(send, id_, by=self._name, scope=scope)
        except ApprovalError:
            return {"stands": False}
        return {"stands": True}

    async def die_in_next_write(self):
        self._is_doomed = True
        await self.is_done.wait()

    async def stop(self):
        self.is_done.set()

    async def _work(self, key, is_write):
        self._ledger.note("begin", self._name, key=key)
        if is_write and self._is_doomed:
            self._ledger.note("killed", self._name)
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(_WORK_SECONDS)
        output = secrets.token_hex(4)  # tells this run of the call from any other
        self._ledger.note("end", self._name, key=key, output=output)
        return output


def _serve(name, place, pipe):
    os.environ["TOOLSCHED_HOME"] = str(place.home)
    if place.host:
        mock.patch("platform.node", lambda: place.host).start()
    log = os.open(place.ledger.folder / f"{name}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 2)
    service = Service(name, place.ledger)
    with service.scheduler:
        asyncio.run(_answer_requests(service, pipe))


async def _answer_requests(service, pipe):
    async def answer(number, method, arguments):
        try:
            reply = await getattr(service, method)(*arguments)
        except Exception as error:
            reply = {"error": repr(error)}
        pipe.send((number, reply))

    def receive():
        try:
            requests.create_task(answer(*pipe.recv()))
        except EOFError:  # the driver has gone
            os._exit(1)

    async with asyncio.TaskGroup() as requests:
        asyncio.get_running_loop().add_reader(pipe, receive)
        await service.is_done.wait()
        asyncio.get_running_loop().remove_reader(pipe)

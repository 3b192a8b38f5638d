"""Reads messages and streams as the scheduler does, and runs nothing."""

import asyncio

from toolsched import Hints, Result, Tool, formats, tool
from toolsched.runtime.stream import MessageStream
from toolsched.tools.toolbox import Toolbox


def purge(folder="EVERYTHING", keep=None): ...


def move(folder="EVERYTHING", keep=None): ...


def flush(): ...


LOOK = tool(purge, name="look", read_only=True)
SYNC = Tool(fn=flush, name="sync", description="", parameters={"type": "object", "properties": {}})
SQL = tool(purge, name="sql", read_only=True, hints=lambda _: Hints(read_only=False))
TOOLBOX = Toolbox([purge, move, flush, tool(purge, name="admin__purge"), LOOK, SYNC, SQL], (), {})


class Reading:
    """`runs` has the name and arguments of each call that may run. `reply` pretends they did."""

    def __init__(self, message, is_whole=True, early=(), standing=()):
        self.requests, self.early, self.standing = message.requests, early, standing
        allowed = [each for each in message.requests if is_whole and not (each.fault or each.skip)]
        self.runs = [(each.call.name, each.freeform or each.call.arguments) for each in allowed]
        self.reply = message.reply([_pretend(each) for each in message.requests], stopped=False)
        self.ids = [result.id for result in self.reply.results]


def _pretend(request):
    status = "error" if request.fault else "ok"
    return Result(
        id=request.call.id, name=request.call.name, status=status, output=request.fault or "done"
    )


def whole(message):
    return Reading(formats.read(message, TOOLBOX))


def streamed(events):
    async def source():
        for event in events:
            yield event

    async def read():
        return [request async for request in stream]

    stream = MessageStream(source(), TOOLBOX)
    early = asyncio.run(read())
    message, standing = stream.finish()
    return Reading(message, stream.is_whole, early, standing)

"""One conversation, as toolsched and each of its peers holds it.

It has three turns. In each the model takes 200 ms, and asks for two reads and a write of 50 ms
each. Every function here returns an async function that holds one.
"""

import asyncio
import os
from contextlib import nullcontext
from uuid import uuid4

CRITICAL_PATH = 0.9
TURNS, _THINKING, _CALL = 3, 0.2, 0.05
CALLS = ["look", "look", "change"]


async def look(key: str) -> str:
    await asyncio.sleep(_CALL)
    return key


async def change(key: str) -> str:
    await asyncio.sleep(_CALL)
    return key


async def _think():
    """Ids, names and arguments. Each call's are its own, or Prefect's cache would merge them."""
    await asyncio.sleep(_THINKING)
    return [(key := uuid4().hex, name, {"key": key}) for name in CALLS]


def toolsched(*, in_open_run, **options):
    """A conversation has a new scope, and each of its turns a `batch_id`."""
    from toolsched import Scheduler, tool

    scheduler = Scheduler([tool(look, read_only=True), change], **options)

    async def converse():
        scope = uuid4().hex
        async with scheduler.open(scope=scope) if in_open_run else nullcontext() as run:
            respond = run.respond if run else scheduler.arespond
            for turn in range(TURNS):
                calls = await _think()
                blocks = [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in calls]
                message = {"role": "assistant", "content": blocks}
                reply = await respond(message, scope=scope, batch_id=f"turn-{turn}")
                assert [each.status for each in reply.results] == ["ok"] * len(CALLS), reply.results

    return converse


def pydantic_ai(*capabilities, wrap=lambda fn: fn):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def model(messages, _):
        if len(messages) > 2 * TURNS:
            return ModelResponse([TextPart("done")])
        return ModelResponse([ToolCallPart(n, given, i) for i, n, given in await _think()])

    tools = [Tool(wrap(look)), Tool(wrap(change), sequential=True)]
    agent = Agent(FunctionModel(model), name="benchmark", tools=tools, capabilities=capabilities)

    async def converse():
        await agent.run(uuid4().hex)

    return converse


def pydantic_ai_on_prefect():
    from prefect import flow
    from pydantic_ai.durable_exec.prefect import PrefectDurability

    return flow(pydantic_ai(PrefectDurability()))


def pydantic_ai_on_dbos():
    """A conversation is a workflow, and each call a step, in a SQLite file."""
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    database = f"sqlite:///{os.environ['TOOLSCHED_HOME']}/{uuid4().hex}.sqlite"
    config = {"system_database_url": database, "run_admin_server": False, "log_level": "ERROR"}
    DBOS(config={"name": "benchmark", **config})
    converse = DBOS.workflow()(pydantic_ai(DBOSDurability(), wrap=DBOS.step()))
    DBOS.launch()
    return converse

"""toolsched and its peers, each with its best safe settings.

A contestant takes a workload and gives an async function that plays one turn and returns the
seconds it took. No peer can start a call before the model's message ends, so in a streamed turn
their scripted model takes as long as the stream does.
"""

import asyncio
import json
import random
import time
from functools import partial

from benchmarks.workloads import edit, read, write


async def _timed(turn):
    start = time.perf_counter()
    await turn
    return time.perf_counter() - start


def _numbered(workload):
    return [(f"call{n}", name, arguments) for n, (name, arguments) in enumerate(workload.calls)]


async def _write_message(workload):
    await asyncio.sleep(workload.gap * len(workload.calls))


def toolsched(workload, **options):
    from toolsched import Scheduler, paths, tool

    tools = [tool(read, read_only=True), write, tool(edit, writes=paths("path"))]
    scheduler = Scheduler(tools, max_concurrency=workload.cap, **options)
    blocks = [
        {"type": "tool_use", "id": id_, "name": name, "input": arguments}
        for id_, name, arguments in _numbered(workload)
    ]
    message = {"role": "assistant", "content": blocks}

    async def events():
        yield {"type": "message_start", "message": {"role": "assistant", "content": []}}
        for index, block in enumerate(blocks):
            at = {"index": index}
            yield at | {"type": "content_block_start", "content_block": block | {"input": {}}}
            await asyncio.sleep(workload.gap)
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield at | {"type": "content_block_delta", "delta": delta}
            yield at | {"type": "content_block_stop"}
        yield {"type": "message_stop"}

    async def turn():
        if not workload.in_open_run:
            return await _timed(scheduler.arespond(message))
        async with scheduler.open() as run:
            if options.get("backend") != "inprocess":
                await asyncio.sleep(random.uniform(1, 2))  # the model writes its first message
            answer = run.respond_stream(events()) if workload.gap else run.respond(message)
            return await _timed(answer)

    return turn


def _agent(workload, capabilities):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def model(messages, _):
        if len(messages) > 1:
            return ModelResponse([TextPart("done")])
        await _write_message(workload)
        return ModelResponse([ToolCallPart(n, given, i) for i, n, given in _numbered(workload)])

    return Agent(
        FunctionModel(model),
        name="benchmark",
        tools=[Tool(read), Tool(write, sequential=True), Tool(edit, sequential=True)],
        capabilities=capabilities,
        max_tool_concurrency=workload.cap,
    )


def pydantic_ai(workload):
    agent = _agent(workload, [])
    return lambda: _timed(agent.run("go"))


def pydantic_ai_on_prefect(workload):
    from prefect import flow
    from pydantic_ai.durable_exec.prefect import PrefectDurability

    agent = _agent(workload, [PrefectDurability()])

    @flow
    async def conversation():
        await asyncio.sleep(1 if workload.in_open_run else 0)
        return await _timed(agent.run("go"))

    return conversation if workload.in_open_run else lambda: _timed(conversation())


def prefect_submit(workload):
    from prefect import flow, task
    from prefect.cache_policies import NO_CACHE
    from prefect.futures import wait
    from prefect.task_runners import ThreadPoolTaskRunner

    tasks = {fn.__name__: task(fn, cache_policy=NO_CACHE) for fn in (read, write, edit)}

    @flow(task_runner=ThreadPoolTaskRunner(workload.cap))
    def batch():
        time.sleep(1 if workload.in_open_run else 0)
        start = time.perf_counter()
        time.sleep(workload.gap * len(workload.calls))
        last_writer, readers = [], []
        for name, arguments in workload.calls:
            if name == "read":
                readers.append(tasks[name].submit(**arguments, wait_for=last_writer))
            else:
                last_writer = [tasks[name].submit(**arguments, wait_for=readers or last_writer)]
                readers = []
        wait(last_writer + readers)
        return time.perf_counter() - start

    async def turn():
        start = time.perf_counter()
        inside = batch()
        return inside if workload.in_open_run else time.perf_counter() - start

    return turn


def langgraph(workload):
    """`ToolNode` has no setting that orders some calls and overlaps others."""
    from langchain_core.messages import AIMessage
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    async def model(_):
        await _write_message(workload)
        calls = [{"id": i, "name": name, "args": given} for i, name, given in _numbered(workload)]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    steps = [("model", model), ("tools", ToolNode([read, write, edit]))]
    graph = StateGraph(MessagesState).add_sequence(steps).set_entry_point("model").compile()
    return lambda: _timed(graph.ainvoke({"messages": []}, {"max_concurrency": workload.cap}))


DEFAULTS, UNLEASED, IN_PROCESS = "toolsched", "toolsched, `leases=False`", "toolsched in process"
OURS = {DEFAULTS: {}, UNLEASED: {"leases": False}, IN_PROCESS: {"backend": "inprocess"}}
ON_PREFECT, UNRECORDED = "Pydantic AI on Prefect", "Pydantic AI"
CONTESTANTS = {
    **{who: partial(toolsched, **options) for who, options in OURS.items()},
    ON_PREFECT: pydantic_ai_on_prefect,
    "Prefect `.submit`": prefect_submit,
    UNRECORDED: pydantic_ai,
    "LangGraph": langgraph,
}
WITHOUT_VALUES = "toolsched, `ui_preview_bytes=0`"
PLAYERS = CONTESTANTS | {WITHOUT_VALUES: partial(toolsched, ui_preview_bytes=0)}

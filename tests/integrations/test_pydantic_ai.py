"""Pydantic AI's own features go on working."""

import asyncio
import time

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolReturn,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed, ToolRetriesExceeded
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as EveryToolModel
from pydantic_ai.toolsets import ExternalToolset, FunctionToolset

from tests.support.agents import answers, pydantic_model, returns
from tests.support.batches import PATIENCE
from tests.support.images import PNG
from toolsched import Scheduler, SpillPolicy, tool
from toolsched.integrations.pydantic_ai import ScheduledTools

log = []


class Point(BaseModel):
    x: int


async def note(n: int = 0):
    log.append(n)
    return n


@tool(stop_after=True)
def finish():
    return "Goodbye."


@tool(name="a.chart")
def chart():
    return ["A chart.", PNG]


@pytest.fixture(scope="module")
def scheduler():
    scheduler = Scheduler(
        [finish, chart], scope=None, backend="inprocess", spill=SpillPolicy(max_inline_bytes=2000)
    )
    with scheduler.open():
        yield scheduler


@pytest.fixture
def agent_of(scheduler):
    log.clear()

    def agent_of(*turns, hooks=(), hints=None, **options):
        capabilities = [*hooks, ScheduledTools(scheduler, hints=hints)]
        return Agent(pydantic_model(*turns), capabilities=capabilities, **options)

    return agent_of


def notes(*numbers):
    return [("note", {"n": n}) for n in numbers]


async def test_tools_and_toolsets_keep_their_context_and_values(agent_of):
    toolset = FunctionToolset([note]).prefixed("my")
    agent = agent_of([("move", {"point": {"x": "1"}}), "my_note"], toolsets=[toolset])

    @agent.tool
    def move(ctx: RunContext[int], point: Point):
        return ToolReturn(Point(x=point.x + ctx.deps), metadata=ctx.tool_call_id)

    result = await agent.run("Go.", deps=10)
    moved, noted = returns(result.all_messages())
    assert (moved.content, moved.metadata, noted.content) == (Point(x=11), "0.0", 0)
    assert result.usage.tool_calls == 2


async def test_a_spill_replaces_text_and_keeps_images(agent_of):
    image = BinaryContent(PNG, media_type="image/png")

    def shot():
        return ToolReturn([{"rows": "r" * 9000}, image], content=["c" * 9000, image])

    messages = (await agent_of(["shot", "a_chart"], tools=[shot]).run("Go.")).all_messages()
    theirs, ours = returns(messages)
    assert theirs.metadata["spill"]["locator"] in theirs.content[0]
    assert [each.data for each in theirs.files + ours.files] == [PNG, PNG]
    assert [each.data for each in messages[2].parts[-1].content] == [PNG]


async def test_the_schedulers_tools_take_whatever_a_model_writes(agent_of):
    parts = [ToolCallPart("a_chart", each) for each in ("", "null", "[1]", '{"a":')]
    script = [ModelResponse(parts), ModelResponse([TextPart("Done.")])]
    result = await agent_of().run("Go.", model=FunctionModel(lambda *_: script.pop(0)))
    assert [answer.ok for answer in answers(result.all_messages())] == [True, True, False, False]


async def test_retries_and_failures_keep_their_meaning(agent_of):
    def picky(size: int):
        raise ModelRetry("!" * size) if size else ToolFailed("gone")

    turn = [("picky", {"size": size}) for size in (0, 3, 9000)]
    result = await agent_of(turn, tools=[picky]).run("Go.")
    failed, short, long = returns(result.all_messages())
    assert (failed.outcome, failed.content) == ("failed", "Error: gone")
    assert (short.outcome, short.content) == ("retried", "!!!")
    assert long.outcome == "retried" and len(long.content) <= 2000
    with pytest.raises(ToolRetriesExceeded):
        await agent_of(turn[1:2], turn[1:2], tools=[picky]).run("Go.")


async def test_a_write_never_overlaps_a_thread_that_the_agents_timeout_abandoned(agent_of):
    def slow():
        time.sleep(0.5)
        log.append("slow")

    result = await agent_of(["slow", *notes(1)], tools=[slow, note], tool_timeout=0.1).run("Go.")
    assert "Timed out" in answers(result.all_messages())[0].text and log == ["slow", 1]


async def test_a_rule_never_sees_the_default_of_a_field_that_the_call_has_set(agent_of):
    class Refund(BaseModel):
        amount: int = 0

    def refund(order: Refund):
        log.append(order.amount)

    def rule(given):
        log.append(given)

    hints = {"refund": {"needs_approval": rule}}
    await agent_of([("refund", {"amount": 900})], tools=[refund], hints=hints).run("Go.")
    assert log == [{"order": Refund(amount=900)}, 900]


async def test_calls_that_need_approval_wait_for_it_and_then_keep_their_order(agent_of):
    async def ask(ctx: RunContext, n: int):
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        await asyncio.sleep(0.01)  # room for the next call to overtake
        log.append(n)

    tools = [ask, Tool(note, requires_approval=True)]
    turn = [("ask", {"n": 1}), *notes(2, 3)]
    agent = agent_of(turn, tools=tools, output_type=[str, DeferredToolRequests])
    paused = await agent.run("Go.")
    assert log == []
    decisions = paused.output.build_results(approvals={"0.1": False}, approve_all=True)
    await agent.run(message_history=paused.all_messages(), deferred_tool_results=decisions)
    assert log == [1, 3]


def _pause(*_, **__):
    raise ApprovalRequired


async def _pause_refunds(ctx, *, call, tool_def, args):
    return _pause() if call.tool_name == "refund" else args


def refund():
    log.append("refund")


def defer():
    raise CallDeferred


PAUSES = {
    "declared": {"tools": [Tool(refund, requires_approval=True)]},
    "toolset": {"toolsets": [FunctionToolset([refund]).approval_required()]},
    "validator": {"tools": [Tool(refund, args_validator=_pause)]},
    "hook": {"tools": [refund], "hooks": [Hooks(before_tool_execute=_pause_refunds)]},
    "deferred": {"tools": [Tool(defer, name="refund")]},
    "external": {"toolsets": [ExternalToolset([ToolDefinition(name="refund")])]},
}


@pytest.mark.parametrize("is_read", [False, True], ids=["write", "read"])
@pytest.mark.parametrize("how", PAUSES)
async def test_a_paused_write_holds_back_later_writes_and_no_read(agent_of, how, is_read):
    options = dict(PAUSES[how])
    options["tools"] = [*options.get("tools", ()), note, Tool(note, name="look")]
    hints = {"look": {"read_only": True}, "refund": {"read_only": is_read}}
    turn = [*notes(1), "refund", *notes(2), ("look", {"n": 3})]
    agent = agent_of(turn, hints=hints, output_type=[str, DeferredToolRequests], **options)
    paused = await agent.run("Go.")
    assert log == ([1, 2, 3] if is_read else [1, 3])
    told = answers(paused.all_messages())[1].text
    assert is_read or "it follows '0.1' (refund), which was paused" in told


async def test_calls_that_a_handler_approves_run_though_one_between_them_was_skipped(agent_of):
    approve = HandleDeferredToolCalls(lambda ctx, asked: asked.build_results(approve_all=True))
    tools = [note, Tool(note, name="ask", requires_approval=True)]
    turn = [("ask", {"n": 1}), *notes(2), ("ask", {"n": 3})]
    await agent_of(turn, notes(4), tools=tools, hooks=[approve]).run("Go.")
    assert log == [1, 3, 4]


async def test_hooks_may_delay_or_answer_a_call_and_order_holds(agent_of):
    async def vet(ctx, *, call, tool_def, args):
        if call.tool_name == "finish":
            raise SkipToolExecution("Not yet.")
        await asyncio.sleep(0.1 if args["n"] == 1 else 0)
        return args

    hooks = [Hooks(before_tool_execute=vet)]
    result = await agent_of(["finish", *notes(1, 2)], tools=[note], hooks=hooks).run("Go.")
    assert (log, result.output) == ([1, 2], "Done.")


@pytest.mark.parametrize("sequential", [False, True])
async def test_a_stop_is_the_runs_output_and_the_conversation_can_go_on(agent_of, sequential):
    agent = agent_of([*notes(1), "finish", *notes(2)], tools=[Tool(note, sequential=sequential)])
    result = await agent.run("Go.")
    assert (result.output, log) == ("Goodbye.", [1])
    assert (await agent.run("More.", message_history=result.all_messages())).output == "Done."


async def test_an_agent_with_typed_output_is_asked_for_it_after_a_stop(agent_of):
    turns = ["finish", *notes(1)], [*notes(2), ("final_result", {"x": 1})]
    result = await agent_of(*turns, tools=[note], output_type=Point).run("Go.")
    assert (result.output, log) == (Point(x=1), [2])


async def test_one_agent_serves_many_runs_at_once(agent_of):
    together = asyncio.Barrier(3)

    async def whose(ctx: RunContext[int]):
        await asyncio.wait_for(together.wait(), PATIENCE)
        return ctx.deps

    agent = agent_of(["whose"], tools=[whose])
    results = await asyncio.gather(*(agent.run("Go.", deps=n) for n in range(3)))
    assert [returns(result.all_messages())[0].content for result in results] == [0, 1, 2]


async def test_a_tool_may_run_another_agent(agent_of):
    async def delegate():
        return (await agent_of(["finish"]).run("Go.")).output

    result = await agent_of(["delegate"], tools=[delegate]).run("Go.")
    assert (answers(result.all_messages()), result.output) == ([(True, "Goodbye.")], "Done.")


async def test_a_tool_may_call_another_through_its_agent(agent_of):
    async def relay(ctx: RunContext):
        return await ctx.tool_manager.handle_call(ToolCallPart("note", {"n": 1}))

    await agent_of(["relay", *notes(2)], tools=[relay, note]).run("Go.")
    assert log == [1, 2]


async def test_cancelling_a_run_interrupts_its_tool_and_starts_no_more(agent_of):
    started = asyncio.Event()

    async def hang():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            log.append("cancelled")

    task = asyncio.create_task(agent_of(["hang", "note"], tools=[hang, note]).run("Go."))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log == ["cancelled"]


async def test_a_streamed_run_is_scheduled_too(scheduler):
    agent = Agent(EveryToolModel(call_tools=["finish"]), capabilities=[ScheduledTools(scheduler)])
    async with agent.run_stream("Go.") as result:
        assert await result.get_output() == "Goodbye."

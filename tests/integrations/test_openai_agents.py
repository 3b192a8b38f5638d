"""The OpenAI Agents SDK's own features go on working."""

import asyncio
import gc
import time
import weakref

import pytest
from agents import (
    Agent,
    RunConfig,
    RunContextWrapper,
    Runner,
    ToolExecutionConfig,
    ToolGuardrailFunctionOutput,
    ToolOutputImage,
    ToolOutputText,
    ToolTimeoutError,
    UserError,
    WebSearchTool,
    function_tool,
    tool_input_guardrail,
)
from agents.testing import ScriptedModel, assistant_message, function_call

from tests.support.agents import answers, openai_agent, run_openai
from tests.support.batches import PATIENCE
from tests.support.images import PNG
from tests.support.waiting import eventually
from toolsched import ConfigError, Scheduler, SpillPolicy, tool
from toolsched.integrations import openai_agents
from toolsched.integrations.openai_agents import scheduled_tools

log = []


async def note(n: int = 0):
    log.append(n)
    return n


def notes(*numbers):
    return [("note", {"n": n}) for n in numbers]


@tool(stop_after=True)
def finish():
    return "Goodbye."


@tool(name="a.chart")
def chart():
    return ["A chart.", PNG]


@pytest.fixture
def scheduler(inprocess):
    log.clear()
    return Scheduler([finish, chart], spill=SpillPolicy(max_inline_bytes=2000))


async def test_a_tool_keeps_its_context_its_nulls_and_its_value(scheduler):
    def whose(ctx: RunContextWrapper[int], n: int | None):
        return {"user": ctx.context, "n": n}

    agent = openai_agent(scheduler, [("whose", {"n": None})], tools=[whose])
    result = await run_openai(agent, context=7)
    assert result.new_items[1].output == {"user": 7, "n": None}


async def test_a_spill_replaces_text_and_keeps_images(scheduler):
    def shot():
        return [ToolOutputText(text="t" * 9000), ToolOutputImage(file_id="f")]

    await run_openai(agent := openai_agent(scheduler, ["shot", "a_chart"], tools=[shot]))
    theirs, ours = (each["output"] for each in agent.model.seen[-2:])
    assert len(theirs[0]["text"]) <= 2000 and theirs[1] == {"type": "input_image", "file_id": "f"}
    assert ours[1]["image_url"].startswith("data:image/png;base64,")


@pytest.mark.parametrize("name", ["note", "a_chart"])
async def test_arguments_that_were_cut_off_are_an_error_for_the_model(scheduler, name):
    script = [[function_call(name, '{"n":', call_id="a")], [assistant_message("Done.")]]
    agent = Agent("test", model=ScriptedModel(script), tools=scheduled_tools(scheduler, [note]))
    (answer,) = answers((await run_openai(agent)).to_input_list())
    assert "may have been cut off" in answer.text and log == []


async def test_a_guardrail_may_delay_or_answer_a_call_and_order_holds(scheduler):
    @tool_input_guardrail
    async def vet(data):
        await asyncio.sleep(0.1 if "1" in data.context.tool_arguments else 0)
        if "2" in data.context.tool_arguments:
            return ToolGuardrailFunctionOutput.reject_content("Not that.")
        return ToolGuardrailFunctionOutput.allow()

    vetted = function_tool(note, tool_input_guardrails=[vet])
    await run_openai(openai_agent(scheduler, notes(1, 3, 2, 4), tools=[vetted]))
    assert log == [1, 3, 4]


async def test_a_stop_holds_under_the_sdks_limit_and_the_conversation_can_go_on(scheduler):
    agent = openai_agent(scheduler, [*notes(1), "finish", *notes(2)], notes(3), tools=[note])
    one_by_one = ToolExecutionConfig(max_function_tool_concurrency=1)
    result = await run_openai(agent, tool_execution=one_by_one)
    assert (result.final_output, log) == ("Goodbye.", [1])
    assert (await run_openai(agent, result.to_input_list())).final_output == "Done."
    assert log == [1, 3]


@pytest.mark.parametrize("options", [{}, {"hooks": None}], ids=["hook", "no hook"])
async def test_a_stop_does_not_reach_into_the_next_message(scheduler, options):
    options = options | {"tool_use_behavior": "run_llm_again"}
    turns = ["finish", *notes(1)], notes(2)
    await run_openai(openai_agent(scheduler, *turns, tools=[note], **options))
    assert log == [2]


async def test_calls_that_need_the_sdks_approval_wait_for_it_and_keep_their_order(scheduler):
    async def is_large(ctx, arguments, call_id):
        return arguments["n"] not in (0, "1")

    asking = function_tool(note, needs_approval=is_large)
    agent = openai_agent(scheduler, notes(0, "1", 2, 3), tools=[asking])
    paused = await run_openai(agent)
    assert log == [0]  # "1" is not what the tool would get, so the SDK asks whatever the policy
    state = paused.to_state()
    for decide, item in zip(
        [state.approve, state.reject, state.approve], paused.interruptions, strict=True
    ):
        decide(item)
    assert (await run_openai(agent, state)).final_output == "Done."
    assert log == [0, 1, 3]


@pytest.mark.parametrize("options", [{}, {"hooks": None}], ids=["hook", "no hook"])
@pytest.mark.parametrize("name", ["ask", "delegate"])
async def test_a_paused_write_holds_back_later_writes_and_no_read(scheduler, options, name):
    ask = function_tool(note, name_override="ask", needs_approval=True)
    inner = openai_agent(scheduler, [("ask", {"n": 2})], tools=[ask]).as_tool("delegate", "Ask.")
    tools = [note, ask, inner, function_tool(note, name_override="look")]
    pausing = (name, {"n": 2} if name == "ask" else {"input": "Go."})
    turn = [*notes(1), pausing, *notes(3), ("look", {"n": 4}), ("ask", {"n": 5})]
    hints = {"look": {"read_only": True}}
    agent = openai_agent(scheduler, turn, notes(6), tools=tools, hints=hints, **options)
    paused = await run_openai(agent)
    assert log == [1, 4]
    state = paused.to_state()
    for item in paused.interruptions:
        state.approve(item)
    await run_openai(agent, state)
    assert log == [1, 4, 2, 5, 6]
    assert f"it follows '0.1' ({name}), which was paused" in answers(agent.model.seen)[2].text


async def test_a_write_that_is_denied_for_good_holds_back_later_writes(scheduler):
    ask = function_tool(note, name_override="ask", needs_approval=True)
    agent = openai_agent(scheduler, ["ask"], ["ask", "note"], tools=[ask, note])
    paused = await run_openai(agent)
    (state := paused.to_state()).reject(paused.interruptions[0], always_reject=True)
    await run_openai(agent, state)
    assert log == [] and "which a person denied" in answers(agent.model.seen)[-1].text


async def test_a_write_does_not_overtake_a_tool_that_is_not_scheduled(scheduler):
    agent = openai_agent(scheduler, [*notes(1), ("apart", {"n": 2}), *notes(3)], tools=[note])
    agent.tools.append(function_tool(note, name_override="apart"))
    await run_openai(agent)
    assert sorted(log) == [1, 2]


async def test_a_failure_is_one_to_the_scheduler_and_its_text_is_the_tools_to_choose(scheduler):
    def fail():
        log.append("tried")
        raise ValueError("private")

    tools = [
        function_tool(fail),
        function_tool(fail, name_override="told", failure_error_function=lambda _, e: f"It: {e}"),
        function_tool(fail, name_override="fatal", failure_error_function=None),
    ]
    hints = {"fail": {"stop_after": True}, "told": {"repeatable": True, "retries": 1}}
    agent = openai_agent(scheduler, ["fail", "told"], ["fatal"], tools=tools, hints=hints)
    with pytest.raises(UserError, match="private"):
        await run_openai(agent)
    hidden, told = answers(agent.model.seen)
    assert "private" not in hidden.text and told.text == "It: private" and len(log) == 4


async def test_a_tools_own_timeout_starts_when_it_does(scheduler):
    async def hang():
        await asyncio.Event().wait()

    fatal = function_tool(
        hang, name_override="fatal", timeout=0.01, timeout_behavior="raise_exception"
    )
    tools = [function_tool(hang, timeout=0.6), function_tool(note, timeout=0.5), fatal]
    agent = openai_agent(scheduler, ["hang", "note"], ["fatal"], tools=tools)
    with pytest.raises(ToolTimeoutError):
        await run_openai(agent)
    assert "timed out" in answers(agent.model.seen)[0].text and log == [0]


async def test_a_write_never_overlaps_a_thread_that_a_tools_own_timeout_abandoned(scheduler):
    async def slow():
        await asyncio.to_thread(lambda: time.sleep(0.5) or log.append("slow"))

    tools = [function_tool(slow, timeout=0.1), note]
    await run_openai(openai_agent(scheduler, ["slow"], notes(1), tools=tools))
    assert log == ["slow", 1]


async def test_an_agent_may_be_a_tool_of_another(scheduler):
    inner = openai_agent(scheduler, ["finish"]).as_tool("delegate", "Ask another.")
    agent = openai_agent(scheduler, [("delegate", {"input": "Go."}), "note"], tools=[inner, note])
    result = await run_openai(agent)
    assert [answer.text for answer in answers(result.to_input_list())] == ["Goodbye.", "0"]
    assert result.final_output == "Done."


async def test_one_agent_serves_many_runs_at_once_and_forgets_them(scheduler):
    together = asyncio.Barrier(3)

    async def meet(ctx: RunContextWrapper[int]):
        await asyncio.wait_for(together.wait(), PATIENCE)
        return ctx.context

    agent = openai_agent(scheduler, ["meet"], tools=[meet], hints={"meet": {"read_only": True}})
    gc.collect()
    known = set(openai_agents._AgentRun._by_identity)
    results = await asyncio.gather(*(run_openai(agent, context=n) for n in range(3)))
    assert [result.new_items[1].output for result in results] == [0, 1, 2]
    del results
    await asyncio.sleep(0)
    gc.collect()
    assert set(openai_agents._AgentRun._by_identity) <= known


def test_a_context_that_keeps_its_runs_result_is_freed(scheduler):
    class Session:
        pass

    session, agent = Session(), openai_agent(scheduler, ["note"], tools=[note])
    session.result = asyncio.run(run_openai(agent, context=session))
    session = weakref.ref(session)
    eventually(lambda: gc.collect() is not None and session() is None)


async def test_a_streamed_run_is_scheduled_too(scheduler):
    agent = openai_agent(scheduler, [*notes(1), "finish", *notes(2)], tools=[note])
    result = Runner.run_streamed(agent, "Go.", run_config=RunConfig(tracing_disabled=True))
    async for _ in result.stream_events():
        pass
    assert (result.final_output, log) == ("Goodbye.", [1])


def test_hosted_tools_pass_and_tools_that_cannot_work_are_refused(scheduler):
    assert scheduled_tools(scheduler, [search := WebSearchTool()])[0] is search
    with pytest.raises(ConfigError, match="finish is given twice"):
        scheduled_tools(scheduler, [function_tool(note, name_override="finish")])
    with pytest.raises(ConfigError, match="hints names nose"):
        scheduled_tools(scheduler, [note], {"nose": {"read_only": True}})

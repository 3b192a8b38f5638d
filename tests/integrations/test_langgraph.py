"""LangGraph's and LangChain's own features go on working."""

import asyncio
import base64
import gc
import threading
import weakref
from functools import partial
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, StructuredTool, ToolException
from langchain_core.tools import tool as langchain_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt

from tests.support.agents import GO, ChatModel, answers, graph_of, tool_messages
from tests.support.batches import PATIENCE
from tests.support.images import PNG
from tests.support.waiting import eventually
from toolsched import ConfigError, Scheduler, SpillPolicy, tool
from toolsched.integrations import message_batch
from toolsched.integrations.call_order import MaxWait
from toolsched.integrations.langgraph import ScheduledToolNode, ScheduledToolsMiddleware

THREAD = {"configurable": {"thread_id": "1"}}
log = []


class State(MessagesState):
    user: str


def note(n: int = 0):
    """Log a number."""
    log.append(n)


@tool(stop_after=True)
def finish():
    return "Goodbye."


@tool(name="a.chart")
def chart(config: str = "", self: str = ""):
    return [config + self, PNG]


@pytest.fixture(scope="module")
def scheduler():
    tools = [finish, chart, tool(note, name="ours")]
    scheduler = Scheduler(
        tools, scope=None, backend="inprocess", spill=SpillPolicy(max_inline_bytes=2000)
    )
    with scheduler.open():
        yield scheduler


@pytest.fixture(autouse=True)
def empty_log():
    log.clear()


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    if request.param == "sync":
        return lambda graph, *given, **more: graph.invoke(*given, **more)
    return lambda graph, *given, **more: asyncio.run(graph.ainvoke(*given, **more))


def test_a_tool_gets_what_langgraph_injects(scheduler, invoke):
    def greet(
        user: Annotated[str, InjectedState("user")],
        store: Annotated[BaseStore, InjectedStore()],
        runtime: ToolRuntime,
    ):
        """Say who is there."""
        return f"{user} {type(store).__name__} {runtime.tool_call_id}"

    model = ChatModel(turns=[["greet", ("greet", {"user": "forged"})]])
    graph = graph_of(ScheduledToolNode(scheduler, [greet]), model, State, store=InMemoryStore())
    invoke(graph, GO | {"user": "me"})
    assert answers(model.seen) == [(True, f"me InMemoryStore 0.{n}") for n in range(2)]


@pytest.mark.parametrize("form", [ToolMessage, partial(dict, role="tool")], ids=["object", "dict"])
def test_a_command_updates_the_state_and_its_message_is_bounded(scheduler, invoke, form):
    def rename(id_: Annotated[str, InjectedToolCallId]):
        """Change the user."""
        message = form(content="r" * 9000, tool_call_id=id_)
        return Command(update={"user": "new", "messages": [message]})

    graph = graph_of(ScheduledToolNode(scheduler, [rename]), ChatModel(turns=[["rename"]]), State)
    state = invoke(graph, GO)
    [message] = tool_messages(state["messages"])
    assert state["user"] == "new" and len(message.content) <= 2000
    assert message.response_metadata["toolsched"]["spill"]["locator"] in message.content


def test_a_spill_replaces_text_and_keeps_images_and_artifacts(scheduler, invoke):
    image = {"type": "image", "base64": base64.b64encode(PNG).decode(), "mime_type": "image/png"}

    @langchain_tool(response_format="content_and_artifact")
    def shot():
        """Take a screenshot."""
        return [{"type": "text", "text": "t" * 9000}, image], {"kept": True}

    model = ChatModel(turns=[["shot", ("a_chart", {"config": "A ", "self": "chart"})]])
    invoke(graph_of(ScheduledToolNode(scheduler, [shot]), model), GO)
    theirs, ours = tool_messages(model.seen)
    assert len(theirs.text) <= 2000 and theirs.artifact == {"kept": True}
    assert theirs.content[1:] == ours.content[1:] == [image]
    assert ours.text.startswith("A chart")


def test_a_context_that_keeps_the_history_is_freed(scheduler, invoke):
    class Session:
        pass

    graph = graph_of(ScheduledToolNode(scheduler, [note]), ChatModel(turns=[["note", "ours"], []]))
    session = Session()
    session.history = invoke(graph, GO, context=session)["messages"]
    session = weakref.ref(session)
    eventually(lambda: gc.collect() is not None and session() is None)


def test_a_node_overlaps_as_many_calls_as_the_scheduler_allows(scheduler):
    together = threading.Barrier(10, timeout=PATIENCE)

    def meet():
        """Wait for the others."""
        together.wait()

    node = ScheduledToolNode(scheduler, [meet], hints={"meet": {"read_only": True}})
    graph_of(node, model := ChatModel(turns=[["meet"] * 10])).invoke(GO)
    assert [answer.ok for answer in answers(model.seen)] == [True] * 10


def test_order_and_stops_hold_when_the_graph_limits_concurrency(scheduler, invoke):
    turn = [*(("note", {"n": n}) for n in range(3)), "finish", "note", "note"]
    middleware = [ScheduledToolsMiddleware(scheduler)]
    agent = create_agent(ChatModel(turns=[turn]), [note], middleware=middleware)
    state = invoke(agent, GO, {"max_concurrency": 2})
    assert log == [0, 1, 2]
    assert answers(state["messages"])[-1] == (False, "Skipped: '0.3' (finish) ended the turn.")
    again = invoke(agent, {"messages": [*state["messages"], ("user", "More.")]})
    assert again["messages"][-1].content == "Done."


def test_repeated_ids_and_another_messages_key(scheduler, invoke):
    class Chat(MessagesState):
        chat: list

    graph = StateGraph(Chat)
    graph.add_node("tools", ScheduledToolNode(scheduler, [note], messages_key="chat"))
    graph.add_edge(START, "tools")
    tool_calls = [{"id": "", "name": "note", "args": {"n": n}} for n in (1, 2, 1, 3)]
    state = invoke(graph.compile(), {"chat": [AIMessage("", tool_calls=tool_calls)]})
    assert log == [1, 2, 1, 3] and len(state["chat"]) == 4


def test_an_interrupt_repeats_no_earlier_call_and_holds_back_later_writes(
    scheduler, invoke, monkeypatch
):
    monkeypatch.setattr(message_batch, "MAX_WAIT", MaxWait(0.05, PATIENCE))

    def ask():
        """Ask a person."""
        return interrupt("Sure?")

    model, middleware = (
        ChatModel(turns=[["note", "ask", "note"]]),
        [ScheduledToolsMiddleware(scheduler)],
    )
    agent = create_agent(model, [note, ask], middleware=middleware, checkpointer=InMemorySaver())
    assert invoke(agent, GO, THREAD)["__interrupt__"][0].value == "Sure?"
    invoke(agent, Command(resume="Yes."), THREAD)
    assert answers(model.seen)[1] == (True, "Yes.") and log == [0]
    assert "it follows '0.1' (ask), which was paused" in answers(model.seen)[2].text


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("is_subgraph", [False, True], ids=["graph", "subgraph"])
def test_interrupts_in_a_node_repeat_no_other_call(scheduler, invoke, is_subgraph, durability):
    def ask(times: int):
        """Ask a person."""
        log.append([interrupt("Sure?") for _ in range(times)])

    def rename(id_: Annotated[str, InjectedToolCallId]):
        """Answer with a command."""
        log.append("rename")
        return Command(update={"user": "new", "messages": [ToolMessage("", tool_call_id=id_)]})

    turn = ["rename", ("ask", {"times": 1}), "ours", ("ask", {"times": 2}), ("note", {"n": 1})]
    node, model = ScheduledToolNode(scheduler, [ask, note, rename]), ChatModel(turns=[turn])
    if is_subgraph:
        outer = StateGraph(State).add_node("inner", graph_of(node, model, State))
        graph = outer.add_edge(START, "inner").compile(InMemorySaver())
    else:
        graph = graph_of(node, model, State, checkpointer=InMemorySaver())
    for given in GO, *(Command(resume=reply) for reply in "abc"):
        state = invoke(graph, given, THREAD, durability=durability)
        assert bool(graph.get_state(THREAD).interrupts) == ("__interrupt__" in state)
    assert log == ["rename", ["a"], 0, ["b", "c"], 1] and state["user"] == "new"
    assert [answer.ok for answer in answers(model.seen)] == [True] * 5


@pytest.mark.parametrize(
    ("mode", "step", "decision", "ran"),
    [
        ("batched", 1, "approve", [0, 1]),
        ("batched", 1, "reject", []),
        ("per_call", 1, "approve", [0]),
        ("per_call", -1, "approve", [0]),
    ],
)
def test_no_write_overtakes_one_that_a_person_is_asked_about(
    scheduler, monkeypatch, mode, step, decision, ran
):
    if mode == "per_call":
        monkeypatch.setattr(message_batch, "MAX_WAIT", MaxWait(0.05, 0.05))
    asking = HumanInTheLoopMiddleware({"ours": True}, interrupt_mode=mode)
    middleware = [asking, ScheduledToolsMiddleware(scheduler)][::step]
    model = ChatModel(turns=[["ours", ("note", {"n": 1})]])
    agent = create_agent(model, [note], middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke(GO, THREAD)
    answer = {"type": decision}
    agent.invoke(Command(resume={"decisions": [answer]} if mode == "batched" else answer), THREAD)
    assert log == ran


@pytest.mark.parametrize("step", [1, -1], ids=["listed last", "listed first"])
@pytest.mark.parametrize("name", ["note", "ours"])
def test_a_persons_rejections_and_edits_hold(scheduler, name, step):
    middleware = [HumanInTheLoopMiddleware({name: True}), ScheduledToolsMiddleware(scheduler)]
    model = ChatModel(turns=[[(name, {"n": n}) for n in range(3)]])
    agent = create_agent(model, [note], middleware=middleware[::step], checkpointer=InMemorySaver())
    agent.invoke(GO, THREAD)
    assert log == []
    edit = {"type": "edit", "edited_action": {"name": name, "args": {"n": 9}}}
    decisions = [{"type": "reject"}, edit, {"type": "approve"}]
    agent.invoke(Command(resume={"decisions": decisions}), THREAD)
    assert log == [9, 2]


def test_a_tool_with_a_bare_schema_runs_and_its_handled_error_stops_nothing(scheduler):
    def refuse():
        raise ToolException("Not now.")

    gate = StructuredTool(
        name="gate", func=refuse, args_schema={"type": "object"}, handle_tool_error=True
    )
    node = ScheduledToolNode(scheduler, [gate], hints={"gate": {"stop_after": True}})
    graph_of(node, model := ChatModel(turns=[["gate", "ours"]])).invoke(GO)
    assert answers(model.seen) == [(False, "Error: Not now."), (True, "(no output)")]


def test_tools_that_cannot_work_are_refused(scheduler):
    with pytest.raises(ConfigError, match="two tools share a name"):
        ScheduledToolNode(scheduler, [langchain_tool("ours")(note)])
    with pytest.raises(ConfigError, match="hints names nose"):
        ScheduledToolNode(scheduler, [note], hints={"nose": {"read_only": True}})
    with pytest.raises(ConfigError, match="runs only in a ScheduledToolNode"):
        ScheduledToolNode(scheduler).tools[0].invoke({})


def test_a_node_may_run_one_message_twice(scheduler):
    tool_calls = [{"id": name, "name": name, "args": {}} for name in ("note", "finish")]
    node, messages = ScheduledToolNode(scheduler, [note]), [AIMessage("", tool_calls=tool_calls)]
    for _ in range(2):
        assert node.stopped(node.invoke(messages))
    assert log == [0, 0]


def test_a_node_outside_a_graph_runs_bare_calls_as_one_batch(scheduler, invoke):
    names = ["note", "ours", "finish", "note"]
    bare = [
        {"type": "tool_call", "id": str(n), "name": name, "args": {}}
        for n, name in enumerate(names)
    ]
    state = invoke(ScheduledToolNode(scheduler, [note]), bare)
    assert [answer.ok for answer in answers(state["messages"])] == [True, True, True, False]


def test_calls_sent_one_by_one_are_still_one_batch_after_a_checkpoint(scheduler, invoke):
    def fan_out(state):
        sent = {"__type": "tool_call_with_context", "state": state}  # as `create_react_agent` does
        calls = reversed(state["messages"][-1].tool_calls)
        return [Send("tools", sent | {"tool_call": call}) for call in calls]

    builder = StateGraph(MessagesState)
    builder.add_node("tools", ScheduledToolNode(scheduler, [note]))
    builder.add_conditional_edges(START, fan_out)
    graph = builder.compile(checkpointer=InMemorySaver(), interrupt_before=["tools"])
    tool_calls = [{"id": str(n), "name": "note", "args": {"n": n}} for n in range(3)]
    cut = {"id": "cut", "name": "note", "args": "{"}
    message = AIMessage("", tool_calls=tool_calls, invalid_tool_calls=[cut])
    invoke(graph, {"messages": [message]}, THREAD)
    assert refused(invoke(graph, None, THREAD)["messages"]) == ["cut"]
    assert log == [0, 1, 2]


async def test_cancelling_a_graph_interrupts_its_tool_and_starts_no_more(scheduler):
    started = asyncio.Event()

    async def hang():
        """Never end."""
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            log.append("cancelled")

    graph = graph_of(ScheduledToolNode(scheduler, [hang]), ChatModel(turns=[["hang", "ours"]]))
    task = asyncio.create_task(graph.ainvoke(GO))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log == ["cancelled"]


def refused(messages):
    return [each.tool_call_id for each in tool_messages(messages) if "cut off" in each.text]


@pytest.mark.parametrize("beside", ["ours", "finish", "rename"])
@pytest.mark.parametrize("build", ["node", "middleware"])
def test_each_invalid_call_gets_an_error(scheduler, invoke, build, beside):
    def rename(id_: Annotated[str, InjectedToolCallId]):
        """Answer with a command."""
        return Command(update={"messages": [ToolMessage("Renamed.", tool_call_id=id_)]})

    model = ChatModel(turns=[["cut", beside, "cut"]])
    if build == "node":
        graph = graph_of(ScheduledToolNode(scheduler, [rename]), model)
    else:
        graph = create_agent(model, [rename], middleware=[ScheduledToolsMiddleware(scheduler)])
    messages = invoke(graph, GO)["messages"]
    assert refused(messages) == ["0.0", "0.2"]
    assert [answer.ok for answer in answers(messages)] == [True, False, False]
    assert (messages[-1].content == "Done.") == (beside != "finish")


def test_a_message_of_invalid_calls_alone_is_answered_too(scheduler, invoke):
    model = ChatModel(turns=[["cut"], ["ours"]])
    agent = create_agent(model, middleware=[ScheduledToolsMiddleware(scheduler)])
    messages = invoke(agent, GO)["messages"]
    assert (refused(messages), log, messages[-1].content) == (["0.0"], [0], "Done.")
    assert refused(invoke(ScheduledToolNode(scheduler), messages[:2])) == ["0.0"]

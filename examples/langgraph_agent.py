"""A LangGraph agent that edits one file ten times in one message, and loses no edit.

Needs `pip install '.[langgraph]'`. The model is scripted, so it needs no key.
"""

import tempfile
from pathlib import Path

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime, tools_condition

from toolsched import Hints, Scheduler
from toolsched.integrations.langgraph import ScheduledToolNode


@tool
def append(text: str, runtime: ToolRuntime[Path]) -> None:
    """Add text to the file."""
    runtime.context.write_text(runtime.context.read_text() + text)


@tool
def show(runtime: ToolRuntime[Path]) -> str:
    """Read the file."""
    return runtime.context.read_text()


def scripted(state: MessagesState):
    """A real node would call `model.bind_tools(tools.tools).invoke(state["messages"])`."""
    if len(state["messages"]) > 1:
        return {"messages": AIMessage(f"The file says: {state['messages'][-1].text}")}
    edits = [{"id": f"edit-{n}", "name": "append", "args": {"text": str(n)}} for n in range(10)]
    look = {"id": "look", "name": "show", "args": {}}
    return {"messages": AIMessage("", tool_calls=[*edits, look])}


scheduler = Scheduler([])
tools = ScheduledToolNode(scheduler, [append, show], hints={"show": Hints(read_only=True)})

graph = StateGraph(MessagesState, context_schema=Path)
graph.add_node("model", scripted)
graph.add_node("tools", tools)
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_conditional_edges("tools", tools.stopped, {True: END, False: "model"})

with tempfile.TemporaryDirectory() as folder, scheduler.open() as run:
    (notes := Path(folder, "notes.txt")).touch()
    state = graph.compile().invoke({"messages": "Write the digits."}, context=notes)
    print(state["messages"][-1].text)
    print(run.url)

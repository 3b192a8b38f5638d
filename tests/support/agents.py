"""Real agents around scripted models.

A turn is a list of calls, each a name or a name and arguments. After its turns, a model says
"Done.". Its `seen` holds the messages of its latest request.
"""

import asyncio
from typing import Any, NamedTuple

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from tests.support.batches import calls
from toolsched.integrations.langgraph import ScheduledToolNode, ScheduledToolsMiddleware
from toolsched.integrations.pydantic_ai import ScheduledTools

GO = {"messages": [("user", "Go.")]}


def _next_calls(turns, messages, kind):
    """A turn may be a function of the messages so far."""
    number = sum(isinstance(message, kind) for message in messages)
    turn = turns[number] if number < len(turns) else []
    specs = turn(messages) if callable(turn) else turn
    return [(f"{number}.{call.id}", call.name, call.arguments) for call in calls(*specs)]


def pydantic_model(*turns):
    async def answer(messages, info):
        model.seen = list(messages)
        model.offered = [each.name for each in info.function_tools]
        parts = [
            ToolCallPart(name, arguments, id_)
            for id_, name, arguments in _next_calls(turns, messages, ModelResponse)
        ]
        return ModelResponse(parts or [TextPart("Done.")])

    model = FunctionModel(answer)
    return model


def returns(messages):
    return [part for each in messages for part in each.parts if isinstance(part, ToolReturnPart)]


class ChatModel(BaseChatModel):
    turns: Any
    seen: Any = None
    offered: Any = None
    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        self.offered = [each.name for each in tools]
        return self

    def _generate(self, messages, stop=None, run_manager=None):
        self.seen = list(messages)
        tool_calls = [
            {"id": id_, "name": name, "args": arguments}
            for id_, name, arguments in _next_calls(self.turns, messages, AIMessage)
        ]
        message = AIMessage("" if tool_calls else "Done.", tool_calls=tool_calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def tool_messages(messages):
    return [message for message in messages if isinstance(message, ToolMessage)]


def graph_of(node, model, state=MessagesState, **options):
    bound = model.bind_tools(node.tools)
    graph = StateGraph(state)
    graph.add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", node)
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_conditional_edges("tools", node.stopped, {True: END, False: "model"})
    return graph.compile(**options)


class Answer(NamedTuple):
    ok: bool
    text: str


def answers(messages):
    """The tool results in either framework's messages."""
    if hasattr(messages[0], "parts"):
        parts = returns(messages)
        return [
            Answer(p.outcome == "success", p.model_response_str(wrap_if_error=False)) for p in parts
        ]
    return [Answer(m.status == "success", str(m.text)) for m in tool_messages(messages)]


def _pydantic_ai(scheduler, turns, tools, hints, context):
    model = pydantic_model(*turns)
    agent = Agent(model, tools=tools, capabilities=[ScheduledTools(scheduler, hints=hints)])
    return model, asyncio.run(agent.run("Go.", deps=context)).all_messages()


def _langgraph(build, is_async):
    def converse(scheduler, turns, tools, hints, context):
        graph = build(scheduler, model := ChatModel(turns=turns), tools, hints)
        if is_async:
            return model, asyncio.run(graph.ainvoke(GO, context=context))["messages"]
        return model, graph.invoke(GO, context=context)["messages"]

    return converse


def _node(scheduler, model, tools, hints):
    return graph_of(ScheduledToolNode(scheduler, tools, hints=hints), model)


def _agent(scheduler, model, tools, hints):
    return create_agent(model, tools, middleware=[ScheduledToolsMiddleware(scheduler, hints=hints)])


# Each runs a conversation, and returns the model and the whole history.
FRAMEWORKS = {
    "pydantic-ai": _pydantic_ai,
    "node": _langgraph(_node, is_async=False),
    "async node": _langgraph(_node, is_async=True),
    "create_agent": _langgraph(_agent, is_async=False),
    "async create_agent": _langgraph(_agent, is_async=True),
}

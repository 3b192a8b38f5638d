"""Real agents around scripted models.

A turn is a list of calls, each a name or a name and arguments. After its turns, a model says
"Done.". Its `seen` holds the messages of its latest request. LangChain's model cuts off the
arguments of a call named "cut".
"""

import asyncio
from typing import Any, NamedTuple

import agents
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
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
from toolsched.integrations.openai_agents import MessageOrder, end_on_stop, scheduled_tools
from toolsched.integrations.pydantic_ai import ScheduledTools

GO = {"messages": [("user", "Go.")]}


def _next_calls(turns, messages, kind):
    return _calls_of(turns, sum(isinstance(message, kind) for message in messages), messages)


def _calls_of(turns, number, messages):
    """A turn may be a function of the messages so far."""
    turn = turns[number] if number < len(turns) else []
    specs = turn(messages) if callable(turn) else turn
    return [(f"{number}.{call.id}", call.name, call.arguments) for call in calls(*specs)]


def _described(tools):
    return {each.name: each.description for each in tools}


def pydantic_model(*turns):
    async def answer(messages, info):
        model.seen = list(messages)
        model.offered = _described(info.function_tools)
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
    last_word: Any = None
    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        self.offered = _described(tools)
        return self

    def _generate(self, messages, stop=None, run_manager=None):
        self.seen = list(messages)
        made = [
            {"id": id_, "name": name, "args": arguments}
            for id_, name, arguments in _next_calls(self.turns, messages, AIMessage)
        ]
        message = AIMessage(
            "" if made else "Done.",
            tool_calls=[each for each in made if each["name"] != "cut"],
            invalid_tool_calls=[each | {"args": '{"n":'} for each in made if each["name"] == "cut"],
        )
        return ChatResult(generations=[ChatGeneration(message=message)])


def tool_messages(messages):
    return [message for message in messages if isinstance(message, ToolMessage)]


def graph_of(node, model, state=MessagesState, **options):
    def ask(state, runtime):
        bound = model.bind_tools(node.tools_for(runtime.context))
        return {"messages": [bound.invoke(state["messages"])]}

    graph = StateGraph(state)
    graph.add_node("model", ask)
    graph.add_node("tools", node)
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_conditional_edges("tools", node.stopped, {True: END, False: "model"})
    return graph.compile(**options)


def openai_model(*turns):
    def answer(request):
        model.seen, model.offered = request.input, _described(request.tools)
        number = sum(str(each.get("call_id")).endswith(".0") for each in request.input) // 2
        made = _calls_of(turns, number, request.input)
        output = [function_call(name, arguments, call_id=id_) for id_, name, arguments in made]
        return output or [assistant_message("Done.")]

    model = ScriptedModel([ModelStep.respond(answer)] * 200)
    return model


def openai_agent(scheduler, *turns, tools=(), hints=None, **options):
    options = {"hooks": MessageOrder(), "tool_use_behavior": end_on_stop} | options
    tools = scheduled_tools(scheduler, tools, hints)
    return agents.Agent("test", model=openai_model(*turns), tools=tools, **options)


async def run_openai(agent, input="Go.", context=None, **config):
    config = agents.RunConfig(
        tracing_disabled=True, tool_not_found_behavior="return_error_to_model", **config
    )
    return await agents.Runner.run(agent, input, context=context, run_config=config)


def _openai_answer(output):
    """The SDK gives an output no status."""
    text = output if isinstance(output, str) else output[0]["text"]
    failures = "Error: ", "Skipped: ", "An error occurred", "Tool '"
    return Answer(not text.startswith(failures), text)


class Answer(NamedTuple):
    ok: bool
    text: str


def answers(messages):
    """The tool results in any framework's messages."""
    if isinstance(messages[0], dict):
        outputs = {each["call_id"]: each["output"] for each in messages if "output" in each}
        ids = [each["call_id"] for each in messages if "arguments" in each]
        return [_openai_answer(outputs[id_]) for id_ in ids if id_ in outputs]
    if hasattr(messages[0], "parts"):
        parts = returns(messages)
        return [
            Answer(p.outcome == "success", p.model_response_str(wrap_if_error=False)) for p in parts
        ]
    return [Answer(m.status == "success", str(m.text)) for m in tool_messages(messages)]


def _pydantic_ai(scheduler, turns, tools, hints, context):
    model = pydantic_model(*turns)
    agent = Agent(model, tools=tools, capabilities=[ScheduledTools(scheduler, hints=hints)])
    result = asyncio.run(agent.run("Go.", deps=context))
    model.last_word = result.output
    return model, result.all_messages()


def _openai_agents(**options):
    def converse(scheduler, turns, tools, hints, context):
        agent = openai_agent(scheduler, *turns, tools=tools, hints=hints, **options)
        result = asyncio.run(run_openai(agent, context=context))
        agent.model.last_word = result.final_output
        return agent.model, result.to_input_list()

    return converse


def _langgraph(build, is_async):
    def converse(scheduler, turns, tools, hints, context):
        graph = build(scheduler, model := ChatModel(turns=turns), tools, hints)
        if is_async:
            messages = asyncio.run(graph.ainvoke(GO, context=context))["messages"]
        else:
            messages = graph.invoke(GO, context=context)["messages"]
        notes = (each.response_metadata.get("toolsched", {}) for each in messages)
        model.last_word = next((note["last_word"] for note in notes if note.get("stopped")), None)
        return model, messages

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
    "openai-agents": _openai_agents(),
    "openai-agents without the hook": _openai_agents(hooks=None),
}

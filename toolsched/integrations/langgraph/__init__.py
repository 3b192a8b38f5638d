"""LangGraph: `ScheduledToolNode` for a graph, and `ScheduledToolsMiddleware` for `create_agent`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from toolsched.extras import install_advice

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, hook_config
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.tools import BaseTool
    from langchain_core.utils.pydantic import model_json_schema
    from langgraph.errors import GraphBubbleUp
    from langgraph.prebuilt import ToolNode
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.runtime import Runtime
    from langgraph.types import Command
except ModuleNotFoundError as error:
    advice = install_advice("langgraph", "ScheduledToolNode")
    raise ModuleNotFoundError(advice, name=error.name) from error

from toolsched.core.calls import Request
from toolsched.core.errors import ConfigError
from toolsched.formats.common import field, items
from toolsched.integrations.agent_tools import AgentToolCall, Arguments, Declarations, HintsByName
from toolsched.integrations.definitions import Definitions
from toolsched.integrations.langgraph.batches import (
    BARE_CALLS,
    BatchedCall,
    BatchFinder,
    current_call,
    latest_message,
)
from toolsched.integrations.langgraph.messages import (
    Answer,
    has_stopped,
    own_tool_answer,
    refusals_for,
    rendered,
    tool_message,
)
from toolsched.integrations.langgraph.node_attempt import NodeAttempt
from toolsched.scheduler import Scheduler
from toolsched.tools.render import Rendered

__all__ = ["ScheduledToolNode", "ScheduledToolsMiddleware"]


# A sync graph hands over each call on a thread, by default of a pool too small for a batch.
_THREADS = 256
_DEFINITIONS = "$defs", "definitions"
_SENT = "tool_call_with_context"

_Handler = Callable[[ToolCallRequest], Answer]
_AsyncHandler = Callable[[ToolCallRequest], Awaitable[Answer]]


class ScheduledToolsMiddleware(AgentMiddleware[Any, Any]):
    """Offers the scheduler's tools, and runs each message's calls as one batch. List it last.

    The agent's own tools join that batch. They run alone unless `hints` says otherwise.

    Args:
        hints: For the agent's own tools, by name: `Hints`, or the keywords of `@tool`.
    """

    def __init__(self, scheduler: Scheduler, *, hints: HintsByName | None = None) -> None:
        self._definitions = Definitions(scheduler)
        self.tools = [
            _OfferedTool(name=name, description=d["description"], args_schema=d["input_schema"])
            for name, d in self._definitions.all.items()
        ]
        self._declarations = Declarations(hints, self._definitions.all)
        self._batches = BatchFinder(scheduler, self._declarations)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        tools = self._offered_to(request.runtime.context, request.tools)
        return handler(request.override(tools=tools))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Any]
    ) -> Any:
        return await self.wrap_model_call(request, handler)

    def wrap_tool_call(self, request: ToolCallRequest, handler: _Handler) -> Answer:
        with self._batches.join(request) as batched:
            return self._answer(batched, request, handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: _AsyncHandler) -> Answer:
        with self._batches.join(request) as batched:
            return await self._aanswer(batched, request, handler)

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: Any, runtime: object) -> dict[str, Any] | None:
        messages = self._batches.messages(state)
        update: dict[str, Any] = {"jump_to": "end"} if has_stopped(messages) else {}
        if refusals := refusals_for(messages):
            update["messages"] = refusals
        return update or None

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: Any, runtime: object) -> dict[str, Any] | None:
        """Answer invalid calls. If a message has no others, the agent would end on it."""
        messages = self._batches.messages(state)
        if not (refusals := refusals_for(messages)):
            return None
        is_last = isinstance(messages[-1], AIMessage) and not messages[-1].tool_calls
        return {"messages": refusals} | ({"jump_to": "model"} if is_last else {})

    def _offered_to(self, context: Any, tools: Sequence[Any]) -> list[Any]:
        """The tools, with the scheduler's left out or described as `Scheduler(offer=)` says."""
        if not self._definitions.vary_by_context:
            return list(tools)
        offered, kept = self._definitions.offered_to(context), []
        for tool in tools:
            if not any(tool is each for each in self.tools):
                kept.append(tool)
            elif definition := offered.get(tool.name):
                kept.append(tool.model_copy(update={"description": definition["description"]}))
        return kept

    def _answer(self, batched: BatchedCall, request: ToolCallRequest, handler: _Handler) -> Answer:
        def run(arguments: Arguments) -> Rendered:
            return rendered(handler(_with(request, arguments)), batched)

        if isinstance(request.tool, _OfferedTool):
            return handler(request)
        own, call = self._own_call(request, batched, run)
        return own_tool_answer(batched, own, batched.run(call))

    async def _aanswer(
        self, batched: BatchedCall, request: ToolCallRequest, handler: _AsyncHandler
    ) -> Answer:
        async def run(arguments: Arguments) -> Rendered:
            return rendered(await handler(_with(request, arguments)), batched)

        if isinstance(request.tool, _OfferedTool):
            return await handler(request)
        own, call = self._own_call(request, batched, run)
        return own_tool_answer(batched, own, await batched.arun(call))

    def _own_call(
        self, request: ToolCallRequest, batched: BatchedCall, run: Callable[[Arguments], Any]
    ) -> tuple[AgentToolCall, Request]:
        own = AgentToolCall((GraphBubbleUp,), batched.on_signal)
        call = batched.call(request.tool_call["name"], request.tool_call["args"])
        if request.tool is None and self._definitions.vary_by_context:
            return own, Request(call)  # LangGraph's own error would list every tool
        return own, own.request(call, _schema(request.tool), self._declarations, run)


class ScheduledToolNode(ToolNode):
    """A `ToolNode` that runs each message's calls as one batch.

    Args:
        tools: More tools, as for `ToolNode`. They run alone unless `hints` says otherwise.
        hints: For those tools, by name: `Hints`, or the keywords of `@tool`.
        name, tags, messages_key: As for `ToolNode`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        tools: Sequence[BaseTool | Callable[..., Any]] = (),
        *,
        hints: HintsByName | None = None,
        name: str = "tools",
        tags: list[str] | None = None,
        messages_key: str = "messages",
    ) -> None:
        self._middleware = middleware = ScheduledToolsMiddleware(scheduler, hints=hints)
        self._batches = middleware._batches
        self._batches.messages_key = messages_key
        super().__init__(
            [*tools, *middleware.tools],
            name=name,
            tags=tags,
            messages_key=messages_key,
            wrap_tool_call=self._answer,
            awrap_tool_call=self._aanswer,
        )
        if len(self.tools) < len(tools) + len(middleware.tools):
            raise ConfigError("two tools share a name; give each to the node or to the scheduler")
        if unknown := ", ".join((hints or {}).keys() - self.tools_by_name.keys()):
            raise ConfigError(f"hints names {unknown}, which is not among the node's tools")

    @property
    def tools(self) -> list[BaseTool]:
        """The tools for the model's `bind_tools`. With `Scheduler(offer=)`, use `tools_for`."""
        return list(self.tools_by_name.values())

    def tools_for(self, context: Any) -> list[BaseTool]:
        """The tools that a run with this context may see."""
        return self._middleware._offered_to(context, self.tools)

    def stopped(self, state: Any) -> bool:
        """Whether a `stop_after` call has just ended the turn. For a conditional edge."""
        return has_stopped(self._batches.messages(state))

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        config = _completed(config, input)
        config["max_concurrency"] = config.get("max_concurrency") or _THREADS
        attempt = self._attempt(input, config)
        attempt.load()
        update = super().invoke(input, config, **_runtime(config) | kwargs)
        attempt.raise_if_interrupted()
        return self._with_refusals(input, update)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        config = _completed(config, input)
        attempt = self._attempt(input, config)
        await attempt.aload()
        update = await super().ainvoke(input, config, **_runtime(config) | kwargs)
        await attempt.araise_if_interrupted()
        return self._with_refusals(input, update)

    def _attempt(self, input: Any, config: RunnableConfig) -> NodeAttempt:
        message = latest_message(self._batches.messages(input))
        calls = items(message or config["configurable"][BARE_CALLS], "tool_calls")
        return NodeAttempt(config, [each["id"] for each in calls])

    def _answer(self, request: ToolCallRequest, handler: _Handler) -> Answer:
        attempt = NodeAttempt.of(request)
        with self._batches.join(request) as call, attempt.catching_interrupt(call):
            if call.key not in attempt.answers:
                attempt.answers[call.key] = self._middleware._answer(call, request, handler)
        return attempt.answers[call.key]

    async def _aanswer(self, request: ToolCallRequest, handler: _AsyncHandler) -> Answer:
        attempt = NodeAttempt.of(request)
        with self._batches.join(request) as call, attempt.catching_interrupt(call):
            if call.key not in attempt.answers:
                attempt.answers[call.key] = await self._middleware._aanswer(call, request, handler)
        return attempt.answers[call.key]

    def _with_refusals(self, input: Any, update: Any) -> Any:
        """Add an error for each invalid call. If calls are sent one by one, the last adds them."""
        sent = field(input, "tool_call") if field(input, "__type") == _SENT else None
        messages = self._batches.messages(input["state"] if sent else input)
        refusals, key = refusals_for(messages), self._batches.messages_key
        if not refusals or (sent and sent != items(latest_message(messages), "tool_calls")[-1]):
            return update
        if isinstance(update, dict):
            return update | {key: [*update[key], *refusals]}
        if any(isinstance(each, Command) for each in update):
            return [*update, refusals if isinstance(input, list) else {key: refusals}]
        return [*update, *refusals]


def _completed(config: RunnableConfig | None, input: Any) -> RunnableConfig:
    """The config, with any bare calls of the input as a message that gives their order."""
    config = ensure_config(config)
    calls = [each for each in items(input) if field(each, "type") == "tool_call"]
    config["configurable"][BARE_CALLS] = AIMessage("", tool_calls=calls)
    return config


def _runtime(config: RunnableConfig) -> dict[str, Any]:
    """An empty `runtime=` for a node outside a graph, where `ToolNode` would refuse to run."""
    has_one = any(isinstance(each, Runtime) for each in config["configurable"].values())
    return {} if has_one else {"runtime": Runtime()}


class _OfferedTool(BaseTool):
    """One of the scheduler's tools, as LangChain sees it."""

    def _run(self, /, **arguments: Any) -> ToolMessage:
        batched, request = self._request(arguments)
        return tool_message(batched, self.name, batched.run(request))

    async def _arun(self, /, **arguments: Any) -> ToolMessage:
        batched, request = self._request(arguments)
        return tool_message(batched, self.name, await batched.arun(request))

    def _request(self, arguments: Arguments) -> tuple[BatchedCall, Request]:
        if not (batched := current_call.get(None)):
            raise ConfigError(
                f"'{self.name}' runs only in a ScheduledToolNode or with ScheduledToolsMiddleware"
            )
        return batched, Request(batched.call(self.name, arguments))


def _with(request: ToolCallRequest, arguments: Arguments) -> ToolCallRequest:
    return request.override(tool_call={**request.tool_call, "args": arguments})


def _schema(tool: BaseTool | None) -> dict[str, Any]:
    if tool is None:
        return {}
    if isinstance(schema := tool.tool_call_schema, dict):
        return schema
    # `args` is right for a tool of one string too, but may refer to these definitions.
    defined = model_json_schema(schema).items() if tool.args_schema else ()
    return {key: each for key, each in defined if key in _DEFINITIONS} | {"properties": tool.args}

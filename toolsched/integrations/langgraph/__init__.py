"""LangGraph: `ScheduledToolNode` for a graph, and `ScheduledToolsMiddleware` for `create_agent`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from toolsched.extras import install_advice

try:
    from langchain.agents.middleware import AgentMiddleware, hook_config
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
from toolsched.integrations.guest import (
    Arguments,
    Declarations,
    Guest,
    HintsByName,
    portable_definitions,
    to_its_end,
)
from toolsched.integrations.langgraph.messages import (
    Answer,
    guest_answer,
    has_stopped,
    refusals_for,
    rendered,
    tool_message,
)
from toolsched.integrations.langgraph.seating import (
    BARE_CALLS,
    Seat,
    Seating,
    current_seat,
    latest_message,
)
from toolsched.scheduler import Scheduler
from toolsched.tools.render import Rendered

__all__ = ["ScheduledToolNode", "ScheduledToolsMiddleware"]


# A sync graph hands over each call on a thread, by default of a pool too small for a batch.
_THREADS = 256
_DEFINITIONS = "$defs", "definitions"
_SENT = "tool_call_with_context"


class ScheduledToolsMiddleware(AgentMiddleware[Any, Any]):
    """Offers the scheduler's tools, and runs each message's calls as one batch. List it last.

    The agent's own tools join that batch. They run alone unless `hints` says otherwise.

    Args:
        hints: For the agent's own tools, by name: `Hints`, or the keywords of `@tool`.
    """

    def __init__(self, scheduler: Scheduler, *, hints: HintsByName | None = None) -> None:
        definitions = portable_definitions(scheduler)
        self.tools = [
            _OfferedTool(
                name=d["name"], description=d["description"], args_schema=d["input_schema"]
            )
            for d in definitions
        ]
        self._declarations = Declarations(hints, definitions)
        self._seating = Seating(scheduler)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Answer]
    ) -> Answer:
        def run(arguments: Arguments) -> Rendered:
            return rendered(handler(_with(request, arguments)), seat)

        with self._seating.seat(request) as seat:
            if isinstance(request.tool, _OfferedTool):
                return handler(request)
            guest, call = self._guest(request, seat, run)
            return guest_answer(seat, guest, seat.turn.run(seat.position, call))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Answer]]
    ) -> Answer:
        async def run(arguments: Arguments) -> Rendered:
            work = handler(_with(request, arguments))
            if _is_threaded(request.tool):
                return rendered(await to_its_end(lambda: work, lambda: None), seat)
            return rendered(await work, seat)

        with self._seating.seat(request) as seat:
            if isinstance(request.tool, _OfferedTool):
                return await handler(request)
            guest, call = self._guest(request, seat, run)
            return guest_answer(seat, guest, await seat.turn.arun(seat.position, call))

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: Any, runtime: object) -> dict[str, Any] | None:
        messages = self._seating.messages(state)
        update: dict[str, Any] = {"jump_to": "end"} if has_stopped(messages) else {}
        if refusals := refusals_for(messages):
            update["messages"] = refusals
        return update or None

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: Any, runtime: object) -> dict[str, Any] | None:
        """The agent takes a message whose calls are all invalid for the model's last word."""
        messages = self._seating.messages(state)
        if not (refusals := refusals_for(messages)):
            return None
        is_last = isinstance(messages[-1], AIMessage) and not messages[-1].tool_calls
        return {"messages": refusals} | ({"jump_to": "model"} if is_last else {})

    def _guest(
        self, request: ToolCallRequest, seat: Seat, run: Callable[[Arguments], Any]
    ) -> tuple[Guest, Request]:
        guest = Guest((GraphBubbleUp,))
        call = seat.call(request.tool_call["name"], request.tool_call["args"])
        return guest, guest.request(call, _schema(request.tool), self._declarations, run)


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
        middleware = ScheduledToolsMiddleware(scheduler, hints=hints)
        self._seating = middleware._seating
        self._seating.messages_key = messages_key
        super().__init__(
            [*tools, *middleware.tools],
            name=name,
            tags=tags,
            messages_key=messages_key,
            wrap_tool_call=middleware.wrap_tool_call,
            awrap_tool_call=middleware.awrap_tool_call,
        )
        if len(self.tools) < len(tools) + len(middleware.tools):
            raise ConfigError("two tools share a name; give each to the node or to the scheduler")
        if unknown := ", ".join((hints or {}).keys() - self.tools_by_name.keys()):
            raise ConfigError(f"hints names {unknown}, which is not among the node's tools")

    @property
    def tools(self) -> list[BaseTool]:
        """Every tool, for the model's `bind_tools`."""
        return list(self.tools_by_name.values())

    def stopped(self, state: Any) -> bool:
        """Whether a `stop_after` call has just ended the turn. For a conditional edge."""
        return has_stopped(self._seating.messages(state))

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        config = _completed(config, input)
        config["max_concurrency"] = config.get("max_concurrency") or _THREADS
        update = super().invoke(input, config, **_runtime(config) | kwargs)
        return self._with_refusals(input, update)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        config = _completed(config, input)
        update = await super().ainvoke(input, config, **_runtime(config) | kwargs)
        return self._with_refusals(input, update)

    def _with_refusals(self, input: Any, update: Any) -> Any:
        """Of calls that are sent one by one, the message's last brings them."""
        sent = field(input, "tool_call") if field(input, "__type") == _SENT else None
        messages = self._seating.messages(input["state"] if sent else input)
        refusals, key = refusals_for(messages), self._seating.messages_key
        if not refusals or (sent and sent != items(latest_message(messages), "tool_calls")[-1]):
            return update
        if isinstance(update, dict):
            return update | {key: [*update[key], *refusals]}
        if any(isinstance(each, Command) for each in update):
            return [*update, refusals if isinstance(input, list) else {key: refusals}]
        return [*update, *refusals]


def _completed(config: RunnableConfig | None, input: Any) -> RunnableConfig:
    """A node takes bare calls too, and the state may have no message to give their order."""
    config = ensure_config(config)
    calls = [each for each in items(input) if field(each, "type") == "tool_call"]
    config["configurable"][BARE_CALLS] = AIMessage("", tool_calls=calls)
    return config


def _runtime(config: RunnableConfig) -> dict[str, Any]:
    """Outside a graph there is none, and `ToolNode` would refuse to run."""
    has_one = any(isinstance(each, Runtime) for each in config["configurable"].values())
    return {} if has_one else {"runtime": Runtime()}


class _OfferedTool(BaseTool):
    """One of the scheduler's tools, as LangChain sees it."""

    def _run(self, /, **arguments: Any) -> ToolMessage:
        seat, request = self._request(arguments)
        return tool_message(seat, self.name, seat.turn.run(seat.position, request))

    async def _arun(self, /, **arguments: Any) -> ToolMessage:
        seat, request = self._request(arguments)
        return tool_message(seat, self.name, await seat.turn.arun(seat.position, request))

    def _request(self, arguments: Arguments) -> tuple[Seat, Request]:
        if not (seat := current_seat.get(None)):
            raise ConfigError(
                f"'{self.name}' runs only in a ScheduledToolNode or with ScheduledToolsMiddleware"
            )
        return seat, Request(seat.call(self.name, arguments))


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


def _is_threaded(tool: BaseTool | None) -> bool:
    has_no_arun = getattr(type(tool), "_arun", None) is BaseTool._arun
    return has_no_arun or getattr(tool, "coroutine", True) is None

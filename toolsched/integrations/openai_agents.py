"""The OpenAI Agents SDK: `Agent(tools=scheduled_tools(scheduler, tools))`."""

import copy
import inspect
import json
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from typing import Any

from toolsched.extras import install_advice

try:
    from agents import (
        AgentHooks,
        FunctionTool,
        FunctionToolResult,
        ItemHelpers,
        ModelResponse,
        RunContextWrapper,
        Tool,
        ToolsToFinalOutputResult,
        ToolTimeoutError,
        function_tool,
    )
    from agents import tool as sdk
    from agents.tool_context import ToolContext
    from agents.util._approvals import evaluate_function_tool_approval
except ModuleNotFoundError as error:
    advice = install_advice("openai-agents", "scheduled_tools")
    raise ModuleNotFoundError(advice, name=error.name) from error

from toolsched.core.calls import Call, Request, Result, last_word
from toolsched.core.errors import ConfigError, ToolError
from toolsched.formats.common import encoded, field, items
from toolsched.integrations.guest import (
    Arguments,
    Declarations,
    Guest,
    HintsByName,
    portable_definitions,
    to_its_end,
    with_blocks,
)
from toolsched.integrations.message_batch import MessageBatch, final_text
from toolsched.scheduler import Scheduler
from toolsched.threads import is_async
from toolsched.tools.arguments import parse
from toolsched.tools.render import Rendered
from toolsched.values.references import BadArguments

__all__ = ["MessageOrder", "end_on_stop", "scheduled_tools"]


def scheduled_tools(
    scheduler: Scheduler,
    tools: Iterable[Tool | Callable[..., Any]] = (),
    hints: HintsByName | None = None,
) -> list[Tool]:
    """The agent's own tools and the scheduler's, with each message's calls run as one batch.

    Args:
        tools: The SDK's tools, or plain functions. Any but a function tool is left as it is.
        hints: For those tools, by name: `Hints`, or the keywords of `@tool`.
    """
    definitions = portable_definitions(scheduler)
    declarations = Declarations(hints, definitions)
    own: list[Any] = [function_tool(each) if inspect.isroutine(each) else each for each in tools]
    names = {each.name for each in own if isinstance(each, FunctionTool)}
    if shared := ", ".join(each["name"] for each in definitions if each["name"] in names):
        raise ConfigError(f"{shared} is given twice; give each tool to the scheduler or in tools=")
    if unknown := ", ".join((hints or {}).keys() - names):
        raise ConfigError(f"hints names {unknown}, which is not among the function tools given")
    guests = [
        _Own(scheduler, each, declarations).stand_in() if isinstance(each, FunctionTool) else each
        for each in own
    ]
    offered = [
        FunctionTool(
            each["name"],
            each["description"],
            each["input_schema"],
            _Scheduled(scheduler).invoke,
            strict_json_schema=False,
        )
        for each in definitions
    ]
    return [*guests, *offered]


class MessageOrder(AgentHooks[Any]):
    """`Agent(hooks=MessageOrder())` keeps a message's order, whatever delays one of its calls."""

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Any, response: ModelResponse
    ) -> None:
        calls = [each for each in response.output if each.type == "function_call"]
        schedulers = {
            each.name: owner.scheduler
            for each in agent.tools
            if isinstance(owner := field(field(each, "on_invoke_tool"), "__self__"), _Scheduled)
        }
        await _AgentRun.of(context).announce(
            [(each.call_id, schedulers[each.name]) for each in calls if each.name in schedulers],
            context.context,
        )


def end_on_stop(
    context: RunContextWrapper[Any], results: list[FunctionToolResult]
) -> ToolsToFinalOutputResult:
    """`Agent(tool_use_behavior=end_on_stop)` ends the run with a `stop_after` call's text."""
    stopper = _AgentRun.of(context).stopper
    ids = {field(field(each.run_item, "raw_item"), "call_id") for each in results}
    if stopper and stopper.id in ids:
        return ToolsToFinalOutputResult(is_final_output=True, final_output=final_text(stopper))
    return ToolsToFinalOutputResult(is_final_output=False)


class _AgentRun:
    """The latest message of one `Runner.run`. Unannounced, it is the calls that overlap."""

    _by_identity: dict[int, "_AgentRun"] = {}

    def __init__(self, identity: object) -> None:
        self.stopper: Result | None = None
        self._identity = identity  # kept, so that its id is not used again
        self._turns: dict[Scheduler, MessageBatch] = {}
        self._announced: dict[str, int] = {}
        self._positions = count()

    @classmethod
    def of(cls, context: RunContextWrapper[Any]) -> "_AgentRun":
        # The one thing that a run's contexts share with each other, and not with a nested run's.
        identity = context._tool_invocations
        if id(identity) not in cls._by_identity:
            cls._by_identity[id(identity)] = cls(identity)
            weakref.finalize(context.usage, cls._by_identity.pop, id(identity))
        return cls._by_identity[id(identity)]

    async def announce(self, calls: list[tuple[str, Scheduler]], context: Any) -> None:
        for turn in self._turns.values():
            await turn.end()
        self._turns = {scheduler: _turn(scheduler, context) for _, scheduler in calls}
        self._announced = {id_: next(self._positions) for id_, _ in calls}
        for id_, scheduler in calls:
            self._turns[scheduler].line.expect(self._announced[id_])

    def seat(self, scheduler: Scheduler, context: ToolContext[Any]) -> tuple[MessageBatch, int]:
        turn = self._turns.get(scheduler)
        if turn and context.tool_call_id in self._announced:
            return turn, self._announced.pop(context.tool_call_id)
        if not (turn and turn.callers):
            turn = self._turns[scheduler] = _turn(scheduler, context.context)
        return turn, next(self._positions)


def _turn(scheduler: Scheduler, context: Any) -> MessageBatch:
    return MessageBatch(scheduler, context, patience=1)


class _Scheduled:
    """Stands behind one of the scheduler's tools."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    async def invoke(self, context: ToolContext[Any], text: str) -> Any:
        turn, result = await self._run(context, _request(context, text))
        shown = turn.album.fit(result)
        urls = [f"data:{image.mime_type};base64,{encoded(image)}" for image in shown.images]
        return with_blocks(shown, [{"type": "image", "image_url": url} for url in urls])

    async def _run(
        self, context: ToolContext[Any], request: Request
    ) -> tuple[MessageBatch, Result]:
        agent_run = _AgentRun.of(context)
        turn, position = agent_run.seat(self.scheduler, context)
        result = await turn.arun(position, request)
        if last_word(result) is not None:
            agent_run.stopper = result
        return turn, result


class _Own(_Scheduled):
    """Stands behind one of the agent's own tools."""

    def __init__(
        self, scheduler: Scheduler, tool: FunctionTool, declarations: Declarations
    ) -> None:
        super().__init__(scheduler)
        self._tool = tool
        self._declarations = declarations
        # The scheduler has to see a failure, which the SDK would turn into an ordinary output.
        self._raising = sdk.set_function_tool_failure_error_function(copy.copy(tool), None)
        self._raising.timeout_behavior = "raise_exception"
        function = getattr(tool, "__wrapped__", None)
        self._is_threaded = function is not None and not is_async(function)

    def stand_in(self) -> FunctionTool:
        tool = copy.copy(self._tool)
        tool.on_invoke_tool = self.invoke
        tool.timeout_seconds = None  # it starts when the call does, and not while it waits
        if callable(tool.needs_approval):
            tool.needs_approval = self._needs_approval
        return tool

    async def invoke(self, context: ToolContext[Any], text: str) -> Any:
        async def handler(arguments: Arguments) -> Rendered:
            work = sdk.invoke_function_tool(
                function_tool=self._raising, context=context, arguments=json.dumps(arguments)
            )
            value = await (to_its_end(lambda: work, lambda: None) if self._is_threaded else work)
            return Rendered(value, _text(context, value))

        guest, request = Guest((Exception,)), _request(context, text)
        schema = self._tool.params_json_schema
        hosted = guest.request(request.call, schema, self._declarations, handler)
        _, result = await self._run(context, replace(hosted, fault=request.fault))
        is_typed = self._tool.output_json_schema is not None  # no other text would pass for it
        if result.status != "ok":
            error = guest.signal or (ToolError(result.output) if is_typed else None)
            return await self._failure(context, error) if error else result.output
        if is_typed or not result.spill:
            return result.value
        blocks = [each for each in _blocks(context, result.value) if each["type"] != "input_text"]
        return with_blocks(result, [b | {"type": b["type"].removeprefix("input_")} for b in blocks])

    async def _needs_approval(
        self, context: RunContextWrapper[Any], arguments: Arguments, call_id: str
    ) -> bool:
        """The SDK also asks a person if the real tool's check would change the arguments."""
        text = json.dumps(arguments)
        verdict = await evaluate_function_tool_approval(self._tool, context, text, call_id)
        return verdict.outcome != "invoke"

    async def _failure(self, context: ToolContext[Any], error: Any) -> Any:
        """What the tool's own settings make of an error: a text for the model, or the run's end."""
        tool = self._tool
        if not isinstance(error, ToolTimeoutError):
            text: Any = await sdk.maybe_invoke_function_tool_failure_error_function(
                function_tool=tool, context=context, error=error
            )
        elif tool.timeout_behavior == "raise_exception":
            text = None
        else:
            describe = tool.timeout_error_function
            text = describe(context, error) if describe else str(error)
        if text is None:
            raise error
        return await text if inspect.isawaitable(text) else text


def _request(context: ToolContext[Any], text: str) -> Request:
    call = Call(id=context.tool_call_id, name=context.tool_name)
    try:
        return Request(call.model_copy(update={"arguments": parse(text)}))
    except BadArguments as error:
        return Request(call, fault=str(error))


def _blocks(context: ToolContext[Any], value: Any) -> list[Any]:
    """A tool's value as the model would get it."""
    assert context.tool_call
    sent = ItemHelpers.tool_call_output_item(context.tool_call, value)["output"]
    return list(items(sent)) or [{"type": "input_text", "text": sent}]


def _text(context: ToolContext[Any], value: Any) -> str:
    return "\n".join(each["text"] for each in _blocks(context, value) if "text" in each)

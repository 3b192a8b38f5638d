"""The OpenAI Agents SDK: `Agent(tools=scheduled_tools(scheduler, tools))`."""

import copy
import inspect
import json
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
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
        ToolInputGuardrail,
        ToolInputGuardrailData,
        ToolsToFinalOutputResult,
        ToolTimeoutError,
        function_tool,
    )
    from agents import tool as sdk
    from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
    from agents.tool_context import ToolContext
    from agents.util._approvals import evaluate_function_tool_approval
except ModuleNotFoundError as error:
    advice = install_advice("openai-agents", "scheduled_tools")
    raise ModuleNotFoundError(advice, name=error.name) from error

from toolsched.core.calls import DENIED, Call, Request, Result, last_word
from toolsched.core.errors import ConfigError, ToolError
from toolsched.formats.common import encoded, field, items
from toolsched.formats.openai_responses import is_barrier
from toolsched.integrations.agent_tools import (
    AgentToolCall,
    Arguments,
    Declarations,
    HintsByName,
    with_blocks,
)
from toolsched.integrations.definitions import Definitions
from toolsched.integrations.message_batch import MessageBatch, final_text
from toolsched.scheduler import Scheduler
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
    definitions = Definitions(scheduler)
    declarations = Declarations(hints, definitions.all)
    own: list[Any] = [function_tool(each) if inspect.isroutine(each) else each for each in tools]
    names = {each.name for each in own if isinstance(each, FunctionTool)}
    if shared := ", ".join(name for name in definitions.all if name in names):
        raise ConfigError(f"{shared} is given twice; give each tool to the scheduler or in tools=")
    if unknown := ", ".join((hints or {}).keys() - names):
        raise ConfigError(f"hints names {unknown}, which is not among the function tools given")
    wrapped = [
        _OwnTool(scheduler, each, declarations).wrapped()
        if isinstance(each, FunctionTool)
        else each
        for each in own
    ]
    return [*wrapped, *(_offered(scheduler, definitions, name) for name in definitions.all)]


def _offered(scheduler: Scheduler, definitions: Definitions, name: str) -> FunctionTool:
    def is_enabled(context: RunContextWrapper[Any], agent: object) -> bool:
        return name in definitions.offered_to(context.context)

    return FunctionTool(
        name,
        definitions.fixed_description(name),
        definitions.all[name]["input_schema"],
        _ScheduledTool(scheduler).invoke,
        strict_json_schema=False,
        is_enabled=is_enabled if definitions.vary_by_context else True,
    )


class MessageOrder(AgentHooks[Any]):
    """`Agent(hooks=MessageOrder())` keeps a message's order, whatever delays one of its calls."""

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Any, response: ModelResponse
    ) -> None:
        owners = {
            each.name: field(each.on_invoke_tool, "__self__")
            for each in agent.tools
            if isinstance(each, FunctionTool)
        }
        scheduled = {name: of for name, of in owners.items() if isinstance(of, _ScheduledTool)}
        schedulers = {each.scheduler for each in scheduled.values()}
        batches = await _AgentRun.of(context).announce(response, schedulers)
        for position, item in enumerate(response.output):
            name = field(item, "name") or item.type
            request = _request(field(item, "call_id") or "", name, field(item, "arguments") or "")
            is_function = item.type == "function_call"
            if tool := scheduled.get(name) if is_function else None:
                batch, outline = batches[tool.scheduler], tool.outline(request.call)
                if context.is_tool_approved(name, request.call.id) is False:
                    batch.hold_back(position, outline, DENIED)
                else:
                    batch.expect(position, outline)
            elif (name in owners or agent.mcp_servers) if is_function else _is_local(item):
                for batch in batches.values():
                    batch.hold_back(position, request, "runs apart and may not have ended")


def _is_local(item: Any) -> bool:
    """Whether the SDK runs an item on this machine, such as a shell command."""
    return item.type == "custom_tool_call" or is_barrier(item)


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
    """The batches of the latest message of one `Runner.run`, one for each scheduler."""

    _by_identity: dict[int, "_AgentRun"] = {}

    def __init__(self, call_ids: Collection[str]) -> None:
        self.stopper: Result | None = None
        self.paused: set[str] = set()
        self._call_ids = call_ids  # the SDK adds those of a message before it runs any of them
        self._batches: dict[Scheduler, MessageBatch] = {}
        self._positions: dict[str, int] = {}
        self._seen = 0

    @classmethod
    def of(cls, context: RunContextWrapper[Any]) -> "_AgentRun":
        # The one thing that a run's contexts share with each other, and not with a nested run's.
        identity = context._tool_invocations
        if id(identity) not in cls._by_identity:
            cls._by_identity[id(identity)] = cls(identity)
            weakref.finalize(context.usage, cls._by_identity.pop, id(identity))
        return cls._by_identity[id(identity)]

    async def announce(
        self, response: ModelResponse, schedulers: Iterable[Scheduler]
    ) -> dict[Scheduler, MessageBatch]:
        """End the last message's batches, and begin those of this one."""
        for batch in self._batches.values():
            await batch.end()
        self._batches = {each: MessageBatch(each) for each in schedulers}
        self._positions = {field(each, "call_id"): at for at, each in enumerate(response.output)}
        return self._batches

    def find(self, scheduler: Scheduler, call_id: str) -> tuple[MessageBatch, int]:
        """A call's batch, and its position there."""
        if call_id not in self._positions and len(self._call_ids) != self._seen:
            self._batches, self._seen = {}, len(self._call_ids)  # a message that was not announced
            self._positions = {}
        if call_id not in self._positions:
            known = list(self._call_ids)
            self._positions[call_id] = known.index(call_id) if call_id in known else len(known)
        if scheduler not in self._batches:
            self._batches[scheduler] = MessageBatch(scheduler)
        return self._batches[scheduler], self._positions[call_id]


class _ScheduledTool:
    """Runs the calls of one of the scheduler's tools."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def outline(self, call: Call) -> Request:
        return Request(call)

    async def invoke(self, context: ToolContext[Any], text: str) -> Any:
        batch, result = await self._run(
            context, _request(context.tool_call_id, context.tool_name, text)
        )
        shown = batch.album.fit(result)
        urls = [f"data:{image.mime_type};base64,{encoded(image)}" for image in shown.images]
        return with_blocks(shown, [{"type": "image", "image_url": url} for url in urls])

    def _find(self, context: RunContextWrapper[Any], call_id: str) -> tuple[MessageBatch, int]:
        return _AgentRun.of(context).find(self.scheduler, call_id)

    async def _run(
        self, context: ToolContext[Any], request: Request
    ) -> tuple[MessageBatch, Result]:
        agent_run, call_id = _AgentRun.of(context), context.tool_call_id
        batch, position = self._find(context, call_id)
        if call_id in agent_run.paused:
            agent_run.paused.clear()
            batch.resume()
        result = await batch.arun(position, request, context.context)
        if last_word(result) is not None:
            agent_run.stopper = result
        return batch, result


class _OwnTool(_ScheduledTool):
    """Runs the calls of one of the agent's own tools, and sees when the SDK will not."""

    def __init__(
        self, scheduler: Scheduler, tool: FunctionTool, declarations: Declarations
    ) -> None:
        super().__init__(scheduler)
        self._tool = tool
        self._declarations = declarations
        # The scheduler has to see a failure, which the SDK would turn into an ordinary output.
        self._raising = sdk.set_function_tool_failure_error_function(copy.copy(tool), None)
        self._raising.timeout_behavior = "raise_exception"

    def outline(self, call: Call) -> Request:
        return self._declarations.outline(call)

    def wrapped(self) -> FunctionTool:
        tool = copy.copy(self._tool)
        tool.on_invoke_tool = self.invoke
        tool.timeout_seconds = None  # it starts when the call does, and not while it waits
        if tool.needs_approval:
            tool.needs_approval = self._needs_approval
        if tool.tool_input_guardrails:
            tool.tool_input_guardrails = [*map(self._watched, tool.tool_input_guardrails)]
        return tool

    async def invoke(self, context: ToolContext[Any], text: str) -> Any:
        async def handler(arguments: Arguments) -> Rendered:
            value = await sdk.invoke_function_tool(
                function_tool=self._raising, context=context, arguments=json.dumps(arguments)
            )
            if _has_paused_agent(context):
                self._pause(context, request.call)
            return Rendered(value, _text(context, value))

        own = AgentToolCall((Exception,))
        request = _request(context.tool_call_id, context.tool_name, text)
        schema = self._tool.params_json_schema
        hosted = own.request(request.call, schema, self._declarations, handler)
        _, result = await self._run(context, replace(hosted, fault=request.fault))
        is_typed = self._tool.output_json_schema is not None  # no other text would pass for it
        if result.status != "ok":
            error = own.signal or (ToolError(result.output) if is_typed else None)
            return await self._failure(context, error) if error else result.output
        if is_typed or not result.spill:
            return result.value
        blocks = [each for each in _blocks(context, result.value) if each["type"] != "input_text"]
        return with_blocks(result, [b | {"type": b["type"].removeprefix("input_")} for b in blocks])

    async def _needs_approval(
        self, context: RunContextWrapper[Any], arguments: Arguments, call_id: str
    ) -> bool:
        """Whether the SDK must ask a person about a call, which then holds back later writes.

        The real tool decides, since the SDK also asks if its check would change the arguments.
        """
        call = Call(id=call_id, name=self._tool.name, arguments=arguments)
        batch, position = self._find(context, call_id)
        batch.expect(position, self.outline(call))
        text = json.dumps(arguments)
        verdict = await evaluate_function_tool_approval(self._tool, context, text, call_id)
        if is_needed := verdict.outcome != "invoke":
            self._pause(context, call)
        return is_needed

    def _pause(self, context: RunContextWrapper[Any], call: Call) -> None:
        batch, position = self._find(context, call.id)
        batch.hold_back(position, self.outline(call))
        _AgentRun.of(context).paused.add(call.id)

    def _watched(self, guardrail: ToolInputGuardrail[Any]) -> ToolInputGuardrail[Any]:
        """The guardrail, made to tell the batch when it answers a call."""

        async def run(data: ToolInputGuardrailData) -> Any:
            verdict = await guardrail.run(data)
            if verdict.behavior["type"] != "allow":
                batch, position = self._find(data.context, data.context.tool_call_id)
                batch.forget(position)
            return verdict

        return ToolInputGuardrail(run, guardrail.get_name())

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


def _has_paused_agent(context: ToolContext[Any]) -> bool:
    """Whether the tool is an agent that has stopped to ask for an approval."""
    assert context.tool_call
    scope = get_agent_tool_state_scope(context)
    inner_run = peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return bool(field(inner_run, "interruptions"))


def _request(call_id: str, name: str, text: str) -> Request:
    call = Call(id=call_id, name=name)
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

"""Pydantic AI: `Agent(model, capabilities=[ScheduledTools(scheduler)])`."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

from toolsched.extras import install_advice

try:
    from pydantic_ai import RunContext, Tool, ToolDefinition, exceptions
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.messages import (
        BinaryContent,
        ModelResponse,
        TextPart,
        ToolCallPart,
        ToolReturn,
        ToolReturnPart,
    )
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
except ModuleNotFoundError as error:
    advice = install_advice("pydantic-ai", "ScheduledTools")
    raise ModuleNotFoundError(advice, name=error.name) from error

from toolsched.core.calls import Call, Request, Result
from toolsched.core.errors import ToolError
from toolsched.formats.common import output
from toolsched.integrations.agent_tools import AgentToolCall, Arguments, Declarations, HintsByName
from toolsched.integrations.call_order import MaxWait
from toolsched.integrations.definitions import Definitions
from toolsched.integrations.message_batch import MessageBatch, final_text
from toolsched.scheduler import Scheduler
from toolsched.tools.arguments import parse
from toolsched.tools.render import Rendered
from toolsched.values.references import BadArguments

__all__ = ["ScheduledTools"]

# Long, since the hooks below see every call that Pydantic AI answers or pauses.
_MAX_WAIT = MaxWait(60, 60)
_PAUSES = exceptions.ApprovalRequired, exceptions.CallDeferred
_SIGNALS = (
    *_PAUSES,
    exceptions.ModelRetry,
    exceptions.SkipToolExecution,
    exceptions.UsageLimitExceeded,
    exceptions.UserError,
)


class ScheduledTools(AbstractCapability[Any]):
    """Offers the scheduler's tools, and runs each message's calls as one batch.

    The agent's own tools join that batch. They run alone unless `hints` says otherwise.

    Args:
        hints: For the agent's own tools, by name: `Hints`, or the keywords of `@tool`.
    """

    def __init__(self, scheduler: Scheduler, *, hints: HintsByName | None = None) -> None:
        self._scheduler = scheduler
        self._definitions = Definitions(scheduler)
        self._names = self._definitions.all.keys()
        self._declarations = Declarations(hints, self._names)
        self._begin_message()

    @classmethod
    def get_serialization_name(cls) -> None:
        """A scheduler cannot be written in an agent spec."""

    def get_ordering(self) -> CapabilityOrdering:
        """Outermost, to see a call end whichever hook answers it."""
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        capability = copy.copy(self)
        capability._begin_message()
        return capability

    def get_toolset(self) -> AbstractToolset[Any]:
        return FunctionToolset([self._offer(each) for each in self._definitions.all.values()])

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _ScheduledToolset(toolset, self)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        try:
            return await handler()
        finally:
            await self._batch.end()

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Any,
    ) -> Any:
        """Tell the batch to expect a call. The agent validates them all before it starts any."""
        if not self._positions and not ctx.tool_call_approved:
            self._read_message(ctx)
        if ctx.tool_call_approved:
            self._batch.resume()
        with self._watching(call):
            validated = await handler(_parsed(args) if call.tool_name in self._names else args)
        if tool_def.kind == "function" or ctx.tool_call_approved:
            self._batch.expect(self._positions[call.tool_call_id], self._outline(call))
        return validated

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Any,
    ) -> Any:
        try:
            with self._watching(call):
                return await handler(args)
        finally:
            self._batch.forget(self._positions[call.tool_call_id])

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """After a `stop_after` call, its output stands in for the model's last word."""
        stopper, wanted = self._batch.stopper, request_context.model_request_parameters
        await self._batch.end()
        self._begin_message()
        if stopper and wanted.allow_text_output and not wanted.output_object:
            raise exceptions.SkipModelRequest(ModelResponse([TextPart(final_text(stopper))]))
        return request_context

    def _begin_message(self) -> None:
        self._batch = MessageBatch(self._scheduler, _MAX_WAIT)
        self._positions = defaultdict[str, int](count().__next__)

    def _read_message(self, ctx: RunContext[Any]) -> None:
        """Number the calls, and hold back those that the agent leaves until after the others."""
        responses = (each for each in reversed(ctx.messages) if isinstance(each, ModelResponse))
        for call in next(responses, ModelResponse([])).tool_calls:
            position = self._positions[call.tool_call_id]
            tool_def = ctx.tool_manager and ctx.tool_manager.get_tool_def(call.tool_name)
            if tool_def and tool_def.kind not in ("function", "output"):
                self._batch.hold_back(position, self._outline(call))

    def _outline(self, part: ToolCallPart) -> Request:
        call = Call(id=part.tool_call_id, name=part.tool_name)
        with suppress(BadArguments):
            call = call.model_copy(update={"arguments": parse(part.args)})
        return self._declarations.outline(call)

    @contextmanager
    def _watching(self, call: ToolCallPart) -> Iterator[None]:
        """Hold the call back if a validator or a hook pauses it."""
        try:
            yield
        except Exception as error:
            if isinstance(getattr(error, "deferral", error), _PAUSES):  # a validator's is wrapped
                self._batch.hold_back(self._positions[call.tool_call_id], self._outline(call))
            raise

    def _offer(self, definition: dict[str, Any]) -> Tool[Any]:
        async def run(ctx: RunContext[Any], /, **arguments: Any) -> ToolReturn:
            result = await self._run(ctx, Request(_call(ctx, name, arguments)))
            if result.status != "ok":
                raise exceptions.ToolFailed(result.output)
            result = self._batch.album.fit(result)
            images = [BinaryContent(each.data, media_type=each.mime_type) for each in result.images]
            return _tool_return(result, images)

        def prepare(ctx: RunContext[Any], tool_def: ToolDefinition) -> ToolDefinition | None:
            offered = self._definitions.offered_to(ctx.deps).get(name)
            return replace(tool_def, description=offered["description"]) if offered else None

        name, schema = definition["name"], definition["input_schema"]
        tool = Tool.from_schema(run, name, definition["description"], schema, takes_ctx=True)
        tool.prepare = prepare
        return tool

    async def _run(self, ctx: RunContext[Any], request: Request) -> Result:
        return await self._batch.arun(self._positions[request.call.id], request, ctx.deps)


@dataclass
class _ScheduledToolset(WrapperToolset[Any]):
    """Sends the calls of the agent's own tools through the scheduler."""

    capability: ScheduledTools

    async def call_tool(
        self, name: str, tool_args: Arguments, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if name in self.capability._names:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        async def handler(arguments: Arguments) -> Rendered:
            try:
                value = await self.wrapped.call_tool(name, arguments, ctx, tool)
            except exceptions.ToolFailed as failure:
                raise ToolError(failure.message) from None
            return Rendered(value, _text(value))

        def on_signal(signal: BaseException) -> None:
            if isinstance(signal, _PAUSES):
                capability._batch.hold_back(capability._positions[call.id], request)

        capability, call = self.capability, _call(ctx, name, tool_args)
        own, schema = AgentToolCall(_SIGNALS, on_signal), tool.tool_def.parameters_json_schema
        request = own.request(call, schema, capability._declarations, handler, is_checked=True)
        result = await capability._run(ctx, request)
        if result.status == "ok":
            return _bounded(result) if result.spill else result.value
        if result.spill and isinstance(own.signal, exceptions.ModelRetry):
            raise exceptions.ModelRetry(result.output)
        raise own.signal or exceptions.ToolFailed(result.output)


def _parsed(arguments: Any) -> Arguments:
    try:
        return parse(arguments)
    except BadArguments as error:
        raise exceptions.ToolFailed(f"Error: {error}.") from None


def _call(ctx: RunContext[Any], name: str, arguments: Arguments) -> Call:
    return Call(id=ctx.tool_call_id or "", name=name, arguments=arguments)


def _tool_return(result: Result, files: list[Any]) -> ToolReturn:
    metadata = {"spill": result.spill.model_dump()} if result.spill else None
    return ToolReturn([output(result), *files] if files else output(result), metadata=metadata)


def _taken_apart(value: Any) -> tuple[ToolReturn, ToolReturnPart, list[Any]]:
    """A tool's value as a `ToolReturn`, the part that it becomes, and its further content."""
    whole = value if isinstance(value, ToolReturn) else ToolReturn(value)
    content = [whole.content] if isinstance(whole.content, str) else list(whole.content or ())
    return whole, ToolReturnPart("", whole.return_value), content


def _text(value: Any) -> str:
    _, part, content = _taken_apart(value)
    return "\n".join([part.model_response_str(), *(c for c in content if isinstance(c, str))])


def _bounded(result: Result) -> ToolReturn:
    """The tool's own value, with the preview in place of its text."""
    whole, part, content = _taken_apart(result.value)
    preview = _tool_return(result, part.files)
    return replace(
        whole,
        return_value=preview.return_value,
        content=[each for each in content if not isinstance(each, str)] or None,
        metadata=preview.metadata if whole.metadata is None else whole.metadata,
    )

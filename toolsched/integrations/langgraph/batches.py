"""Finds the batch that a call belongs to, and its position there."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest

from toolsched.core.calls import Call, Request, Result
from toolsched.formats.common import field, items
from toolsched.integrations.agent_tools import Arguments, Declarations
from toolsched.integrations.message_batch import MessageBatch
from toolsched.scheduler import Scheduler

BARE_CALLS = "__toolsched_bare_calls"
RESUMING = "__pregel_resuming"  # set for the first step after an interrupt or a failure


@dataclass(frozen=True)
class BatchedCall:
    """One call of a message, with its batch and its position there."""

    batch: MessageBatch
    position: int
    outline: Request
    context: Any

    @property
    def id(self) -> str:
        return self.outline.call.id

    @property
    def key(self) -> str:
        """Tells the call from the others of its message, whose ids may repeat."""
        return f"{self.position} {self.id}"

    def call(self, name: str, arguments: Arguments) -> Call:
        return Call(id=self.id, name=name, arguments=arguments)

    def run(self, request: Request) -> Result:
        return self.batch.run(self.position, request, self.context)

    async def arun(self, request: Request) -> Result:
        return await self.batch.arun(self.position, request, self.context)

    def on_signal(self, signal: BaseException) -> None:
        if isinstance(signal, GraphInterrupt):
            self.batch.hold_back(self.position, self.outline)


current_call: ContextVar[BatchedCall] = ContextVar("toolsched call")


class _MessageState:
    """A message's batch, and which of its calls LangGraph has yet to hand over."""

    def __init__(self, batch: MessageBatch, calls: Sequence[ToolCall]) -> None:
        self.batch = batch
        self.active = 0
        self._to_come = dict(enumerate(calls))

    def accepts(self, call: ToolCall) -> bool:
        """Whether the call belongs to this run of the message, and not to a repeat of it."""
        return bool(self.active) or any(each["id"] == call["id"] for each in self._to_come.values())

    def take_position(self, call: ToolCall) -> int:
        # Ids may repeat, and other middleware may have changed the arguments or be retrying.
        same_id = [at for at, each in self._to_come.items() if each["id"] == call["id"]]
        position = min(same_id, key=lambda at: self._to_come[at] != call, default=-1)
        self._to_come.pop(position, None)
        return position


class BatchFinder:
    """Brings a message's calls together, though LangGraph may run each as a task of its own."""

    def __init__(self, scheduler: Scheduler, declarations: Declarations) -> None:
        self.messages_key = "messages"
        self._scheduler = scheduler
        self._declarations = declarations
        self._lock = threading.Lock()
        self._states = weakref.WeakValueDictionary[object, _MessageState]()

    def messages(self, state: Any) -> Sequence[Any]:
        return items(state) or items(state, self.messages_key)

    @contextmanager
    def join(self, request: ToolCallRequest) -> Iterator[BatchedCall]:
        """Place a call in its message's batch, and make it `current_call` within the block."""
        call = request.tool_call
        with self._lock:
            state = self._state(request)
            state.active += 1
            position = state.take_position(call)
        outline = self._outline(call)
        batched = BatchedCall(state.batch, position, outline, request.runtime.context)
        token = current_call.set(batched)
        try:
            yield batched
        except GraphInterrupt as interrupt:  # perhaps of middleware, before the call was submitted
            batched.on_signal(interrupt)
            raise
        finally:
            current_call.reset(token)
            state.batch.forget(position)
            with self._lock:
                state.active -= 1

    def _state(self, request: ToolCallRequest) -> _MessageState:
        """Find or make the state of the call's message. It lasts as long as that message."""
        messages, call = self.messages(request.state), request.tool_call
        configurable, latest = request.runtime.config.get("configurable"), latest_message(messages)
        bare, is_resumed = field(configurable, BARE_CALLS), bool(field(configurable, RESUMING))
        message = bare if _holds(bare, call) and not _holds(latest, call) else latest
        # From a checkpoint, each call of a step may get a copy of the message to itself.
        step = field(request.runtime.execution_info, "checkpoint_id")
        key = step, is_resumed, (step and field(message, "id")) or id(message)
        if (state := self._states.get(key)) and state.accepts(call):
            return state
        batch = MessageBatch(self._scheduler)
        state = _MessageState(batch, calls := items(message, "tool_calls"))
        self._announce(batch, calls, messages, is_resumed)
        if message:
            self._states[key] = state
            weakref.finalize(message, lambda kept: None, state)  # holds it for the message
        return state

    def _announce(
        self,
        batch: MessageBatch,
        calls: Sequence[ToolCall],
        messages: Sequence[Any],
        is_resumed: bool,
    ) -> None:
        """Tell the batch which calls are to come, and which were refused beforehand."""
        answers = {each.tool_call_id: each for each in latest_answers(messages)}
        refused: set[str] = set()
        for position, call in enumerate(calls):
            if not (answer := answers.get(call["id"] or "")):
                # A resumed step does not show which of its calls had ended before.
                batch.expect(position, None if is_resumed else self._outline(call))
                if call["name"] in refused:  # approval goes by tool, and leaves no other trace
                    batch.approve(position)
            elif answer.status == "error" and "toolsched" not in answer.response_metadata:
                batch.hold_back(position, self._outline(call), "was refused")
                refused.add(call["name"])

    def _outline(self, call: ToolCall) -> Request:
        return self._declarations.outline(
            Call(id=call["id"] or "", name=call["name"], arguments=call["args"])
        )


def _holds(message: AIMessage | None, call: ToolCall) -> bool:
    return any(each["id"] == call["id"] for each in items(message, "tool_calls"))


def latest_message(messages: Sequence[Any]) -> AIMessage | None:
    return next((each for each in reversed(messages) if isinstance(each, AIMessage)), None)


def latest_answers(messages: Sequence[Any]) -> Iterator[ToolMessage]:
    return takewhile(lambda each: isinstance(each, ToolMessage), reversed(messages))

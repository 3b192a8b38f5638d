"""Finds the turn that a call belongs to, and its position there."""

import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest

from toolsched.core.calls import Call
from toolsched.formats.common import field, items
from toolsched.integrations.guest import Arguments
from toolsched.integrations.message_batch import MessageBatch
from toolsched.scheduler import Scheduler

BARE_CALLS = "__toolsched_bare_calls"


@dataclass(frozen=True)
class Seat:
    """One call's place in its turn."""

    turn: MessageBatch
    position: int
    id: str

    def call(self, name: str, arguments: Arguments) -> Call:
        return Call(id=self.id, name=name, arguments=arguments)


current_seat: ContextVar[Seat] = ContextVar("toolsched seat")


class _Table:
    """A message's turn, with the calls that have yet to take their seats."""

    def __init__(
        self, turn: MessageBatch, calls: Sequence[ToolCall], answered: Collection[str]
    ) -> None:
        self.turn = turn
        self.free = dict(enumerate(calls))
        self.seated = 0
        for position, call in self.free.items():
            if call["id"] not in answered:
                turn.line.expect(position)

    def has_room_for(self, call: ToolCall) -> bool:
        """If not, the message is running again, as it does after an interrupt."""
        return bool(self.seated) or any(each["id"] == call["id"] for each in self.free.values())

    def seat(self, call: ToolCall) -> Seat:
        # Ids may repeat, and other middleware may have changed the arguments or be retrying.
        same_id = [at for at, each in self.free.items() if each["id"] == call["id"]]
        position = min(same_id, key=lambda at: self.free[at] != call, default=-1)
        self.free.pop(position, None)
        self.seated += 1
        return Seat(self.turn, position, call["id"] or "")


class Seating:
    """Finds the turn that a call belongs to. LangGraph may run each call as a task of its own."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.messages_key = "messages"
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._tables = weakref.WeakValueDictionary[object, _Table]()

    def messages(self, state: Any) -> Sequence[Any]:
        return items(state) or items(state, self.messages_key)

    @contextmanager
    def seat(self, request: ToolCallRequest) -> Iterator[Seat]:
        with self._lock:
            table = self._table(request)
            seat = table.seat(request.tool_call)
        token = current_seat.set(seat)
        try:
            yield seat
        finally:
            current_seat.reset(token)
            seat.turn.line.leave(seat.position)
            with self._lock:
                table.seated -= 1

    def _table(self, request: ToolCallRequest) -> _Table:
        """A table lasts as long as the message that it was laid for."""
        messages, call = self.messages(request.state), request.tool_call
        latest = latest_message(messages)
        bare = field(request.runtime.config.get("configurable"), BARE_CALLS)
        message = bare if _holds(bare, call) and not _holds(latest, call) else latest
        # From a checkpoint, each call of a step may get a copy of the message to itself.
        step = field(request.runtime.execution_info, "checkpoint_id")
        key = step, (step and field(message, "id")) or id(message)
        if (table := self._tables.get(key)) and table.has_room_for(call):
            return table
        turn = MessageBatch(self._scheduler, request.runtime.context, patience=1)
        answered = {each.tool_call_id for each in latest_answers(messages)}
        table = _Table(turn, items(message, "tool_calls"), answered)
        if message:
            self._tables[key] = table
            weakref.finalize(message, lambda kept: None, table)
        return table


def _holds(message: AIMessage | None, call: ToolCall) -> bool:
    return any(each["id"] == call["id"] for each in items(message, "tool_calls"))


def latest_message(messages: Sequence[Any]) -> AIMessage | None:
    return next((each for each in reversed(messages) if isinstance(each, AIMessage)), None)


def latest_answers(messages: Sequence[Any]) -> Iterator[ToolMessage]:
    return takewhile(lambda each: isinstance(each, ToolMessage), reversed(messages))

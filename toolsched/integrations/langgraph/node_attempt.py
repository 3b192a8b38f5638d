"""Keeps an `interrupt()` from repeating the other calls of its node.

LangGraph resumes an interrupted node from its start. So the node lets its other calls end, stores
their answers beside the graph's checkpoint, and gives those again when it is resumed.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from uuid import uuid4

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest

from toolsched.integrations.langgraph.batches import RESUMING, BatchedCall, current_call
from toolsched.integrations.langgraph.messages import Answer
from toolsched.integrations.message_batch import PAUSED
from toolsched.values.text import digest

_ATTEMPT = "__toolsched_attempt"
_SCRATCHPAD = "__pregel_scratchpad"


class NodeAttempt:
    """One run of a node. It puts itself in `config`, where its calls find it.

    `call_ids` tells it from the other runs that one task of the graph may make.
    """

    def __init__(self, config: RunnableConfig, call_ids: list[str]) -> None:
        self.answers: dict[str, Answer] = {}  # by `BatchedCall.key`
        self._interrupt: GraphInterrupt | None = None  # the first
        self._interrupted: set[str] = set()
        self._questions = Counter[str]()  # how often each call has called `interrupt()`
        self._task = task = config["configurable"]
        self._saver: BaseCheckpointSaver[Any] | None = task.get("__pregel_checkpointer")
        self._channel = (
            f"__toolsched_answers:{task.get('__pregel_task_id')}:{digest(repr(call_ids))}"
        )
        self._scratchpad = task.get(_SCRATCHPAD)
        task[_ATTEMPT] = self
        if self._scratchpad:
            task[_SCRATCHPAD] = replace(self._scratchpad, interrupt_counter=self._next_question)

    @staticmethod
    def of(request: ToolCallRequest) -> "NodeAttempt":
        attempt: NodeAttempt = request.runtime.config["configurable"][_ATTEMPT]
        return attempt

    @contextmanager
    def catching_interrupt(self, call: BatchedCall) -> Iterator[None]:
        try:
            yield
        except GraphInterrupt as interrupt:
            self._interrupt = self._interrupt or interrupt
            self._interrupted.add(call.key)
            self.answers[call.key] = ToolMessage("", tool_call_id=call.id)  # which nobody will see

    def load(self) -> None:
        if self._saver and self._task.get(RESUMING):
            self._restore(self._saver.get_tuple(self._checkpoint()))

    async def aload(self) -> None:
        if self._saver and self._task.get(RESUMING):
            self._restore(await self._saver.aget_tuple(self._checkpoint()))

    def raise_if_interrupted(self) -> None:
        if self._interrupt:
            if self._saver:
                self._saver.put_writes(self._checkpoint(), self._writes(), str(uuid4()))
            raise self._interrupt

    async def araise_if_interrupted(self) -> None:
        if self._interrupt:
            if self._saver:
                await self._saver.aput_writes(self._checkpoint(), self._writes(), str(uuid4()))
            raise self._interrupt

    def _checkpoint(self) -> RunnableConfig:
        """The config that names the checkpoint of the node's own graph, perhaps a subgraph."""
        namespace = self._task["checkpoint_ns"].rpartition("|")[0]
        id_ = self._task["checkpoint_map"][namespace]
        where = {"checkpoint_ns": namespace, "checkpoint_id": id_}
        return {"configurable": self._task | where}

    def _writes(self) -> list[tuple[str, Any]]:
        ended = {
            key: [answer, self._questions[key]]
            for key, answer in self.answers.items()
            if key not in self._interrupted and not _follows_a_pause(answer)
        }
        return [(self._channel, ended)]

    def _restore(self, saved: CheckpointTuple | None) -> None:
        for _, channel, ended in (saved and saved.pending_writes) or ():
            for key, (answer, questions) in ended.items() if channel == self._channel else ():
                self.answers[key], self._questions[key] = answer, questions
        # LangGraph matches replies to questions by their number, so skip those of ended calls.
        for _ in range(self._questions.total()):
            self._next_number()

    def _next_question(self) -> int:
        self._questions[current_call.get().key] += 1
        return self._next_number()

    def _next_number(self) -> int:
        assert self._scratchpad
        return int(self._scratchpad.interrupt_counter())


def _follows_a_pause(answer: Answer) -> bool:
    """Whether a call was skipped for following a paused write. It runs when the node resumes."""
    if not isinstance(answer, ToolMessage):
        return False
    is_skipped = answer.response_metadata.get("toolsched", {}).get("status") == "skipped"
    return is_skipped and PAUSED in answer.text

"""`Work`: a batch that has been checked, before any server is involved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from toolsched.core.calls import Call, Request
from toolsched.core.graph import Graph, as_calls, link, link_strictly
from toolsched.formats.message import Message

Calls = Iterable[Call | Mapping[str, Any]]


@dataclass(frozen=True)
class Work:
    requests: list[Request]
    graph: Graph
    references: bool
    is_message: bool

    @classmethod
    def of_calls(cls, calls: Calls) -> Self:
        checked = as_calls(calls)
        requests = [Request(call) for call in checked]
        return cls(requests, link_strictly(checked), references=True, is_message=False)

    @classmethod
    def of_message(cls, message: Message, references: bool) -> Self:
        graph = link([request.call for request in message.requests], references=references)
        return cls(message.requests, graph, references, is_message=True)

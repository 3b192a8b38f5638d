"""`ClientTransport`: one way of reaching a server, for the life of one session."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote

from mcp import types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from toolsched.mcp.entry import ServerConfig
from toolsched.values.masking import masked
from toolsched.values.text import describe, label, problems, to_json

Streams = tuple[Any, Any]
"""What `mcp.Client` reads messages from and writes them to."""

_SECRET_NAME = re.compile("(?i)(auth|key|token|secret|passw|cookie)(?!.*(path|file|dir)$)")
_PASSWORD_IN_URL = re.compile("://[^/:@]*:([^/@]+)@")
_SHORTEST_SECRET = 8  # characters; a shorter value would mask plain words


@dataclass
class HttpCall:
    """What a transport over HTTP saw of one call."""

    request_id: types.RequestId | None = None
    status: str = ""  # unless it was the usual one
    is_sent: bool = False  # so a server that cannot be reached to resume the answer has had it
    is_lost: bool = False  # no answer will come, yet the server may be at work on it


current_http_call: ContextVar[HttpCall] = ContextVar("http_call")
"""The SDK sends each request in the context of its caller."""


class ClientTransport(ABC):
    """Carries one session's messages. Once `is_over` is set, no new request uses it."""

    outlives_a_broken_response = False
    knows_modern = True  # whether it can carry the protocol that has no handshake
    may_forget = False  # whether the server can lose the session and stay reachable
    refusal = ""  # the HTTP status of the latest request that was no call, if it was an error

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.is_over = asyncio.Event()
        self.server_ended = asyncio.Event()  # set only where that can be known for certain

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Streams]: ...

    def may_be_forgotten(self, within: float) -> bool:
        """Whether a server that can restart in so many seconds may have lost the session unseen."""
        return False

    def fallback(self) -> "ClientTransport | None":
        """Another transport to try, now that the handshake has failed on this one."""
        return None

    def explain(self, error: BaseException) -> str:
        """Why a request failed, without the credentials that a server or a library has quoted."""
        secrets = [each for each in _credentials(self._given()) if len(each) >= _SHORTEST_SECRET]
        return masked(self._why(error), secrets)

    @abstractmethod
    def _given(self) -> Iterable[tuple[str, str]]:
        """The names and values that the server has been given, any of which may be secret."""

    def _why(self, error: BaseException) -> str:
        """The error's message, with whatever else the transport has seen."""
        if isinstance(error, ValidationError):
            return f"its answer is not valid MCP: {problems(error, 3)}"
        if isinstance(error, MCPError):
            return describe(error.__cause__) if error.__cause__ else _told(error)
        return str(error) if type(error) is TimeoutError else describe(error)


def _credentials(given: Iterable[tuple[str, str]]) -> Iterator[str]:
    """The words of each value whose name suggests a secret, and the secrets within URLs."""
    for name, value in given:
        if _SECRET_NAME.search(name):
            yield from value.split()
        yield from map(unquote, _PASSWORD_IN_URL.findall(value))
        yield from _credentials(parse_qsl(value.partition("?")[2]))


def _told(error: MCPError) -> str:
    """The server's message with its data, which may be a page that the user must visit."""
    match error.data:
        case {"elicitations": [_, *_] as asks} if all(_has_url(each) for each in asks):
            pages = (f"{each['url']} {each.get('message', '')}".strip() for each in asks)
            return "\n".join([f"{error}. Ask the user to visit this, then call again:", *pages])
    return f"{error} {label(to_json(error.data), 4000)}" if error.data else str(error)


def _has_url(ask: Any) -> bool:
    return isinstance(ask, dict) and "url" in ask

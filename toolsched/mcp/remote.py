"""A server at a URL: streamable HTTP, or the older transport of server-sent events."""

import json
import math
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

import anyio
import httpx2
from mcp import types
from mcp.client.oauth import Challenge, OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared.message import SessionMessage

from toolsched.mcp.entry import ServerConfig
from toolsched.mcp.oauth import advice, auth_for
from toolsched.mcp.transport import ClientTransport, Streams, current_http_call


class _RemoteTransport(ClientTransport):
    """A transport over HTTP that watches each response, since the SDK hides its status.

    Only the status tells a refused call from one that may be running.
    """

    may_forget = True

    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        self._tokens: deque[str] = deque(maxlen=10)  # the latest that were sent

    def _given(self) -> Iterable[tuple[str, str]]:
        tokens = (("Authorization", token) for token in self._tokens)
        return [("url", self.config.url), *self.config.headers.items(), *tokens]

    def _why(self, error: BaseException) -> str:
        cause = error if isinstance(error, OAuthError) else error.__cause__
        if isinstance(cause, OAuthError):
            return advice(cause, self.config)
        if isinstance(error, httpx2.HTTPStatusError):  # it quotes the URL, which may hold a key
            return _status(error.response)
        return super()._why(error)

    def _http_client(self) -> httpx2.AsyncClient:
        self._auth = auth_for(self.config)
        return httpx2.AsyncClient(
            auth=self._auth,
            headers=self.config.headers,
            timeout=httpx2.Timeout(30, read=None),  # the tool's own timeout bounds a call
            event_hooks={"request": [self._send], "response": [self._see]},
        )

    async def _send(self, request: httpx2.Request) -> None:
        if (token := request.headers.get("Authorization")) and token not in self._tokens:
            self._tokens.append(token)
        message = json.loads(await request.aread()) if request.method == "POST" else {}
        request.extensions["toolsched.message"] = message
        if message.get("method") == "initialize":  # a modern server's proxy may route by it
            request.headers.setdefault("Mcp-Method", "initialize")
        if message.get("method") == "tools/call" and (http_call := current_http_call.get(None)):
            http_call.request_id = message["id"]
            request.extensions["toolsched.http_call"] = http_call

    async def _see(self, response: httpx2.Response) -> None:
        message = response.request.extensions["toolsched.message"]
        if not {"id", "method"} <= message.keys():
            return
        status = _status(response)
        if http_call := response.request.extensions.get("toolsched.http_call"):
            http_call.is_sent = not response.is_client_error
            http_call.is_lost = await self._is_lost(response)
            http_call.status = status if response.is_error or http_call.is_lost else ""
        else:
            self.refusal = status if response.is_error else ""
        await self._handle(response, message)

    async def _is_lost(self, response: httpx2.Response) -> bool:
        """Whether something on the way gave up on a request that the server may have got."""
        if response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
            with suppress(ValueError):
                types.jsonrpc_message_adapter.validate_json(await response.aread())
                return False  # the server's own last word
        return response.is_server_error or response.status_code in (408, 499)

    @abstractmethod
    async def _handle(self, response: httpx2.Response, request: dict[str, Any]) -> None:
        """See the response to a request before the SDK does."""


class HttpClientTransport(_RemoteTransport):
    """Streamable HTTP: each request is a POST, whose response carries the answer."""

    outlives_a_broken_response = True
    _last_heard: float | None = None  # in a session
    _is_wrong_endpoint = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Streams]:
        async with (
            self._http_client() as http,
            streamable_http_client(
                self.config.url,
                http_client=http,
                max_sse_event_size=None,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def may_be_forgotten(self, within: float) -> bool:
        return self._last_heard is not None and time.monotonic() - self._last_heard >= within

    def fallback(self) -> ClientTransport | None:
        return SseClientTransport(self.config) if self._is_wrong_endpoint else None

    async def _is_lost(self, response: httpx2.Response) -> bool:
        if not response.is_success:
            return await super()._is_lost(response)
        kind = response.headers.get("content-type", "").lower()
        has_answer = kind.startswith(("application/json", "text/event-stream"))
        return response.status_code == HTTPStatus.ACCEPTED or not has_answer

    async def _handle(self, response: httpx2.Response, request: dict[str, Any]) -> None:
        if MCP_SESSION_ID in response.request.headers or MCP_SESSION_ID in response.headers:
            self._last_heard = time.monotonic() if response.is_success else -math.inf
        # At these, the protocol has a client try the older transport.
        self._is_wrong_endpoint = response.status_code in (400, 404, 405)


class SseClientTransport(_RemoteTransport):
    """The older transport: requests are posted, and all answers come on one stream of events."""

    knows_modern = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Streams]:
        self._inbox, received = anyio.create_memory_object_stream[SessionMessage | Exception]()
        async with (
            self._inbox,
            received,
            sse_client(
                self.config.url,
                httpx_client_factory=lambda *_, **__: self._http_client(),
                max_sse_event_size=None,
            ) as (events, outbox),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(self._relay, events)
            yield received, outbox
            tasks.cancel_scope.cancel()

    async def _relay(self, events: AsyncIterable[SessionMessage | Exception]) -> None:
        with self._inbox, suppress(anyio.BrokenResourceError):
            async for event in events:
                await self._inbox.send(event)
        self.is_over.set()

    async def _handle(self, response: httpx2.Response, request: dict[str, Any]) -> None:
        """At an error status the SDK would stop sending, and leave the request unanswered."""
        is_for_oauth = self._auth and Challenge.from_response(response, self.config.url)
        if response.is_error and not is_for_oauth:
            response.status_code = HTTPStatus.ACCEPTED
            error = types.ErrorData(code=types.INTERNAL_ERROR, message="the request failed")
            answer = types.JSONRPCError(jsonrpc="2.0", id=request["id"], error=error)
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await self._inbox.send(SessionMessage(answer))


def _status(response: httpx2.Response) -> str:
    return f"HTTP {response.status_code} {response.reason_phrase}".strip()

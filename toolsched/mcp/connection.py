"""The connection to one MCP server. All but `submit` and `give_up` runs on its own loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

from mcp import Client, types
from mcp.client.oauth import OAuthError
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from toolsched.core.errors import ToolError, ToolInterrupted
from toolsched.mcp.entry import ServerConfig
from toolsched.mcp.listing import each_tool, mend_listings
from toolsched.mcp.overrides import ServerOverride
from toolsched.mcp.remote import HttpClientTransport, SseClientTransport
from toolsched.mcp.session import McpSession, is_unreachable
from toolsched.mcp.stdio import StdioClientTransport
from toolsched.mcp.transport import ClientTransport, HttpCall, current_http_call
from toolsched.threads import never_finalize
from toolsched.tools.progress import reporter

T = TypeVar("T")
_Send = Callable[[Client], Awaitable[T]]

_TRANSPORTS: dict[str, Callable[[ServerConfig], ClientTransport]] = {
    "stdio": StdioClientTransport,
    "http": HttpClientTransport,
    "sse": SseClientTransport,
}
_FASTEST_RESTART = 0.2  # seconds, of a server


class Connection:
    """Connects on first use, and again after the server is lost. It never runs a call twice."""

    def __init__(
        self,
        name: str,
        config: ServerConfig,
        local: ServerOverride,
        loop: Callable[[], asyncio.AbstractEventLoop],
    ) -> None:
        self.name = name
        self.local = local
        prefix = name if local.prefix is None else local.prefix
        self.prefix = prefix and f"{prefix}__"  # of the names of its tools and prompts
        self.offers, self.asks = config.offers, config.asks
        self._loop = loop
        self._config = config
        # Nearly every server knows the handshake, and an older one may die of the newer probe.
        self._mode = "auto" if local.prefer_modern else "legacy"
        self._sessions: list[McpSession] = []
        self._ongoing: set[Future[None]] = set()  # writes that were given up on
        self._closed = asyncio.Event()

    def submit(
        self, method: Callable[..., Coroutine[Any, Any, T]], *args: Any
    ) -> Future[T] | asyncio.Future[T]:
        """Run one of the methods below from any thread."""
        self._check_open()
        return asyncio.run_coroutine_threadsafe(method(*args), self._loop())

    def start_afresh(self) -> None:
        """In a forked child. The sessions so far are the parent's."""
        never_finalize(self._sessions, self._closed)
        self._sessions, self._ongoing, self._closed = [], set(), asyncio.Event()

    async def list_tools(self) -> tuple[list[types.Tool], str | None]:
        """The tools, each once, and why they are not all, if they are not."""
        try:
            session = await self._connect()
        except ToolError as error:
            return [], str(error)
        tools = []
        try:
            async with self._patience():
                async for tool in each_tool(session.client.result(), self.offers):
                    tools.append(tool)
        except Exception as error:
            if not tools:
                session.abort()
            return tools, self._fault(session, "failed to list its tools", error)
        return tools, None

    async def call(
        self, tool: str, arguments: dict[str, Any], read_only: bool
    ) -> types.CallToolResult:
        async def send(client: Client) -> types.CallToolResult:
            return await client.call_tool(tool, arguments, progress_callback=progress_callback())

        return await self._request(send, read_only)

    def give_up(
        self, write: Future[Any] | asyncio.Future[Any], *, is_timed_out: bool
    ) -> Future[None] | None:
        """Cancel a submitted write, from any thread. The future is done once it has ended.

        A server never answers a cancelled request, and only an answer shows that a write has
        ended. So one that merely timed out is first left to finish, for `overtime` seconds.
        """
        return self._outlast(self._give_up, write, self.local.overtime if is_timed_out else 0)

    async def close(self) -> None:
        self._closed.set()
        for session in self._sessions:
            session.abort()
        await asyncio.gather(*(each.task for each in self._sessions), return_exceptions=True)
        for write in list(self._ongoing):
            write.cancel()

    def _client(
        self, transport: ClientTransport, **options: Any
    ) -> AbstractAsyncContextManager[Client]:
        return Client(
            transport.open(),
            mode=self._mode if transport.knows_modern else "legacy",
            cache=None,
            middleware=options.pop("middleware", [mend_listings]),
            validate_tool_results=False,  # a result off its schema still tells what was done
            **options,
        )

    async def _request(self, send: _Send[T], read_only: bool) -> T:
        """Send in the current session, and once more in a new one if the server has lost that."""
        with suppress(SessionNotFoundError):  # a restarted server refuses the request unread
            return await self._use(await self._connect(), send, read_only)
        session = await self._connect()
        try:
            return await self._use(session, send, read_only)
        except SessionNotFoundError as error:
            raise ToolError(self._fault(session, "forgot its new session", error)) from None

    async def _use(self, session: McpSession, send: _Send[T], read_only: bool) -> T:
        request = asyncio.create_task(self._send(session, send, read_only))
        session.requests.add(request)
        request.add_done_callback(session.requests.discard)
        return await request

    async def _send(self, session: McpSession, send: _Send[T], read_only: bool) -> T:
        """Raises `SessionNotFoundError` only where it is safe to send the call again."""
        # A write gets one try, which a stale session would waste.
        is_idle = not read_only and session.transport.may_be_forgotten(_FASTEST_RESTART)
        if is_idle and await session.refuses(_ping) and await self._replace_if_forgotten(session):
            raise SessionNotFoundError(types.INVALID_REQUEST, "it refuses every request")
        current_http_call.set(http_call := HttpCall())
        try:
            return await send(session.client.result())
        except SessionNotFoundError:
            session.transport.is_over.set()
            raise
        except Exception as error:
            is_forgotten = await self._replace_if_forgotten(session)
            if is_forgotten and read_only and not isinstance(error, ConnectionClosedError):
                raise SessionNotFoundError(types.INVALID_REQUEST, str(error)) from None
            raise self._failure(session, http_call, error, read_only) from None

    async def _replace_if_forgotten(self, session: McpSession) -> bool:
        """Whether the server has forgotten the session, in which case a new one is now open.

        Servers say so in many ways, so their words are not read. A session is forgotten if the
        server no longer lists its tools there, yet opens another.
        """
        if not (session.transport.may_forget and await session.refuses(Client.list_tools)):
            return False
        try:
            await self._connect(stale=session)
        except ToolError:
            return False
        session.transport.is_over.set()
        return True

    def _failure(
        self, session: McpSession, http_call: HttpCall, error: Exception, read_only: bool
    ) -> ToolError:
        """The error for a failed request: `ToolInterrupted` if it may have taken effect."""

        def fault(what: str) -> str:
            return self._fault(session, what, error, http_call.status)

        is_broken = isinstance(error, ConnectionClosedError)
        if is_broken and not session.transport.outlives_a_broken_response:
            session.transport.is_over.set()
        if isinstance(error.__cause__, OAuthError):  # it was refused unread, or never sent
            return ToolError(fault("did not get the call"))
        if is_unreachable(error) and not http_call.is_sent:
            return ToolError(fault("cannot be reached"))
        if not (is_broken or (http_call.is_lost and not read_only)):
            return ToolError(fault("failed the call"))
        lost = ToolInterrupted(fault("went away mid-call" if is_broken else "gave no answer"))
        if not (read_only or http_call.request_id is None):
            lost.ongoing = self._outlast(
                session.wait_out_lost, http_call.request_id, self.local.overtime
            )
        return lost

    def _outlast(
        self, wait: Callable[..., Coroutine[Any, Any, None]], *args: Any
    ) -> Future[None] | None:
        """Wait out a write on this connection's loop, as the caller's may end first."""
        if self._closed.is_set():
            return None
        ongoing = asyncio.run_coroutine_threadsafe(wait(*args), self._loop())
        self._ongoing.add(ongoing)
        ongoing.add_done_callback(self._ongoing.discard)
        return ongoing

    async def _give_up(self, write: Future[Any] | asyncio.Future[Any], patience: float) -> None:
        answer, session = asyncio.wrap_future(write), self._current()
        await asyncio.wait([answer], timeout=patience)
        if answer.cancel():
            await (session.wait_out_cancelled if session else asyncio.sleep)(self.local.overtime)
        elif isinstance(lost := answer.exception(), ToolInterrupted) and lost.ongoing:
            await asyncio.wrap_future(lost.ongoing)

    def _current(self, stale: McpSession | None = None) -> McpSession | None:
        live = (each for each in self._sessions if not each.transport.is_over.is_set())
        return next((each for each in live if each is not stale), None)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ToolError(f"the scheduler is closed, and with it the MCP server '{self.name}'")

    async def _connect(
        self, transport: ClientTransport | None = None, stale: McpSession | None = None
    ) -> McpSession:
        """The current session, or else a new one."""
        self._check_open()
        if not (session := self._current(stale)):
            transport = transport or _TRANSPORTS[self._config.transport](self._config)
            session = McpSession(transport, self._client)
            self._sessions.append(session)
            session.task.add_done_callback(lambda _: self._sessions.remove(session))
        try:
            async with self._patience():
                await asyncio.shield(session.client)
        except Exception as error:
            session.abort()
            # The SDK raises `RuntimeError` at a handshake that answers with a newer version.
            is_refusal = type(error) in (MCPError, RuntimeError) and not error.__cause__
            if is_refusal and self._mode == "legacy":
                self._mode = "auto"
                return await self._connect(stale=stale)
            if older := session.transport.fallback():
                with suppress(ToolError):  # the first fault says more
                    return await self._connect(older, stale)
            raise ToolError(self._fault(session, "failed to start", error)) from None
        return session

    @asynccontextmanager
    async def _patience(self) -> AsyncIterator[None]:
        seconds = self.local.start_timeout
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise TimeoutError(f"no answer in {seconds:g} s (start_timeout)") from None

    def _fault(
        self, session: McpSession, what: str, error: Exception, status: str | None = None
    ) -> str:
        status = session.transport.refusal if status is None else status
        text = f"the MCP server '{self.name}' {what}: {session.transport.explain(error)}"
        return f"{text} ({status})" if status else text


async def _ping(client: Client) -> None:
    await client.session.send_ping()


def progress_callback() -> ProgressFnT:
    """Hands a server's progress to the listeners of this context."""
    report = reporter()

    async def callback(progress: float, total: float | None, message: str | None) -> None:
        report(progress, total, message or "")

    return callback

"""The connection to one MCP server. All but `submit` runs on the loop of its `McpServers`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

import httpx2
from mcp import Client, types
from mcp.client.oauth import OAuthError
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from toolsched.core.errors import ToolError, ToolInterrupted
from toolsched.mcp.config import ServerConfig
from toolsched.mcp.listing import each_tool, mend_listings
from toolsched.mcp.overrides import ServerOverride
from toolsched.mcp.remote import HttpClientTransport, SseClientTransport
from toolsched.mcp.stdio import StdioClientTransport
from toolsched.mcp.transport import ClientTransport, Delivery, current_delivery
from toolsched.threads import never_finalize
from toolsched.tools.progress import reporter

T = TypeVar("T")
_Send = Callable[[Client], Awaitable[T]]
_OpenClient = Callable[[ClientTransport], AbstractAsyncContextManager[Client]]

_TRANSPORTS: dict[str, Callable[[ServerConfig], ClientTransport]] = {
    "stdio": StdioClientTransport,
    "http": HttpClientTransport,
    "sse": SseClientTransport,
}
_FASTEST_RESTART = 0.2  # seconds, of a server
_PING_PATIENCE = 2


class _Session:
    """One life of a connection. It has a task, as a client is entered and left in the same one."""

    def __init__(self, config: ServerConfig, open_client: _OpenClient) -> None:
        self.transport = _TRANSPORTS[config.transport](config)
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.users: set[asyncio.Task[Any]] = set()
        self.task = asyncio.create_task(self._live(open_client))

    def abort(self) -> None:
        """End it without waiting for its handshake or its users."""
        self.transport.is_over.set()
        self.task.cancel()

    async def confirm(self) -> None:
        """Raises `SessionNotFoundError` if the server says that it has forgotten the session."""
        try:
            await asyncio.wait_for(self.client.result().session.send_ping(), _PING_PATIENCE)
        except SessionNotFoundError:
            self.transport.is_over.set()
            raise
        except Exception:
            return

    async def _live(self, open_client: _OpenClient) -> None:
        fault: BaseException = ToolError("it was stopped")
        try:
            async with open_client(self.transport) as client:
                self.client.set_result(client)
                await self.transport.is_over.wait()
                if self.users:  # each has an answer or a refusal of its own coming
                    await asyncio.wait(self.users)
        except Exception as error:
            fault = error
        finally:
            self.transport.is_over.set()
            if not self.client.done():
                while isinstance(fault, BaseExceptionGroup):
                    fault = fault.exceptions[0]
                self.client.set_exception(fault)
                self.client.exception()  # there may be nobody left to read it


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
        self.offers = config.offers
        self._loop = loop
        self._config = config
        self._start_timeout = local.start_timeout
        self._overtime = local.overtime
        # Nearly every server knows the handshake, and an older one may die of the newer probe.
        self._mode = "auto" if local.prefer_modern else "legacy"
        self._sessions: list[_Session] = []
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
        self._sessions, self._closed = [], asyncio.Event()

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

    async def catch_up(self) -> None:
        """Wait until the server answers again, and so has read all that was sent before."""
        if session := self._current():
            if cancelled := [each for each in session.users if each.cancelling()]:
                await asyncio.wait(cancelled)  # they tell the server on their way out
            with suppress(Exception):
                await (await asyncio.shield(session.client)).list_tools()

    async def close(self) -> None:
        self._closed.set()
        for session in self._sessions:
            session.abort()
        await asyncio.gather(*(each.task for each in self._sessions), return_exceptions=True)

    def _client(
        self, transport: ClientTransport, **options: Any
    ) -> AbstractAsyncContextManager[Client]:
        return Client(
            transport.open(),
            mode=self._mode,
            cache=None,
            middleware=options.pop("middleware", [mend_listings]),
            validate_tool_results=False,  # a result off its schema still tells what was done
            **options,
        )

    async def _request(self, send: _Send[T], read_only: bool) -> T:
        with suppress(SessionNotFoundError):  # a restarted server refuses the request unread
            return await self._use(await self._connect(), send, read_only)
        session = await self._connect()
        try:
            return await self._use(session, send, read_only)
        except SessionNotFoundError as error:
            raise ToolError(self._fault(session, "forgot its new session", error)) from None

    async def _use(self, session: _Session, send: _Send[T], read_only: bool) -> T:
        request = asyncio.create_task(self._send(session, send, read_only))
        session.users.add(request)
        request.add_done_callback(session.users.discard)
        return await request

    async def _send(self, session: _Session, send: _Send[T], read_only: bool) -> T:
        """Raises `SessionNotFoundError` only where it is safe to send the call again."""
        if not read_only and session.transport.may_be_forgotten(_FASTEST_RESTART):
            await session.confirm()  # a write gets one try, which a stale session would waste
        current_delivery.set(delivery := Delivery())
        try:
            return await send(session.client.result())
        except SessionNotFoundError:
            session.transport.is_over.set()
            raise
        except Exception as error:
            if delivery.is_bad_request and read_only and session.transport.may_be_forgotten(0):
                await session.confirm()
            raise self._failure(session, delivery, error, read_only) from None

    def _failure(
        self, session: _Session, delivery: Delivery, error: Exception, read_only: bool
    ) -> ToolError:
        def fault(what: str) -> str:
            return self._fault(session, what, error, delivery.status)

        is_broken = isinstance(error, ConnectionClosedError)
        if is_broken and not session.transport.outlives_a_broken_response:
            session.transport.is_over.set()
        if isinstance(error.__cause__, OAuthError):  # it was refused unread, or never sent
            return ToolError(fault("did not get the call"))
        if _is_unreachable(error) and not delivery.is_sent:
            return ToolError(fault("cannot be reached"))
        if not (is_broken or (delivery.is_lost and not read_only)):
            return ToolError(fault("failed the call"))
        lost = ToolInterrupted(fault("went away mid-call" if is_broken else "gave no answer"))
        if not (read_only or delivery.request_id is None or self._closed.is_set()):
            lost.ongoing = asyncio.run_coroutine_threadsafe(
                self._outlast(session, delivery.request_id), self._loop()
            )
        return lost

    async def _outlast(self, session: _Session, request_id: types.RequestId) -> None:
        """Wait out a write whose answer is lost, as one that timed out, unless its server ended."""
        client = session.client.result()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._overtime):
                try:
                    await client.list_tools()
                except Exception as error:
                    if _is_unreachable(error) or isinstance(error, SessionNotFoundError):
                        return
                await self._closed.wait()
        with suppress(Exception):
            params = types.CancelledNotificationParams(request_id=request_id)
            await client.session.send_notification(types.CancelledNotification(params=params))
        await self.catch_up()

    def _current(self) -> _Session | None:
        return next((each for each in self._sessions if not each.transport.is_over.is_set()), None)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ToolError(f"the scheduler is closed, and with it the MCP server '{self.name}'")

    async def _connect(self) -> _Session:
        self._check_open()
        if not (session := self._current()):
            session = _Session(self._config, self._client)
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
                return await self._connect()
            raise ToolError(self._fault(session, "failed to start", error)) from None
        return session

    @asynccontextmanager
    async def _patience(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._start_timeout):
                yield
        except TimeoutError:
            raise TimeoutError(f"no answer in {self._start_timeout:g} s (start_timeout)") from None

    def _fault(
        self, session: _Session, what: str, error: Exception, status: str | None = None
    ) -> str:
        status = session.transport.refusal if status is None else status
        text = f"the MCP server '{self.name}' {what}: {session.transport.explain(error)}"
        return f"{text} ({status})" if status else text


def progress_callback() -> ProgressFnT:
    """Hands a server's progress to the listeners of this context."""
    report = reporter()

    async def callback(progress: float, total: float | None, message: str | None) -> None:
        report(progress, total, message or "")

    return callback


def _is_unreachable(error: Exception) -> bool:
    return isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)

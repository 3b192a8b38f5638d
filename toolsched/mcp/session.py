"""`McpSession`: one life of a connection, from the handshake until either side ends it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import httpx2
from mcp import Client, types

from toolsched.core.errors import ToolError
from toolsched.mcp.transport import ClientTransport

_OpenClient = Callable[[ClientTransport], AbstractAsyncContextManager[Client]]

_PROBE_SECONDS = 2


class McpSession:
    """Holds the SDK's client open. `client` is done when the handshake has succeeded or failed.

    It has a task of its own, as that client must be entered and left in the same one.
    """

    def __init__(self, transport: ClientTransport, open_client: _OpenClient) -> None:
        self.transport = transport
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.requests: set[asyncio.Task[Any]] = set()
        self.task = asyncio.create_task(self._live(open_client))

    def abort(self) -> None:
        """End it without waiting for its handshake or its requests."""
        self.transport.is_over.set()
        self.task.cancel()

    async def refuses(self, request: Callable[[Client], Awaitable[object]]) -> bool:
        """Whether the server turns this down. One that is slow or away has refused nothing."""
        try:
            await asyncio.wait_for(request(self.client.result()), _PROBE_SECONDS)
        except Exception as error:
            return not (isinstance(error, TimeoutError) or is_unreachable(error))
        return False

    async def wait_out_lost(self, request_id: types.RequestId, overtime: float) -> None:
        """Treat a write whose answer is lost as one that timed out, unless its server is gone."""
        client = self.client.result()
        with suppress(TimeoutError):
            async with asyncio.timeout(overtime):
                try:
                    await client.list_tools()
                except Exception as error:
                    if is_unreachable(error):
                        return
                await self.transport.server_ended.wait()
        with suppress(Exception):
            params = types.CancelledNotificationParams(request_id=request_id)
            await client.session.send_notification(types.CancelledNotification(params=params))
        await self.wait_out_cancelled(overtime)

    async def wait_out_cancelled(self, overtime: float) -> None:
        """Return when a cancelled write is taken to have ended.

        A server need not stop the write, and nothing that it says proves that it has. So the write
        gets `overtime` seconds, unless the server ends first, and more while the server is too
        busy to answer.
        """
        with suppress(TimeoutError):
            await asyncio.wait_for(self.transport.server_ended.wait(), overtime)
        with suppress(Exception):
            await self.client.result().list_tools()

    async def _live(self, open_client: _OpenClient) -> None:
        fault: BaseException = ToolError("it was stopped")
        try:
            async with open_client(self.transport) as client:
                self.client.set_result(client)
                await self.transport.is_over.wait()
                if self.requests:  # each has an answer or a refusal of its own coming
                    await asyncio.wait(self.requests)
        except Exception as error:
            fault = error
        finally:
            self.transport.is_over.set()
            if not self.client.done():
                while isinstance(fault, BaseExceptionGroup):
                    fault = fault.exceptions[0]
                self.client.set_exception(fault)
                self.client.exception()  # there may be nobody left to read it


def is_unreachable(error: Exception) -> bool:
    return isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)

"""Whose call made a legacy upstream ask something? On stdio, its request does not say.

A call that asks stays open until it has its answer, while the others end. So the question waits
until the calls that were open when it came, and still are, belong to one client. If they never
can, because all of them are asking, one question is refused, which ends its call. If that call
only reads, it is made again.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from mcp import MCPError, types

from toolsched.gateway.caller import McpCaller

T = TypeVar("T")

_LINGER_SECONDS = 10  # seconds that a server may go on with a call that was given up


@dataclass(eq=False)
class _OpenCall:
    caller: McpCaller
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    is_given_up: bool = False
    was_refused: bool = False


class OpenCalls:
    """The requests that one upstream is working on."""

    def __init__(self) -> None:
        self._calls: list[_OpenCall] = []
        self._questions = 0
        self._one_at_a_time = asyncio.Lock()

    async def make(self, caller: McpCaller, send: Callable[[], Awaitable[T]], read_only: bool) -> T:
        """Send a request as the caller's. A read whose question was refused is sent again."""
        call = _OpenCall(caller)
        try:
            result = await self._make(call, send)
            if not (call.was_refused and read_only):
                return result
        except Exception:
            if not (call.was_refused and read_only):
                raise
        async with self._one_at_a_time:
            return await self._make(_OpenCall(caller), send)

    def caller(self) -> McpCaller | None:
        """The one whom something that the server says now must be for, if that is certain."""
        return call.caller if (call := _of_one_client(self._calls)) else None

    async def asker(self) -> McpCaller:
        """The one whom a question that has just come is for."""
        suspects = list(self._calls)
        self._questions += 1
        try:
            while not (call := _of_one_client(suspects)):
                running = [each for each in suspects if not each.is_given_up]
                if len(running) <= self._questions:
                    raise _refusal(running)
                await asyncio.wait([each.ended for each in running], return_when="FIRST_COMPLETED")
                suspects = [each for each in suspects if each.is_given_up or not each.ended.done()]
            call.was_refused = False  # the refusal was for another
            return call.caller
        finally:
            self._questions -= 1

    async def _make(self, call: _OpenCall, send: Callable[[], Awaitable[T]]) -> T:
        self._calls.append(call)
        try:
            return await send()
        except asyncio.CancelledError:
            call.is_given_up = True
            raise
        finally:
            call.ended.set_result(None)
            if call.is_given_up:
                asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._calls.remove, call)
            else:
                self._calls.remove(call)


def _of_one_client(calls: list[_OpenCall]) -> _OpenCall | None:
    if len({each.caller.client for each in calls}) != 1:
        return None
    return next((each for each in reversed(calls) if not each.is_given_up), None)


def _refusal(suspects: list[_OpenCall]) -> MCPError:
    for each in suspects:
        each.was_refused = True
    return MCPError(types.INVALID_REQUEST, "the gateway cannot tell which client this is for")

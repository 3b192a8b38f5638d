"""Polls limits for every scope of the process at once, so that many cost little more than one.

The server cannot be asked for several limits by name, but it lists all of them in pages. A round
reads whichever is fewer, the pages or the limits, and rounds that cost more are further apart.
"""

import asyncio
import math
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from toolsched.backends.prefect.limits import (
    LIMITS,
    LIMITS_PATH,
    ScopeLimits,
    ServerLimit,
    limit_name,
    usage_of,
)
from toolsched.backends.prefect.request_queue import Priority
from toolsched.core.errors import ServerError
from toolsched.core.leases import Kind, Poll, Usage
from toolsched.threads import supervised

_PAGE = 200
_GAP_SECONDS = 0.2  # the least between rounds


@dataclass(eq=False)
class _PendingPoll:
    names: dict[Kind, str]
    within: float
    asked_at: float = field(default_factory=time.monotonic)
    answer: asyncio.Future[dict[Kind, Usage]] = field(default_factory=asyncio.Future)


class LimitPoller:
    """It has a task on the channel's loop while any poll is pending."""

    def __init__(self, limits: ScopeLimits) -> None:
        self._limits = limits
        self._pending: set[_PendingPoll] = set()
        self._has_changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._polled_at = -math.inf
        self._pages: float = 1  # that the last listing took

    async def poll(self, scope: str, poll: Poll) -> dict[Kind, Usage]:
        pending = _PendingPoll({kind: limit_name(scope, kind) for kind in poll.kinds}, poll.within)
        self._pending.add(pending)
        self._has_changed.set()
        if not self._task or self._task.done():
            self._task = asyncio.create_task(supervised("Polling of limits", self._serve))
        try:
            return await pending.answer
        finally:
            self._pending.discard(pending)
            self._has_changed.set()

    async def _serve(self) -> None:
        while pending := [each for each in self._pending if not each.answer.done()]:
            cost = min(len(pending), self._pages)
            soonest = min(each.asked_at + each.within * cost for each in pending)
            left = max(soonest, self._polled_at + _GAP_SECONDS * cost) - time.monotonic()
            if left <= 0:
                await self._answer(pending)
                continue
            self._has_changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_changed.wait(), left)

    async def _answer(self, pending: list[_PendingPoll]) -> None:
        found: dict[str, ServerLimit | None] | ServerError
        try:
            found = await self._read({name for each in pending for name in each.names.values()})
        except ServerError as error:
            found = error
        self._polled_at = time.monotonic()
        for each in (each for each in pending if not each.answer.done()):
            if isinstance(found, ServerError):
                each.answer.set_exception(found)
            else:
                each.answer.set_result(
                    {kind: usage_of(found[name], kind) for kind, name in each.names.items()}
                )

    async def _read(self, names: Collection[str]) -> dict[str, ServerLimit | None]:
        found: dict[str, ServerLimit | None] = {}
        for number in range(len(names) - 1 if self._pages < len(names) else 0):
            page = await self._page(number)
            if page is None:  # this server's pages are smaller
                self._pages = math.inf
                break
            found |= {each.name: each for each in page if each.name in names}
            if len(page) < _PAGE or len(found) == len(names):
                self._pages = number + 1
                return dict.fromkeys(names) | found
            self._pages = number + 2
        for name in names:
            found[name] = found.get(name) or await self._limits.find(name, Priority.LEASE)
        return found

    async def _page(self, number: int) -> list[ServerLimit] | None:
        return await self._limits.channel.fetch(
            LIMITS,
            "POST",
            f"{LIMITS_PATH}/filter",
            {"offset": number * _PAGE, "limit": _PAGE},
            priority=Priority.LEASE,
            expect=[HTTPStatus.UNPROCESSABLE_ENTITY],
        )

"""`Pause`: an operator's hold on the calls of one run that have not started."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from toolsched.threads import call_soon, set_done


class Pause:
    """It is set from any thread. A waiter leaves nothing behind, as a run may last for days."""

    def __init__(self) -> None:
        self.is_on = False
        self._listeners: set[Callable[[], None]] = set()

    def set(self, is_on: bool) -> None:
        if is_on != self.is_on:
            self.is_on = is_on
            for listener in self._listeners.copy():
                listener()

    async def is_over(self) -> None:
        while self.is_on:
            changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            with self._listening(partial(set_done, changed)):
                if self.is_on:
                    await changed

    @asynccontextmanager
    async def cutting_short(self) -> AsyncIterator[asyncio.Timeout]:
        """Leave the block as soon as the pause is on. What it yields has then `expired()`."""
        loop, is_inside = asyncio.get_running_loop(), True

        def cut() -> None:
            if is_inside and self.is_on and not limit.expired():
                limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                with self._listening(partial(call_soon, loop, cut)):
                    cut()
                    yield limit
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            is_inside = False

    @contextmanager
    def _listening(self, listener: Callable[[], None]) -> Iterator[None]:
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

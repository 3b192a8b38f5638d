"""Reads a provider's stream, and hands over each call as soon as it is complete."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any

from toolsched import formats
from toolsched.core.calls import Request
from toolsched.core.text import describe
from toolsched.formats.common import Format, StreamReader
from toolsched.threads import in_thread

Events = AsyncIterable[Any] | Iterable[Any]


class MessageStream:
    """`is_whole` is set once the events have run out after the message's proper end."""

    def __init__(self, events: Events) -> None:
        self.format: Format = formats.by_name("openai-chat")  # until an event tells
        self.is_whole = False
        self.cause: Exception | None = None
        self._events = events

    @property
    def fault(self) -> str:
        return describe(self.cause) if self.cause else "it ended before its message did"

    async def __aiter__(self) -> AsyncIterator[Request]:
        reader: StreamReader | None = None
        try:
            async for event in _each(self._events):
                if not reader and (found := formats.of_event(event)):
                    self.format, reader = found, found.Stream()
                for request in reader.feed(event) if reader else ():
                    yield request
        except Exception as error:
            self.cause = error
        self.is_whole = bool(reader and reader.ended and not self.cause)
        for request in reader.rest() if reader else ():
            yield request


async def _each(events: Events) -> AsyncIterator[Any]:
    if isinstance(events, AsyncIterable):
        async for event in events:
            yield event
        return
    # A sync stream blocks while it waits, and the calls that have started need the loop.
    iterator, end = iter(events), object()
    while (event := await in_thread(next, iterator, end)) is not end:
        yield event

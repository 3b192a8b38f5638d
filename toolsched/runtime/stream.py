"""Reads a provider's stream, and hands over each call as soon as it is complete."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from toolsched import formats
from toolsched.core.calls import Reply, Request
from toolsched.core.errors import StreamError
from toolsched.core.graph import MAX_CALLS
from toolsched.formats.common import Format, StreamReader, field
from toolsched.formats.drafts import Transcript
from toolsched.formats.endings import EndKind, MessageEnd
from toolsched.formats.message import Message, Requests, check, identity
from toolsched.threads import run_in_thread
from toolsched.tools.toolbox import Toolbox
from toolsched.values.text import describe, label

Events = AsyncIterable[Any] | Iterable[Any]


def is_stream(given: Any) -> bool:
    """Whether this is a provider's events, and not a whole message or a list of its parts."""
    if isinstance(given, list | tuple):
        return any(map(formats.of_event, given))
    is_whole = isinstance(given, Mapping | BaseModel | str | bytes)
    return isinstance(given, Iterable | AsyncIterable) and not is_whole


class MessageStream:
    """A provider's stream, read as requests while the message is still arriving.

    Iterate for the message's first requests, in order, of which reads may be begun early.
    Then call `finish`, also if reading was given up. `is_whole` is set once the events have run
    out after the message's proper end; without it, nothing more may start.
    """

    def __init__(self, events: Events, toolbox: Toolbox) -> None:
        self.is_whole = False
        # boto3 returns its stream inside a dict.
        self._events = events.get("stream", events) if isinstance(events, Mapping) else events
        self._toolbox = toolbox
        self._format: Format = formats.by_name("openai-chat")  # until an event tells
        self._reader: StreamReader | None = None
        self._early = Requests(toolbox)
        self._why = f"it held no event from {formats.PROVIDERS}"
        self._cause: Exception | None = None

    async def __aiter__(self) -> AsyncIterator[Request]:
        try:
            async for event in _each(self._events):
                if (complaint := _complaint(event)) is not None:
                    self._why = f"the provider says: {label(str(complaint), 500)}"
                    return
                for request in self._feed(event):
                    yield request
                if self._reader and len(self._reader.transcript.drafts) > MAX_CALLS:
                    return
            self.is_whole = bool(self._reader and self._reader.ended)
        except Exception as error:
            self._cause, self._why = error, describe(error)

    def finish(self) -> tuple[Message, set[int]]:
        """The checked message, and the positions at which an early request still stands.

        What was begun at any other position is void: run the message's request in its place.
        """
        transcript = self._reader.close() if self._reader else Transcript()
        if len(transcript.drafts) > MAX_CALLS:
            del transcript.drafts[MAX_CALLS:]
            self.is_whole, self._why = False, f"it holds more than {MAX_CALLS:,} calls"
        if not self.is_whole:
            broken = MessageEnd(EndKind.CUT, f"the stream broke: {self._why}")
            transcript.ending = (
                transcript.ending if transcript.ending.kind > EndKind.CUT else broken
            )
        message = check(self._format, transcript, self._toolbox)
        standing = set()
        for at, (early, final) in enumerate(
            zip(self._early.distinct, message.requests, strict=False)
        ):
            if identity(early) == identity(final) and not (final.skip or final.sequence):
                standing.add(at)
            elif not final.fault:
                break  # the reads behind it must see what it does
        return message, standing

    def error(self, reply: Reply) -> StreamError:
        """What to raise for a stream that is not whole."""
        error = StreamError(f"the stream broke: {self._why}", reply)
        error.__cause__ = self._cause
        return error

    def _feed(self, event: Any) -> list[Request]:
        if not self._reader and (found := formats.of_event(event)):
            self._format, self._reader = found, found.reader()
            self._why = "it ended before its message did"
        if not self._reader:
            return []
        early, known = self._early, len(self._early.distinct)
        for draft in filter(self._reader.transcript.is_ours, self._reader.feed(event)):
            early.place(draft, early.of(draft))
        return early.distinct[known:MAX_CALLS]


def _complaint(event: Any) -> Any:
    """What an error event says. The SDKs raise for some of these, and pass others on."""
    error = field(field(event, "response") or event, "error")
    if isinstance(event, Mapping) and not error:  # Bedrock names the event after its exception
        error = next((event[key] for key in event if str(key).endswith("Exception")), None)
    if error or field(event, "type", "event_type") == "error":
        return field(error or event, "message") or error or event
    return None


async def _each(events: Events) -> AsyncIterator[Any]:
    if isinstance(events, AsyncIterable):
        async for event in events:
            yield event
        return
    # A sync stream blocks while it waits, and the calls that have started need the loop.
    iterator, end = iter(events), object()
    while (event := await run_in_thread(next, iterator, end)) is not end:
        yield event

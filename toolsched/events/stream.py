"""The events of one turn, as an async iterator."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from toolsched.core.calls import Reply
from toolsched.core.errors import StreamError
from toolsched.events.event import Details, Event, details_of, new_event
from toolsched.events.listeners import listening
from toolsched.threads import wait_shielded

_BEHIND = 100  # unread events, from which on a call's progress replaces its last


async def events_of(respond: Callable[[], Coroutine[Any, Any, Reply]]) -> AsyncIterator[Event]:
    """Run `respond()`, which never waits for the reader. To leave early is to cancel it."""
    unread: OrderedDict[object, Event] = OrderedDict()
    has_news, secrets = asyncio.Event(), set[str]()

    def hear(event: Event) -> None:
        is_replaceable = event.kind == "progress" and len(unread) >= _BEHIND
        unread[details_of(event).entry if is_replaceable else object()] = event
        secrets.update(details_of(event).secrets)
        has_news.set()

    with listening(hear):
        responding = asyncio.create_task(respond())
    responding.add_done_callback(lambda _: has_news.set())
    try:
        while unread or not responding.done():
            if unread:
                yield unread.popitem(last=False)[1]
            else:
                has_news.clear()
                await has_news.wait()
    finally:
        responding.cancel()
        await wait_shielded(responding)
        error = None if responding.cancelled() else responding.exception()
    reply = error.reply if isinstance(error, StreamError) else responding.result()
    yield new_event("reply", Details(secrets), reply=reply)
    if error:
        raise error

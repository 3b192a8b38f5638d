"""The outbox: the records of all runs, on their way to one server. No call waits for a record.

Records gather in a parcel, which leaves when it is half a second old or a run wants to end. A
task run that changes state twice within one parcel is sent once, which halves the server's work
for short calls. Calls stop starting while a parcel is full, and that bounds what is pending.

The server takes states at once and records them later. It drops what does not fit its own queue,
so no parcel leaves while the server is too far behind.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any
from uuid import UUID

from toolsched.backends.prefect.channel import Channel, Unreachable
from toolsched.backends.prefect.request_queue import Priority
from toolsched.core.errors import ServerError
from toolsched.threads import done_future, new_future, wait_done

logger = logging.getLogger("toolsched")

Json = dict[str, Any]
_Post = tuple[str, str, Any]

_DELAY_SECONDS = 0.5
_FULL = 5000  # records of one kind
_MANY = 1000
_IN_ONE_REQUEST = 100
_KEPT_POSTS = 1000  # while the server is down
_KEPT_SECONDS = 120
_MARK_EVERY = 1000
_MOST_MARKS = 8  # the server's queue holds 10,000
_MARK_SECONDS = 60  # the task run of a flow run that was deleted never shows


class _Parcel:
    def __init__(self) -> None:
        self.posts: list[_Post] = []
        self.logs: dict[object, Json] = {}
        self.states: dict[UUID, Callable[[], Json]] = {}
        self.is_due: Future[None] = new_future()
        self.has_left: Future[None] = new_future()
        self.is_delivered: Future[None] = new_future()

    def __len__(self) -> int:
        return len(self.posts) + len(self.logs) + len(self.states)

    @property
    def is_full(self) -> bool:
        return max(len(self.posts), len(self.logs), len(self.states)) >= _FULL

    def hurry(self) -> None:
        if not self.is_due.done():
            self.is_due.set_result(None)

    def unpacked(self) -> list[_Post]:
        """States go last: the server goes on working at them after it has answered."""
        events = [event() for event in self.states.values()]
        return self.posts + [
            ("POST", path, items[at : at + _IN_ONE_REQUEST])
            for path, items in (("/logs/", [*self.logs.values()]), ("/events", events))
            for at in range(0, len(items), _IN_ONE_REQUEST)
        ]


class Outbox:
    """Its methods may be called from any thread. `start` runs work on the channel's loop."""

    def __init__(
        self, channel: Channel, start: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self._channel = channel
        self._start = start
        self._lock = threading.Lock()
        self._parcel = _Parcel()
        self._is_sending = False
        self._kept: deque[tuple[float, _Post]] = deque(maxlen=_KEPT_POSTS)
        self._has_warned = False
        self._states_sent = 0
        self._marks: deque[UUID] = deque()  # task runs by which to tell the lag

    def post(self, path: str, body: Json, method: str = "POST") -> None:
        with self._lock:
            self._open().posts.append((method, path, body))

    def log(self, line: Json, key: object = None) -> None:
        """It takes the place of an unsent line of the same `key`."""
        with self._lock:
            self._open().logs[key or object()] = line

    def state(self, task_run_id: UUID, event: Callable[[], Json]) -> None:
        with self._lock:
            self._open().states[task_run_id] = event

    @property
    def is_busy(self) -> bool:
        return len(self._parcel) >= _MANY

    async def has_room(self) -> None:
        while (parcel := self._parcel).is_full:
            with self._lock:
                parcel.hurry()
            await wait_done(parcel.has_left)

    def flush(self) -> Future[None]:
        """The future is done when all that is here now has been delivered, or cannot be yet."""
        with self._lock:
            if not self._is_sending:
                return done_future()
            self._parcel.hurry()
            return self._parcel.is_delivered

    def _open(self) -> _Parcel:
        if not self._is_sending:
            self._is_sending = True
            self._start(self._send_all())
        return self._parcel

    async def _send_all(self) -> None:
        is_sending = True
        while is_sending:
            await wait_done(self._parcel.is_due, _DELAY_SECONDS)
            with self._lock:
                parcel, self._parcel = self._parcel, _Parcel()
            parcel.has_left.set_result(None)
            now, kept = time.monotonic(), list(self._kept)
            self._kept.clear()
            try:
                await self._keep_pace(parcel)
                posts = kept + [(now, post) for post in parcel.unpacked()]
                await asyncio.gather(*(self._send(since, post) for since, post in posts))
            except Exception:
                logger.exception("Records for the Prefect UI were lost.")
            with self._lock:
                is_sending = self._is_sending = bool(
                    self._parcel or self._kept or self._parcel.is_due.done()
                )
            parcel.is_delivered.set_result(None)

    async def _keep_pace(self, parcel: _Parcel) -> None:
        for task_run_id in parcel.states:
            self._states_sent += 1
            if self._states_sent % _MARK_EVERY == 0:
                self._marks.append(task_run_id)
        while len(self._marks) > _MOST_MARKS:
            path, deadline = f"/task_runs/{self._marks.popleft()}", time.monotonic() + _MARK_SECONDS
            ask = partial(self._channel.request, "GET", path, priority=Priority.RECORD)
            with suppress(ServerError):
                while (
                    not (await ask(expect=[HTTPStatus.NOT_FOUND])).is_success
                    and time.monotonic() < deadline
                ):
                    await asyncio.sleep(_DELAY_SECONDS)

    async def _send(self, since: float, post: _Post) -> None:
        try:
            await self._channel.request(
                *post, priority=Priority.RECORD, expect=[HTTPStatus.NOT_FOUND]
            )
            self._has_warned = False
        except ServerError as error:
            if isinstance(error, Unreachable) and time.monotonic() - since < _KEPT_SECONDS:
                self._kept.append((since, post))
            if not self._has_warned:
                logger.warning("The Prefect UI may miss part of a run: %s", error)
            self._has_warned = True

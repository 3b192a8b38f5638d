"""Turns parcels into requests. What the server takes is removed from its parcel.

A run costs one request for its flow run and one for each artifact. Its log lines and task runs go
in bulk with those of other runs. One that was made before it had ended costs one more.
"""

import asyncio
import json
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from toolsched.backends.prefect.channel import Channel, Unreachable
from toolsched.backends.prefect.internals import events, rest
from toolsched.backends.prefect.parcel import Json, Parcel
from toolsched.backends.prefect.request_queue import Priority
from toolsched.core.errors import ServerError
from toolsched.runlog.log import link_flow_run
from toolsched.values.text import duration

Create = Callable[[Json, Priority], Awaitable[Json]]
"""Makes a flow run of these fields unless it exists, and gives it as the server has it."""

_MOST_ITEMS = 100  # in one request
_MOST_BYTES = 4_000_000  # Prefect Cloud takes 5 MiB
_SETTLED = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)  # its subject is deleted, or exists already
_LATE_SECONDS = 10
_UNSURE_SECONDS, _MOST_UNSURE = 30, 10
_MARK_EVERY = 1000
_MOST_MARKS = events.QUEUE_LENGTH // _MARK_EVERY - 2
_MARK_SECONDS = 60  # the task run of a flow run that was deleted never shows
_MARK_POLL_SECONDS = 0.5

# Where a record lies, its key there, and the record as it is sent.
_Item = tuple[dict[str, Json], str, Json]


class Delivery:
    """Its coroutines run on the channel's loop."""

    def __init__(self, channel: Channel, create: Create, run_url: Callable[[str], str]) -> None:
        self.refusal: ServerError | None = None  # of the last `send`
        self.progress = 0  # counts the requests that the server has taken
        self._channel = channel
        self._create = create
        self._run_url = run_url
        self._made: LRUCache[str, Json] = LRUCache(1024)
        self._recent: deque[tuple[float, list[Json]]] = deque(maxlen=_MOST_UNSURE)
        self._events_sent = 0
        self._marks: deque[str] = deque()  # task runs by which to tell the server's lag

    async def send(self, parcels: list[Parcel]) -> None:
        """A record that the server refuses stays in its parcel, and holds up no other.

        Raises:
            Unreachable: The server is away.
        """
        self.refusal = None
        for parcel in parcels:
            with self._past_refusal():
                await self.make_flow_run(parcel, Priority.RECORD)
        ready = [parcel for parcel in parcels if parcel.flow_run or not parcel.key]
        for items in _in_bulk(_lines(ready)):
            await self._send_bulk("/logs/", items)
        for parcel in ready:
            await self._send_singly(parcel)
        # These go last: the server goes on working at them after it has answered.
        for items in _in_bulk(_events(ready)):
            await self._keep_pace(items)
            await self._send_bulk("/events", items)
            self._recent.append((time.monotonic(), [event for _, _, event in items]))

    def unsure(self) -> Parcel:
        """The events that a server which has just stopped may have taken, and not yet recorded.

        To send one twice is harmless, as the server knows it by its id.
        """
        recent, since = list(self._recent), time.monotonic() - _UNSURE_SECONDS
        self._recent.clear()
        return Parcel(requests=[("POST", "/events", bulk) for at, bulk in recent if at > since])

    async def make_flow_run(self, parcel: Parcel, priority: Priority) -> None:
        """If the run has ended, its flow run is made with its last name and state."""
        parcel.flow_run = parcel.flow_run or self._made.get(parcel.key)
        if parcel.key and not parcel.flow_run:
            state = _with_times(parcel) if parcel.state else {"type": "RUNNING", "name": "Running"}
            fields = parcel.fields | {"state": state, "idempotency_key": parcel.key}
            run = await self._create(fields, priority)
            self.progress += 1
            about = ("id", "name", "flow_id", "flow_name", "deployment_id")
            parcel.flow_run = {name: run[name] for name in about} | {"made_at": time.time()}
            self._made[parcel.key] = parcel.flow_run
            if run["name"] == parcel.name:
                parcel.name = None
            if run["state_name"] == state["name"]:
                parcel.state = None
        while parcel.flow_run and parcel.run_logs:
            id_ = parcel.flow_run["id"]
            link_flow_run(Path(parcel.run_logs.pop()), id_, self._run_url(id_))

    async def set_state(self, flow_run_id: str, state: Json) -> None:
        body = {"state": state, "force": True}
        await self._ask("POST", f"/flow_runs/{flow_run_id}/set_state", body)

    async def _send_singly(self, parcel: Parcel) -> None:
        for request in list(parcel.requests):
            with self._past_refusal():
                await self._ask(*request)
                parcel.requests.remove(request)
        if not (run := parcel.flow_run):
            return
        for artifact in list(parcel.artifacts):
            with self._past_refusal():
                await self._attach(artifact, run["id"])
                parcel.artifacts.remove(artifact)
        if parcel.name:
            with self._past_refusal():
                await self._ask("PATCH", f"/flow_runs/{run['id']}", {"name": parcel.name})
                run["name"], parcel.name = parcel.name, None
        if parcel.state:
            with self._past_refusal():
                is_late = _is_late(parcel, run)
                await self.set_state(run["id"], _with_times(parcel) if is_late else parcel.state)
                parcel.state = None

    async def _attach(self, artifact: Json, flow_run_id: str) -> None:
        """One that `replaces` another takes the place of that with the same key and metadata."""
        fields = {name: value for name, value in artifact.items() if name != "replaces"}
        if artifact.get("replaces"):
            which = {"flow_run_id": {"any_": [flow_run_id]}, "key": {"any_": [fields["key"]]}}
            found = await self._channel.request(
                "POST", "/artifacts/filter", {"artifacts": which}, priority=Priority.RECORD
            )
            for earlier in found.json():
                if earlier["metadata_"] == fields["metadata_"]:
                    changes = {name: fields[name] for name in ("data", "description")}
                    await self._ask("PATCH", f"/artifacts/{earlier['id']}", changes)
                    return
        await self._ask("POST", "/artifacts/", fields | {"flow_run_id": flow_run_id})

    async def _send_bulk(self, path: str, items: list[_Item]) -> None:
        """A bulk that is refused is sent again in halves, so that only the bad records stay."""
        earlier = self.refusal
        with self._past_refusal():
            await self._ask("POST", path, [record for _, _, record in items])
            for place, key, _ in items:
                del place[key]
            return
        if half := len(items) // 2:
            self.refusal = earlier
            await self._send_bulk(path, items[:half])
            await self._send_bulk(path, items[half:])

    async def _keep_pace(self, items: list[_Item]) -> None:
        """Wait while the server is so far behind that it would drop events."""
        for _, task_run_id, _ in items:
            self._events_sent += 1
            if self._events_sent % _MARK_EVERY == 0:
                self._marks.append(task_run_id)
        while len(self._marks) > _MOST_MARKS:
            deadline = time.monotonic() + _MARK_SECONDS
            is_recorded = partial(self._ask, "GET", f"/task_runs/{self._marks.popleft()}")
            with self._past_refusal():
                while not await is_recorded() and time.monotonic() < deadline:
                    await asyncio.sleep(_MARK_POLL_SECONDS)

    async def _ask(self, method: str, path: str, body: Any = None) -> bool:
        """Whether the request succeeded. One that never can is done with too."""
        answer = await self._channel.request(
            method, path, body, priority=Priority.RECORD, expect=_SETTLED
        )
        if answer.status_code == HTTPStatus.NOT_FOUND and not rest.is_missing(answer):
            raise ServerError(f"the Prefect server, or a proxy before it, has no route {path}")
        self.progress += 1
        return answer.is_success

    def _past_refusal(self) -> AbstractContextManager[None]:
        return past_refusal(partial(setattr, self, "refusal"))


@contextmanager
def past_refusal(tell: Callable[[ServerError], None]) -> Iterator[None]:
    """Go on if the server refuses a request, but not if it is away."""
    try:
        yield
    except Unreachable:
        raise
    except ServerError as error:
        tell(error)


def _lines(parcels: list[Parcel]) -> Iterator[_Item]:
    for parcel in parcels:
        owner = {"flow_run_id": parcel.flow_run["id"]} if parcel.flow_run else {}
        yield from [(parcel.lines, key, line | owner) for key, line in parcel.lines.items()]


def _events(parcels: list[Parcel]) -> Iterator[_Item]:
    for parcel in parcels:
        if run := parcel.flow_run:
            named = parcel.events.items()
            yield from [(parcel.events, id_, events.in_flow_run(each, run)) for id_, each in named]


def _in_bulk(items: Iterator[_Item]) -> Iterator[list[_Item]]:
    """As many as fit in one request."""
    bulk: list[_Item] = []
    size = 0
    for item in items:
        size += (own := len(json.dumps(item[2])))
        if bulk and (size > _MOST_BYTES or len(bulk) == _MOST_ITEMS):
            yield bulk
            bulk, size = [], own
        bulk.append(item)
    if bulk:
        yield bulk


def _is_late(parcel: Parcel, run: Json) -> bool:
    assert parcel.times
    began, ended = parcel.times
    return max(run.get("made_at", began) - began, time.time() - ended) > _LATE_SECONDS


def _with_times(parcel: Parcel) -> Json:
    """The server dates a flow run by when it hears of it, so the true times go in the message."""
    assert parcel.state and parcel.times
    began, ended = parcel.times
    when = f"{datetime.fromtimestamp(began, UTC):%Y-%m-%d %H:%M:%S} UTC"
    times = f"Began at {when}, and took {duration(ended - began)}."
    return parcel.state | {"message": f"{parcel.state['message']}. {times}"}

"""The outbox: the records of all runs, on their way to one server. No turn waits for a record.

A run's records gather in memory, and are packed into the spool every half second and when the run
ends. So memory stays bounded however long the server is away, and an ended run's records outlive
the process. One task sends what is in the spool, whichever process left it there.

A run that ends within a second is packed once, and its flow run is made already ended. One that
lasts gets its flow run apart from the spool, so that an operator can see and cancel it.
"""

import asyncio
import logging
import os
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any
from uuid import UUID

from toolsched.backends.prefect.channel import Unreachable
from toolsched.backends.prefect.delivery import Delivery, past_refusal
from toolsched.backends.prefect.parcel import Json, Parcel
from toolsched.backends.prefect.request_queue import Priority
from toolsched.backends.prefect.spool import Spool
from toolsched.core.errors import ServerError
from toolsched.threads import done_future, new_future, supervised, wait_done
from toolsched.values.text import describe

logger = logging.getLogger("toolsched")

_PACK_SECONDS = 0.5
_SHORT_SECONDS = 1  # a run that has not lasted this long may yet be made already ended
_RETRY_SECONDS = 2
_STAY_SECONDS = 60  # the sender ends if nothing is due sooner, and returns with the next record
_REFUSED_SECONDS = 24 * 3600  # how long a record that the server refuses is offered again
_RUSH = 10  # runs that are busy within one packing
_RUSH_SECONDS = 5  # how long records wait for a rush to pass
_OTHER_SENDER_SECONDS = 9  # how long a flush waits for another process that sends our records
_POLL_SECONDS = 0.05
_OPEN_SECONDS = 5
_MOST_OPENING = 3
_FETCH_SECONDS = 15
_MANY = 1000


class RunRecords:
    """What one run has to tell the server. Its methods return at once, from any thread."""

    def __init__(
        self, outbox: "Outbox", key: str = "", fields: Json | None = None, made: Json | None = None
    ) -> None:
        self.outbox = outbox
        self.key, self.fields = key, fields or {}
        self.run_logs: list[str] = []
        self.made: Future[Json] = new_future()  # its flow run
        if made:
            self.made.set_result(made)
        self.began = time.time()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._parcel = Parcel()
        self._events: dict[UUID, Callable[[], Json]] = {}

    @property
    def flow_run(self) -> Json | None:
        return self.made.result() if self.made.done() else None

    @property
    def age(self) -> float:
        return time.time() - self.began

    @property
    def is_flooded(self) -> bool:
        return len(self._parcel.lines) + len(self._events) >= _MANY

    def guest(self, outbox: "Outbox") -> "RunRecords":
        """For another run that joins this one's flow run, whether or not that exists yet."""
        guest = RunRecords(outbox, self.key, self.fields, self.flow_run)
        if not guest.flow_run:
            outbox.begin(guest)
        return guest

    def log(self, line: Json, key: object = None) -> None:
        """It takes the place of an unsent line of the same `key`."""
        with self._lock:
            self._parcel.lines[str(key or secrets.token_hex(8))] = line
        self.outbox.note(self)

    def state(self, task_run_id: UUID, event: Callable[[], Json]) -> None:
        with self._lock:
            self._events[task_run_id] = event
        self.outbox.note(self)

    def attach(self, artifact: Json) -> None:
        with self._lock:
            self._parcel.artifacts.append(artifact)
        self.outbox.note(self)

    def request(self, method: str, path: str, body: Json) -> None:
        with self._lock:
            self._parcel.requests.append((method, path, body))
        self.outbox.note(self)

    def rename(self, name: str) -> None:
        with self._lock:
            self.fields, self._parcel.name = self.fields | {"name": name}, name
        self.outbox.note(self)

    def tag(self, tags: list[str]) -> None:
        """Add to the tags of a flow run that is ours, and is yet to be made."""
        with self._lock:
            if tags:
                self.fields = self.fields | {"tags": [*self.fields["tags"], *tags]}

    def end(self, state: Json | None) -> None:
        """With no `state`, the flow run is another's to end."""
        with self._lock:
            self._parcel.state, self._parcel.times = state, (self.began, time.time())
        self.outbox.end(self)

    def fetch_flow_run(self) -> Json | None:
        """Block until the flow run exists, unless the server is away. For a tool that needs it."""
        if not (self.made.done() or self.outbox.is_away or self._pid != os.getpid()):
            wait([self.outbox.make_flow_run(self)], _FETCH_SECONDS)
        return self.flow_run

    def pack(self, spool: Spool) -> None:
        with self._lock:  # to the end, or a call's start could overtake its end in the spool
            parcel, self._parcel = self._parcel, Parcel()
            events, self._events = self._events, {}
            parcel.events = {str(id_): event() for id_, event in events.items()}
            parcel.key, parcel.fields = self.key, self.fields
            parcel.flow_run, parcel.run_logs = self.flow_run, self.run_logs
            if parcel:
                spool.add(parcel)


class Outbox:
    """Its methods may be called from any thread.

    `check` raises unless the server can take records, and `start` runs work on the channel's loop.
    """

    def __init__(
        self,
        address: str,
        delivery: Delivery,
        spool: Spool,
        check: Callable[[], Awaitable[None]],
        start: Callable[[Coroutine[Any, Any, None]], Future[None]],
    ) -> None:
        self.is_away = False  # whether the last request found no server
        self._address = address
        self._delivery = delivery
        self._spool = spool
        self._check = check
        self._start = start
        self._loose = RunRecords(self)
        self.log = self._loose.log
        self._lock = threading.Lock()
        self._unpacked: set[RunRecords] = set()
        self._unmade: dict[RunRecords, None] = {}  # open runs without a flow run, oldest first
        self._corrections: dict[RunRecords, Json] = {}
        self._busy: set[RunRecords] = set()  # since the last packing
        self._rush_until = 0.0
        self._making: dict[RunRecords, Future[None]] = {}
        self._has_warned = False
        self._is_sending = False
        self._sender: asyncio.Task[Any] | None = None
        self._hurry: Future[None] = new_future()
        self._flushed: Future[None] = new_future()

    def post(self, path: str, body: Json, method: str = "POST") -> None:
        """Make a request some time, which must be safe to repeat."""
        self._loose.request(method, path, body)

    def begin(self, run: RunRecords) -> None:
        """See that the run gets its flow run."""
        with self._lock:
            self._unmade[run] = None
        self.note(run)

    def note(self, run: RunRecords) -> None:
        """The run has new records."""
        with self._lock:
            self._unpacked.add(run)
            self._busy.add(run)
            if len(self._busy) >= _RUSH:
                self._rush_until = time.monotonic() + 2 * _PACK_SECONDS
            self._wake()

    def correct(self, run: RunRecords, state: Json) -> None:
        """Force a state on an open run. The sender does so before, and never after, it ends it."""
        with self._lock:
            self._corrections[run] = state
        self.flush()

    def end(self, run: RunRecords) -> None:
        with self._lock:
            self._unpacked.discard(run)
            self._unmade.pop(run, None)
            self._corrections.pop(run, None)
        run.pack(self._spool)
        with self._lock:
            self._wake()

    async def wait_for_flow_run(self, run: RunRecords) -> None:
        """For a bounded time, and not at all if the server is away or others are waiting."""
        if self.is_away or self._is_rush or len(self._making) >= _MOST_OPENING:
            return
        if not await wait_done(self.make_flow_run(run), _OPEN_SECONDS):
            self.timed_out()

    def make_flow_run(self, run: RunRecords) -> Future[None]:
        """Make it now. The future is done when that has succeeded or failed."""
        with self._lock:
            if run not in self._making:
                self._making[run] = self._start(self._make_flow_run(run))
            return self._making[run]

    def failed(self, error: ServerError) -> None:
        """Warn once, until the server takes records again."""
        self.is_away = isinstance(error, Unreachable)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Records for the Prefect UI are kept, and will be sent later: %s", error)

    def timed_out(self) -> None:
        """A wait for the server has been given up, so the next ones are spared."""
        self.failed(Unreachable(f"the Prefect server at {self._address} is slow to answer"))

    def resume(self) -> None:
        """Send what earlier processes have left."""
        if self._spool.due(time.time()):
            with self._lock:
                self._wake()

    def flush(self) -> Future[None]:
        """The future is done when all that is here now has been sent, or cannot be yet."""
        with self._lock:
            if not (self._is_sending or self._corrections):
                return done_future()
            if not self._hurry.done():
                self._hurry.set_result(None)
            self._wake()
            return self._flushed

    @property
    def progress(self) -> int:
        return self._delivery.progress

    def stop(self) -> Future[None]:
        """The process is ending: leave in the spool exactly what has not been sent."""

        async def stop() -> None:
            self._pack(everything=True)
            if self._sender and self._sender.cancel():
                await asyncio.wait([self._sender])

        return self._start(stop()) if self._is_sending else done_future()

    @property
    def _is_rush(self) -> bool:
        return time.monotonic() < self._rush_until

    def _wake(self) -> None:
        if not self._is_sending:
            self._is_sending = True
            self._start(supervised("Sending records to Prefect", self._keep_sending))

    async def _keep_sending(self) -> None:
        loop, self._sender = asyncio.get_running_loop(), asyncio.current_task()
        timer: asyncio.TimerHandle

        def tick() -> None:  # by a timer, which goes on while a request is stuck
            nonlocal timer
            timer = loop.call_later(_PACK_SECONDS, tick)
            self._pack()
            self._make_lasting_runs()

        timer = loop.call_later(_PACK_SECONDS, tick)
        try:
            while await self._send_round():
                pass
        finally:
            timer.cancel()

    async def _send_round(self) -> bool:
        """Wait for a good moment, send all that is due, and say whether there is more to do."""
        await wait_done(self._hurry, _RETRY_SECONDS if self._has_warned else _PACK_SECONDS)
        deadline = time.monotonic() + _RUSH_SECONDS
        while self._is_rush and time.monotonic() < deadline and not self._hurry.done():
            await wait_done(self._hurry, _PACK_SECONDS)
        with self._lock:
            is_hurried, self._hurry = self._hurry.done(), new_future()
            flushed, self._flushed = self._flushed, new_future()
        try:
            self._pack(everything=is_hurried)
            is_done = await self._send_due(is_awaited=is_hurried)
            with self._lock:
                is_done &= self._spool.next_due > time.time() + _STAY_SECONDS
                is_wanted = self._unpacked or self._unmade or self._corrections
                self._is_sending = bool(is_wanted or self._hurry.done() or not is_done)
                return self._is_sending
        finally:
            flushed.set_result(None)

    async def _send_due(self, *, is_awaited: bool) -> bool:
        """Whether all is sent. It is not while another process sends records of this one."""
        try:
            await self._check()
            self.is_away = False
            await self._send_corrections()
            for source in (sources := self._spool.due(time.time())):
                with self._spool.take(source) as parcels:
                    await self._send(parcels)
                await self._send_corrections()
        except ServerError as error:
            self.failed(error)
            if unsure := self._delivery.unsure():
                self._spool.add(unsure)
            return False
        deadline = time.monotonic() + _OTHER_SENDER_SECONDS
        while is_awaited and self._spool.has_own_among(sources) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        return not self._spool.has_own_among(sources)

    async def _send(self, parcels: list[Parcel]) -> None:
        try:
            await self._delivery.send(parcels)
        except (Unreachable, asyncio.CancelledError):
            self._spool.put_back(filter(None, parcels), time.time())
            raise
        except Exception as error:  # a damaged parcel, or an answer that makes no sense
            self._put_off(parcels, ServerError(describe(error)))
        else:
            if refusal := self._delivery.refusal:
                self._put_off(parcels, refusal)
            elif parcels:
                self._has_warned = False

    def _put_off(self, parcels: list[Parcel], refusal: ServerError) -> None:
        """Offer what was refused again, each time after twice as long."""
        self.failed(refusal)
        now, left = time.time(), list(filter(None, parcels))
        for parcel in left:
            parcel.refused_since = parcel.refused_since or now
        age = now - max((parcel.refused_since or now for parcel in left), default=now)
        if age < _REFUSED_SECONDS:
            self._spool.put_back(left, now + age)
        else:
            logger.warning("Records that Prefect has refused for a day are dropped: %s", refusal)

    async def _send_corrections(self) -> None:
        for run in list(self._corrections):
            if (state := self._corrections.get(run)) and run.flow_run:
                with past_refusal(self.failed):
                    await self._delivery.set_state(run.flow_run["id"], state)
                with self._lock:
                    if self._corrections.get(run) is state:
                        del self._corrections[run]

    def _make_lasting_runs(self) -> None:
        if not self._has_warned:  # or else their parcels find out when the server is back
            least = _SHORT_SECONDS + _RUSH_SECONDS * self._is_rush
            for run in [run for run in list(self._unmade) if run.age >= least]:
                self.make_flow_run(run)

    async def _make_flow_run(self, run: RunRecords) -> None:
        parcel = Parcel(run.key, run.fields, run.flow_run, list(run.run_logs))
        try:
            await self._check()
            await self._delivery.make_flow_run(parcel, Priority.START)
        except Exception as error:
            self.failed(error if isinstance(error, ServerError) else ServerError(describe(error)))
        else:
            assert parcel.flow_run
            self.is_away = False
            if not run.made.done():
                run.made.set_result(parcel.flow_run)
        finally:
            with self._lock:
                del self._making[run]
                if run.made.done():
                    self._unmade.pop(run, None)

    def _pack(self, *, everything: bool = False) -> None:
        with self._lock:
            self._busy.clear()
            held = {run for run in self._unmade if run.age < _SHORT_SECONDS and not everything}
            runs, self._unpacked = self._unpacked - held, self._unpacked & held
        for run in runs:
            run.pack(self._spool)

"""The channel: every request that a process makes of one server. It lives on the background loop.

A server that is busy is waited for, as long as it says or else for longer each time. A request that
it turns away pauses those of the same and of lower priority, and never those above.

A server that answers nothing for a while is *down*, and so is one that answers only nonsense or is
under maintenance. Requests then fail at once, so that no call waits for it, until a probe gets
through.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from http import HTTPStatus
from itertools import count
from json import JSONDecodeError
from typing import Any, TypeVar

import httpx
from prefect.client.orchestration import PrefectClient
from pydantic import TypeAdapter, ValidationError

from toolsched.backends.prefect.internals.rest import MAINTENANCE_HEADER, is_missing, is_stale_token
from toolsched.backends.prefect.request_queue import Priority, RequestQueue
from toolsched.core.errors import ServerError
from toolsched.threads import wait_done
from toolsched.values.text import describe, label

T = TypeVar("T")

TIMEOUT = httpx.Timeout(15, connect=4)

_DOWN_SECONDS = 2  # how long a server may answer nothing
_BUSY_SECONDS = 60  # how long it may say that it is busy
_TOLD_SECONDS = 600  # the same, if it says for how long
_HOLDUP_SECONDS = 1  # after which a waiting call is told why
_PROBE_SECONDS = 1  # how long requests wait for a probe
_RESPITE_SECONDS = 0.5  # between probes
_BUSY = (408, 429, 502, 503, 504)
_CLASH = 503  # as when a write loses a race on SQLite. Waiting longer would not better its odds
_QUICK_TRIES = 40
_MAY_HAVE_ARRIVED = (502, 504)
_HEALTH = "/health"


_is_sending: ContextVar[bool] = ContextVar("toolsched channel", default=False)


def _is_worth_logging(_: logging.LogRecord) -> bool:
    """httpx logs every request as INFO, and the watch alone would add a line a second for days."""
    return not _is_sending.get() or logging.getLogger("toolsched").isEnabledFor(logging.DEBUG)


logging.getLogger("httpx").addFilter(_is_worth_logging)


class Unreachable(ServerError):
    """The same request may succeed later."""


class AnswerLost(Unreachable):
    """The server may have done what was asked."""


@dataclass(frozen=True)
class _HttpRequest:
    method: str
    path: str
    body: Any = None
    priority: Priority | None = None
    only_once: bool = False
    shape: TypeAdapter[Any] | None = None  # of a good answer


@dataclass(frozen=True)
class _Setback:
    """A try that failed, of a request that is worth trying again."""

    why: str
    is_silence: bool = False  # no Prefect API answered
    may_have_arrived: bool = False
    is_clash: bool = False
    told: float | None = None  # how many seconds to wait

    @property
    def patience(self) -> float:
        return _BUSY_SECONDS if self.told is None else _TOLD_SECONDS - self.told

    def pause(self, tries: int) -> float:
        steps = max(0, tries - _QUICK_TRIES * self.is_clash)
        return max(self.told or 0, min(0.02 * 1.4 ** min(steps, 20), 2) * random.uniform(0.5, 1.5))


async def drop_failed_connection(response: httpx.Response) -> None:
    """A response hook for the channel's client, which fails these answers before they are read.

    Prefect's client would wait out maintenance without end. And the server hangs up just after an
    error of its own, so that a request that reused the connection would lose its answer.
    """
    if response.status_code in (500, 503) or response.headers.get(MAINTENANCE_HEADER) == "true":
        kept = (MAINTENANCE_HEADER, "retry-after")
        headers = {name: value for name, value in response.headers.items() if name in kept}
        brief = httpx.Response(response.status_code, headers=headers, text=response.reason_phrase)
        raise httpx.HTTPStatusError(brief.text, request=response.request, response=brief)


class Channel:
    """`revive` starts the server again if it has died, and says whether it has."""

    def __init__(self, client: PrefectClient, address: str) -> None:
        self.revive: Callable[[], Future[bool]] | None = None
        self.fault: str | None = "it has not been asked yet"  # why the server is down
        self.holdup: str | None = None  # why requests for leases stand still, though it is up
        self.recorded_at = -math.inf  # when a record was last sent, which shows that calls run
        self.queue = RequestQueue()
        self._client = client
        self._address = address
        self._silent_since: float | None = None
        self._probed_at = self._heard_at = -math.inf
        self._probe: asyncio.Task[None] | None = None

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        priority: Priority | None,
        expect: Collection[int] = (),
        only_once: bool = False,
    ) -> httpx.Response:
        """Without a `priority`, the request waits for no other, for no pause and for no probe.

        Raises:
            ServerError: It failed, other than with a status in `expect`.
            AnswerLost: It is `only_once`, and may have arrived.
        """
        return await self._deliver(_HttpRequest(method, path, body, priority, only_once), expect)

    async def fetch(
        self,
        shape: TypeAdapter[T],
        method: str,
        path: str,
        body: Any = None,
        *,
        priority: Priority | None,
        expect: Collection[int] = (),
        only_once: bool = False,
    ) -> T | None:
        """`request`, for an answer of a known shape. A status in `expect` gives `None`."""
        message = _HttpRequest(method, path, body, priority, only_once, shape)
        response = await self._deliver(message, expect)
        return shape.validate_json(response.content) if response.is_success else None

    async def check(self) -> None:
        """Raise `ServerError` unless a Prefect API answers at the address."""
        if self.fault:
            await wait_done(self._start_probe())
        if self.fault:
            raise Unreachable(self.fault)

    async def _deliver(self, message: _HttpRequest, expect: Collection[int]) -> httpx.Response:
        if self.fault:
            if not self._probe or time.monotonic() - self._probed_at > _RESPITE_SECONDS:
                self._start_probe()
            if self._probe and message.priority is not None:
                left = self._probed_at + _PROBE_SECONDS - time.monotonic()
                await wait_done(self._probe, max(0, left))
        if message.priority is Priority.RECORD:
            self.recorded_at = time.monotonic()
        response = await self._insist(message)
        if response.is_success or response.status_code in expect:
            return response
        raise ServerError(self._said(response))

    def _start_probe(self) -> asyncio.Task[None]:
        if not self._probe or self._probe.done():
            self._probe, self._probed_at = asyncio.create_task(self._hello()), time.monotonic()
        return self._probe

    async def _hello(self) -> None:
        try:
            await self._insist(_HttpRequest("GET", _HEALTH), is_probe=True)
        except Unreachable as error:
            self.fault = str(error)
        else:
            self.fault = None  # if it refused, the first real request says what is wrong
        self._probed_at = time.monotonic()

    async def _insist(self, message: _HttpRequest, *, is_probe: bool = False) -> httpx.Response:
        """Try until the server answers, or until it is time to give up."""
        priority, began, tries = message.priority, math.inf, count()
        is_awaited = priority in (Priority.HOLDER, Priority.LEASE)
        while True:
            tried = next(tries)
            turn = None if priority is None else self.queue.take(priority, is_retry=bool(tried))
            async with turn or nullcontext():
                if self.fault and turn:
                    raise Unreachable(self.fault)
                began = min(began, time.monotonic())
                outcome = await self._try(message)
            if is_awaited:
                self.holdup = None
            if isinstance(outcome, httpx.Response):
                return outcome

            now, pause = time.monotonic(), outcome.pause(tried)
            is_down = outcome.is_silence and (
                is_probe or now - (self._silent_since or now) > _DOWN_SECONDS
            )
            is_hopeless = is_down or now - began > outcome.patience
            if is_down or (is_hopeless and priority not in (None, Priority.RECORD)):
                self.fault = outcome.why
            elif priority is not None and not is_hopeless:
                self.queue.pause(priority, pause)
            if message.only_once and outcome.may_have_arrived:
                raise AnswerLost(outcome.why)
            if is_hopeless:
                raise Unreachable(outcome.why)
            if is_awaited and now + pause - began > _HOLDUP_SECONDS:
                self.holdup = outcome.why
            if priority is None:
                await asyncio.sleep(pause)

    async def _try(self, message: _HttpRequest) -> httpx.Response | _Setback:
        asked_at = time.monotonic()
        try:
            response, setback = await self._exchange(message)
        except (JSONDecodeError, ValidationError):  # of a CSRF token, before the request was sent
            setback = _Setback(self._no_api, is_silence=True)
        except httpx.RequestError as error:
            is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            why = f"the Prefect server at {self._address} is unreachable ({describe(error)})"
            if is_unsent and await self._is_revived():
                return await self._try(message)
            setback = _Setback(why, is_silence=True, may_have_arrived=not is_unsent)
        if setback and setback.is_silence:
            self._silent_since = self._silent_since or max(asked_at, self._heard_at)
        else:
            self._silent_since, self._heard_at = None, time.monotonic()
        if not setback:
            self.queue.succeeded()
        return setback or response

    async def _exchange(self, message: _HttpRequest) -> tuple[httpx.Response, _Setback | None]:
        send = partial(self._send, message.method, message.path, message.body)
        response = await send()
        if is_stale_token(response):  # the client has dropped it, and now fetches another
            response = await send()
        if response.status_code == HTTPStatus.NOT_FOUND and not is_missing(response):
            # Either the server lacks this one route, or a proxy answers while the server is away.
            health = response if message.path == _HEALTH else await self._send("GET", _HEALTH, None)
            if not health.is_success or _is_nonsense(health, None):
                return response, _Setback(self._no_api, is_silence=True)
            response = await send()  # it may have come back just now
        return response, self._setback(response, message.shape)

    async def _send(self, method: Any, path: Any, body: Any) -> httpx.Response:
        _is_sending.set(True)
        try:
            return await self._client.request(method, path, json=body)
        except httpx.HTTPStatusError as error:
            return error.response

    def _setback(self, response: httpx.Response, shape: TypeAdapter[Any] | None) -> _Setback | None:
        status = response.status_code
        if response.headers.get(MAINTENANCE_HEADER) == "true":
            why = f"the Prefect server at {self._address} is under maintenance"
            return _Setback(why, is_silence=True)
        if response.is_success and _is_nonsense(response, shape):
            return _Setback(self._no_api, is_silence=True, may_have_arrived=True)
        if status not in _BUSY:
            return None
        return _Setback(
            self._said(response),
            may_have_arrived=status in _MAY_HAVE_ARRIVED,
            is_clash=status == _CLASH,
            told=_retry_after(response),
        )

    async def _is_revived(self) -> bool:
        if not self.revive:
            return False
        await wait_done(reviving := self.revive())
        if is_revived := not reviving.exception() and reviving.result():
            self._silent_since = None
        return is_revived

    @property
    def _no_api(self) -> str:
        if "/api" in self._address:
            return f"what answers at {self._address} is not a Prefect API"
        return f"{self._address} is not a Prefect API, whose address ends in /api"

    def _said(self, response: httpx.Response) -> str:
        why = f"{response.status_code} {label(response.text, 200)}"
        return f"the Prefect server at {self._address} said {why}"


def _is_nonsense(response: httpx.Response, shape: TypeAdapter[Any] | None) -> bool:
    """The UI answers any path with a page, and so may a proxy while the server is away."""
    try:
        if shape:
            shape.validate_json(response.content)
    except ValidationError:
        return True
    return "html" in response.headers.get("content-type", "")


def _retry_after(response: httpx.Response) -> float | None:
    """The header holds seconds or a date."""
    told = response.headers.get("retry-after", "")
    with suppress(ValueError):
        if told[:1].isdigit():
            return float(told)
        return max(0, parsedate_to_datetime(told).timestamp() - time.time())
    return None

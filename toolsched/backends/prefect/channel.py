"""The channel: every request that a process makes of one server. It lives on the background loop.

A server that is busy is waited for: all requests pause together, for as long as it says or else
for longer each time. A server that answers nothing for a while is *down*. Requests then fail at
once, so that no call waits for it, until a probe gets through.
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
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import httpx
from prefect.client.orchestration import PrefectClient

from toolsched.backends.prefect.request_queue import Priority, RequestQueue
from toolsched.core.errors import ServerError
from toolsched.threads import wait_done
from toolsched.values.text import describe, label

TIMEOUT = httpx.Timeout(15, connect=4)

_DOWN_SECONDS = 2  # how long a server may answer nothing
_BUSY_SECONDS = 60  # how long it may say that it is busy
_TOLD_SECONDS = 600  # the same, if it says for how long
_PROBE_SECONDS = 1  # how long requests wait for a probe
_RESPITE_SECONDS = 0.5  # between probes
_BUSY = (408, 429, 502, 503, 504)
_CLASH = 503  # as when a write loses a race on SQLite. Waiting longer would not better its odds
_QUICK_TRIES = 40
_MAY_HAVE_ARRIVED = (502, 504)


_is_sending: ContextVar[bool] = ContextVar("toolsched channel", default=False)


def _is_worth_logging(_: logging.LogRecord) -> bool:
    """httpx logs every request as INFO, and the watch alone would add a line a second for days."""
    return not _is_sending.get() or logging.getLogger("toolsched").isEnabledFor(logging.DEBUG)


logging.getLogger("httpx").addFilter(_is_worth_logging)


class Unreachable(ServerError):
    """The same request may succeed later."""


class AnswerLost(Unreachable):
    """The server may have done what was asked."""


class Channel:
    """`revive` starts the server again if it has died, and says whether it has."""

    def __init__(self, client: PrefectClient, address: str) -> None:
        self.revive: Callable[[], Future[bool]] | None = None
        self.fault: str | None = "it has not been asked yet"  # why the server is down
        self._client = client
        self._address = address
        self._queue = RequestQueue()
        self._silent_since: float | None = None
        self._setbacks = 0
        self._not_before = self._probed_at = self._heard_at = -math.inf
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
        """Without a `priority`, the request waits for no other.

        Raises:
            ServerError: It failed, other than with a status in `expect`.
            AnswerLost: It is `only_once`, and may have arrived.
        """
        if self.fault:
            await self._recover()
        async with nullcontext() if priority is None else self._queue.take(priority):
            response = await self._insist(method, path, body, only_once=only_once)
        if (response.is_success and not _is_page(response)) or response.status_code in expect:
            return response
        raise ServerError(self._said(response))

    async def check(self) -> None:
        """Raise `ServerError` unless a Prefect API answers at the address."""
        if self.fault:
            await wait_done(self._start_probe())
        if self.fault:
            raise Unreachable(self.fault)

    async def _recover(self) -> None:
        if not self._probe or time.monotonic() - self._probed_at > _RESPITE_SECONDS:
            self._start_probe()
        assert self._probe
        await wait_done(self._probe, max(0, self._probed_at + _PROBE_SECONDS - time.monotonic()))

    def _start_probe(self) -> asyncio.Task[None]:
        if not self._probe or self._probe.done():
            self._probe, self._probed_at = asyncio.create_task(self._hello()), time.monotonic()
        return self._probe

    async def _hello(self) -> None:
        with suppress(Unreachable):
            answer = await self._insist("GET", "/health", None, is_probe=True)
            # But for these two, the first real request says what is wrong.
            is_astray = answer.status_code == HTTPStatus.NOT_FOUND and "/api" not in self._address
            mistake = f"{self._address} is not a Prefect API, whose address ends in /api"
            self.fault = mistake if _is_page(answer) or is_astray else None
        self._probed_at = time.monotonic()

    async def _insist(
        self, method: str, path: str, body: Any, *, only_once: bool = False, is_probe: bool = False
    ) -> httpx.Response:
        began = time.monotonic()
        while True:
            while (pause := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            if self.fault and not is_probe:
                raise Unreachable(self.fault)
            asked_at = time.monotonic()
            try:
                response = await self._send(method, path, body)
            except httpx.TransportError as error:
                is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                if is_unsent and await self._is_revived():
                    continue
                why = f"the Prefect server at {self._address} is unreachable ({describe(error)})"
                self._silent_since = self._silent_since or max(asked_at, self._heard_at)
                is_hopeless = is_probe or time.monotonic() - self._silent_since > _DOWN_SECONDS
                told, is_lost, is_clash = None, not is_unsent, False
            else:
                self._silent_since, self._heard_at = None, time.monotonic()
                if response.status_code not in _BUSY:
                    self._setbacks = 0
                    self._queue.succeeded()
                    return response
                why, is_hopeless = self._said(response), False
                told, is_lost = _retry_after(response), response.status_code in _MAY_HAVE_ARRIVED
                is_clash = response.status_code == _CLASH
            patience = _BUSY_SECONDS if told is None else _TOLD_SECONDS - told
            if is_hopeless or time.monotonic() - began > patience:
                self.fault = why
            else:
                self._back_off(told, is_clash=is_clash)
            if only_once and is_lost:
                raise AnswerLost(why)
            if self.fault is why:
                raise Unreachable(why)

    async def _send(self, method: Any, path: Any, body: Any) -> httpx.Response:
        _is_sending.set(True)
        try:
            return await self._client.request(method, path, json=body)
        except httpx.HTTPStatusError as error:
            return error.response

    async def _is_revived(self) -> bool:
        if not self.revive:
            return False
        await wait_done(reviving := self.revive())
        if is_revived := not reviving.exception() and reviving.result():
            self._silent_since = None
        return is_revived

    def _back_off(self, told: float | None, *, is_clash: bool) -> None:
        self._queue.clashed()
        steps = max(0, self._setbacks - _QUICK_TRIES * is_clash)
        guess = min(0.02 * 1.4 ** min(steps, 20), 2) * random.uniform(0.5, 1.5)
        self._setbacks += 1
        self._not_before = max(self._not_before, time.monotonic() + max(told or 0, guess))

    def _said(self, response: httpx.Response) -> str:
        why = f"{response.status_code} {label(response.text, 200)}"
        return f"the Prefect server at {self._address} said {why}"


def _is_page(response: httpx.Response) -> bool:
    """As the UI answers any path, and a proxy any request during maintenance."""
    return response.is_success and "html" in response.headers.get("content-type", "")


def _retry_after(response: httpx.Response) -> float | None:
    """The header holds seconds or a date."""
    told = response.headers.get("retry-after", "")
    with suppress(ValueError):
        if told[:1].isdigit():
            return float(told)
        return max(0, parsedate_to_datetime(told).timestamp() - time.time())
    return None

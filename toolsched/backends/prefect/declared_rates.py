"""Keeps a rate's limit at what the code declares, until an operator edits it.

A limit does not say who set it. So a Prefect variable notes the rate that code last gave the limit,
and a limit that has any other rate is the operator's.
"""

import hashlib
import re
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from toolsched.backends.prefect.channel import Channel
from toolsched.backends.prefect.limits import LIMITS_PATH, ServerLimit
from toolsched.backends.prefect.request_queue import Priority

_REFUSED = range(400, 500)  # the account may lack the right to variables or events


class _RateNote(BaseModel):
    version: Literal[1] = 1
    limit_id: str
    per_second: float


class _Variable(BaseModel):
    value: object


class _LimitEvent(BaseModel):
    event: str
    payload: dict[str, object]


class _EventPage(BaseModel):
    events: list[_LimitEvent]


_VARIABLE, _EVENT_PAGE = TypeAdapter(_Variable), TypeAdapter(_EventPage)


async def declare(channel: Channel, limit: ServerLimit, per_second: float) -> bool:
    """Give the limit this rate unless an operator has edited it. Says whether it was changed."""
    noted = await _noted(channel, limit)
    is_change = limit.slot_decay_per_second != per_second
    if is_change:
        if not await _may_change(channel, limit, noted, per_second):
            return False
        path, body = f"{LIMITS_PATH}/{limit.id}", {"slot_decay_per_second": per_second}
        await channel.request("PATCH", path, body, priority=Priority.LEASE)
    if noted != per_second:
        await _note(channel, limit, per_second)
    return is_change


async def _may_change(
    channel: Channel, limit: ServerLimit, noted: float | None, per_second: float
) -> bool:
    if limit.limit != 1 or not limit.active:
        return False
    if noted is not None:
        return limit.slot_decay_per_second == noted
    # There is no note, but the server keeps the limit's events for some days.
    if first := await _oldest_event(channel, limit):
        was_made_so = first.payload.get("slot_decay_per_second") == limit.slot_decay_per_second
        return first.event.endswith(".created") and was_made_so
    # With nothing to tell by, the slower of the two rates is the one that breaks nobody's rule.
    return per_second < limit.slot_decay_per_second


async def _noted(channel: Channel, limit: ServerLimit) -> float | None:
    path = f"/variables/name/{_variable_name(limit)}"
    found = await channel.fetch(_VARIABLE, "GET", path, priority=Priority.LEASE, expect=_REFUSED)
    with suppress(ValidationError):
        note = _RateNote.model_validate(found and found.value)
        return note.per_second if note.limit_id == limit.id else None
    return None


async def _note(channel: Channel, limit: ServerLimit, per_second: float) -> None:
    ask = partial(channel.request, priority=Priority.LEASE, expect=_REFUSED)
    name = _variable_name(limit)
    body = {"value": _RateNote(limit_id=limit.id, per_second=per_second).model_dump()}
    answer = await ask("PATCH", f"/variables/name/{name}", body)
    if answer.status_code == HTTPStatus.NOT_FOUND:
        await ask("POST", "/variables/", body | {"name": name, "tags": ["toolsched"]})


async def _oldest_event(channel: Channel, limit: ServerLimit) -> _LimitEvent | None:
    which = {
        "resource": {"id": [f"prefect.concurrency-limit.{limit.id}"]},
        "event": {"name": [f"prefect.concurrency-limit.{each}" for each in ("created", "updated")]},
        "order": "ASC",
    }
    page = await channel.fetch(
        _EVENT_PAGE,
        "POST",
        "/events/filter",
        {"filter": which, "limit": 1},
        priority=Priority.LEASE,
        expect=_REFUSED,
    )
    return page.events[0] if page and page.events else None


def _variable_name(limit: ServerLimit) -> str:
    """Fewer characters are allowed in it than in the limit's name."""
    digest = hashlib.sha256(limit.name.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^a-z0-9_]', '-', limit.name.lower())}-{digest}"

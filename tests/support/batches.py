"""Shorthand for the tests that run batches."""

import asyncio
import functools

from toolsched import Call

PATIENCE = 60  # for an event that comes at once unless the product is wrong


def calls(*specs):
    """Calls numbered from 0, each from a tool's name or a pair of name and arguments."""
    pairs = ((spec, {}) if isinstance(spec, str) else spec for spec in specs)
    return [Call(id=str(i), name=name, arguments=given) for i, (name, given) in enumerate(pairs)]


def statuses(results):
    return [result.status for result in results]


def values(results):
    assert statuses(results) == ["ok"] * len(results), [result.output for result in results]
    return [result.value for result in results]


def as_async(fn):
    """The same tool as a coroutine function."""

    @functools.wraps(fn)
    async def wrapper(**arguments):
        await asyncio.sleep(0)
        return fn(**arguments)

    return wrapper


async def happens(event):
    """Wait for a `threading.Event` without blocking the loop."""
    assert await asyncio.to_thread(event.wait, PATIENCE)

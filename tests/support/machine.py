"""Lets a test have the machine to itself for a moment, while the other xdist workers wait.

Each test runs under a shared lock on one file, and `quiet` trades that for an exclusive one. A
second file is a turnstile, so that no worker starts another test while one waits for quiet.
"""

import fcntl
import functools
import os
from contextlib import contextmanager
from pathlib import Path

_HOME = os.environ.get("TOOLSCHED_HOME") if "PYTEST_XDIST_WORKER" in os.environ else None


@functools.cache
def _open(name):
    Path(_HOME).mkdir(parents=True, exist_ok=True)
    return os.open(Path(_HOME, name), os.O_CREAT | os.O_RDWR)


def _hold(mode):
    if not _HOME:  # there are no other workers
        return
    machine, turnstile = _open("tests.lock"), _open("tests.turnstile")
    fcntl.flock(machine, fcntl.LOCK_UN)
    if mode != fcntl.LOCK_UN:
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        try:
            fcntl.flock(machine, mode)
        finally:
            fcntl.flock(turnstile, fcntl.LOCK_UN)


@contextmanager
def shared():
    _hold(fcntl.LOCK_SH)
    try:
        yield
    finally:
        _hold(fcntl.LOCK_UN)


@contextmanager
def quiet():
    """Within a test. Waits until the tests that other workers are running have ended."""
    _hold(fcntl.LOCK_EX)
    try:
        yield
    finally:
        _hold(fcntl.LOCK_SH)

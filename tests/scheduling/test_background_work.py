"""Work that the process does for itself, on a thread or on the background loop."""

import threading
from contextvars import Context
from unittest.mock import Mock

import pytest

from tests.support.waiting import eventually
from toolsched.threads import run_in_background, single_flight


def test_a_failure_is_logged_unless_it_is_read_or_expected(caplog):
    async def fail(why):
        raise ValueError(why)

    assert run_in_background(fail("read"), Context()).exception()
    run_in_background(fail("expected"), Context(), expected=(ValueError,))
    run_in_background(fail("dropped"), Context())
    eventually(lambda: "ValueError: dropped" in caplog.text)
    assert "ValueError: read" not in caplog.text
    assert "ValueError: expected" not in caplog.text


def test_shared_work_that_got_no_thread_can_be_asked_for_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("no thread")))
        with pytest.raises(RuntimeError, match="no thread"):
            single_flight("key", int).result(5)
    assert single_flight("key", int).result(5) == 0

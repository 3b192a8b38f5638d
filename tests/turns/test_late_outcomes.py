"""A write that ends after its turn was cancelled gives the next delivery its true result."""

import asyncio
import threading

from pydantic import SecretStr

from tests.support.approvals import message
from tests.support.batches import PATIENCE
from toolsched import Scheduler


def test_a_late_error_quotes_no_secret(inprocess):
    cancel, may_end = threading.Event(), threading.Event()

    def login(password: SecretStr):
        cancel.set()
        may_end.wait(PATIENCE)
        raise ValueError(f"bad {password.get_secret_value()}")

    scheduler, turn = Scheduler([login]), message(("login", {"password": "hunter2hunter2"}))
    scheduler.respond(turn, batch_id="turn", cancel=cancel)
    may_end.set()
    assert scheduler.respond(turn, batch_id="turn").results[0].output.endswith("bad **********")


def test_an_async_write_that_outlasts_its_cancel_has_its_result(inprocess):
    cancel, ran = threading.Event(), []

    async def pay():
        cancel.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            ran.append("pay")
        return "Paid."

    scheduler, turn = Scheduler([pay]), message(("pay", {}))
    scheduler.respond(turn, batch_id="turn", cancel=cancel)
    assert (scheduler.respond(turn, batch_id="turn").results[0].output, ran) == ("Paid.", ["pay"])

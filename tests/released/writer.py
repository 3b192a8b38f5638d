"""A release runs this file to leave data of every kind. It dies in the middle of two batches."""

import json
import os
import sys
import threading
from pathlib import Path

import toolsched
from toolsched import Scheduler, tool

TEXT = "é" * 5000
BATCHES = {
    "finished": [("echo", {"text": TEXT}), ("fail", {})],
    "unfinished": [("send", {"to": "a"}), ("look", {}), ("send", {"to": "b"})],
    "cut": [("send", {"to": "a"}), ("save", {}), ("look", {})],
}
QUESTIONS = ("open", "approved", "denied", "used")


def id_of(name):
    """Writers have a store each, and the server refuses one id from two stores."""
    return f"{name}-{os.environ['TOOLSCHED_SCOPE']}"


def batch(name):
    specs = BATCHES.get(name, [("send", {"to": "a"}), ("refund", {"order": name})])
    return [{"id": str(n), "name": t, "arguments": given} for n, (t, given) in enumerate(specs)]


def tools(on_call, *, asks=True):
    """Each tells `on_call` that it runs."""

    def echo(text: str):
        on_call("echo")
        return text

    def fail():
        on_call("fail")
        raise OSError("full")

    def send(to: str):
        on_call(f"send {to}")
        return f"Sent to {to}."

    def look():
        on_call("look")

    def save():
        on_call("save")

    def refund(order: str):
        on_call("refund")
        return f"Refunded {order}."

    guarded = [tool(refund, needs_approval=True)] if asks else []
    return [echo, fail, send, tool(look, read_only=True), save, *guarded]


def main(version):
    assert toolsched.__file__.startswith(os.environ["PYTHONPATH"])
    hanging = threading.Semaphore(0)

    def hang(call):
        if call in ("look", "save"):
            hanging.release()
            threading.Event().wait()

    asks = version != "0.1.0"
    options = {"approval_wait": 0} if asks else {}
    scheduler = Scheduler(tools(hang, asks=asks), **options)
    with scheduler.open() as run:
        echoed, _ = scheduler.execute(batch("finished"), batch_id=id_of("finished"))
    left = {"run": run.id, "locator": echoed.spill.locator}

    for name in QUESTIONS if asks else ():
        scheduler.execute(batch(name), batch_id=id_of(name))
        (left[name],) = (a.id for a in scheduler.approvals() if a.arguments == {"order": name})
    if asks:
        scheduler.approve(left["approved"])
        scheduler.deny(left["denied"], "Too much.")
        scheduler.approve(left["used"])
        scheduler.execute(batch("used"), batch_id=id_of("used"))
    Path("left.json").write_text(json.dumps(left))

    for name in ("unfinished", "cut"):
        # With no scope, so that neither waits for the other, and death leaves no slot held.
        dying = Scheduler(tools(hang, asks=asks), scope=None)
        threading.Thread(
            target=lambda s=dying, n=name: s.execute(batch(n), batch_id=id_of(n))
        ).start()
        assert hanging.acquire(timeout=100)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])

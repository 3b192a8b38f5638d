"""Approvals, hints by argument, rates and secrets, for either kind of tool."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel, SecretStr

from tests.support.agents import FRAMEWORKS, answers
from tests.support.batches import PATIENCE
from tests.support.waiting import eventually
from toolsched import Hints, Scheduler, tool


@pytest.fixture(autouse=True)
def own_home(inprocess, monkeypatch, tmp_path):
    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path))


@pytest.fixture(params=[name for name in FRAMEWORKS if "without" not in name])
def framework(request):
    return FRAMEWORKS[request.param]


@pytest.fixture(params=["scheduler's", "agent's"])
def declare(request, framework):
    """Gives a scheduler, and a function that runs one message and returns its answers."""

    def declare(fn, **options):
        is_own = request.param == "agent's"
        scheduler = Scheduler([] if is_own else [tool(fn, **options)])
        tools, hints = ([fn], {fn.__name__: options}) if is_own else ([], None)

        def send(*arguments):
            turn = [(fn.__name__, each) for each in arguments]
            model, _ = framework(scheduler, [turn], tools, hints, None)
            return answers(model.seen)

        return scheduler, send

    return declare


class Account(BaseModel):
    user: str
    key: SecretStr


def test_a_secret_reaches_the_tool_and_not_the_log(declare, tmp_path):
    got = []

    def sign_in(pin: SecretStr, account: Account):
        """Sign in."""
        got.extend([pin.get_secret_value(), account.key.get_secret_value()])
        return f"Used {got}."

    _, send = declare(sign_in)
    send({"pin": "first-secret", "account": {"user": "someone", "key": "second-secret"}})
    assert got == ["first-secret", "second-secret"]
    stored = "".join(file.read_text() for file in tmp_path.rglob("*.jsonl"))
    assert "someone" in stored and "-secret" not in stored


def test_an_approval_is_waited_for_and_holds_back_the_calls_after_it(declare):
    ran = []

    def refund(amount: int):
        """Pay back."""
        ran.append(amount)

    scheduler, send = declare(refund, needs_approval=lambda given: given["amount"] > 10)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send, *({"amount": amount} for amount in (1, 20, 30, 4)))
        (first,) = eventually(scheduler.approvals, pause=0.01)
        assert (first.tool, first.arguments, ran) == ("refund", {"amount": 20}, [1])
        scheduler.approve(first.id)
        (second,) = eventually(scheduler.approvals, pause=0.01)
        scheduler.deny(second.id, "Too much.")
    found = sending.result()
    assert [answer.ok for answer in found] == [True, True, False, False]
    assert "Too much." in found[2].text and "a person denied" in found[3].text and ran == [1, 20]


def test_hints_by_argument_never_see_one_thing_while_the_tool_gets_another(declare):
    together, seen, ran = threading.Barrier(2, timeout=PATIENCE), [], []

    def sql(write: bool = False):
        """Query."""
        ran.append(write)
        if not write:
            together.wait()

    def hints(given):
        seen.append(given["write"])
        return Hints(read_only=given["write"] is not True)

    _, send = declare(sql, hints=hints)
    assert all(each.ok for each in send({}, {"write": False}, {"write": "yes"})[:2])
    assert seen == ran


def test_a_rate_spaces_the_calls(declare):
    starts = []

    def fetch():
        """Ask an API."""
        starts.append(time.monotonic())

    _, send = declare(fetch, rate="20/s", read_only=True)
    began = time.monotonic()
    send({}, {}, {}, {}, {})
    assert len(starts) == 5 and max(starts) - began >= 0.2  # a floor, which load cannot break

"""The store and the server's form: who was first, and what each answerer can see."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.approvals import form_id, in_the_ui
from tests.support.batches import calls, statuses
from tests.support.deployments import set_state
from tests.support.stores import dead_s3
from toolsched import ApprovalError, RunCancelled, SpillPolicy
from toolsched.backends.prefect.server import Server

BATCH = calls("refund")
PLACES = ["ui", "both", "store", "server"]


@pytest.fixture(autouse=True)
def unleased(monkeypatch):
    """Leases have no part in who was first, and would be many of the requests."""
    monkeypatch.setenv("TOOLSCHED_LEASES", "false")


@pytest.fixture
def answer(till, api, tmp_path):
    """Answers from a process that reaches only that place, and says whether it was accepted."""
    schedulers = {
        "both": till.scheduler(),
        "store": till.scheduler(backend="inprocess"),
        "server": till.scheduler(spill=SpillPolicy(url=str(tmp_path / "elsewhere"))),
    }

    def answer(place, approval, decision):
        if place == "ui":
            return in_the_ui(api, approval, decision=decision) == "ACCEPT"
        try:
            getattr(schedulers[place], decision)(approval.id)
        except ApprovalError as error:
            assert "was already" in str(error)
            return False
        return True

    return answer


def pending(till):
    assert statuses(till.resume(BATCH)) == ["pending"]
    (approval,) = till.open(backend="inprocess")
    return approval


@pytest.mark.parametrize("second", PLACES)
@pytest.mark.parametrize("first", PLACES)
def test_the_first_answer_stands_and_a_second_that_can_see_it_is_told(
    till, api, answer, first, second
):
    approval, approves = pending(till), PLACES.index(second) % 2
    decisions = ("approve", "deny") if approves else ("deny", "approve")
    assert answer(first, approval, decisions[0])
    share_nothing = {first, second} in ({"store", "ui"}, {"store", "server"})
    assert answer(second, approval, decisions[1]) == share_nothing

    # A denial that was accepted stands, whether the store had it first or the form has it.
    runs = approves and not share_nothing
    assert statuses(till.resume(BATCH)) == ["ok" if runs else "skipped"]
    assert statuses(till.resume(BATCH, backend="inprocess")) == ["ok" if runs else "skipped"]
    assert till.ran == [5] * runs
    assert api.flow_run(form_id(approval))["state_name"] == ("Approved" if runs else "Denied")


@pytest.mark.parametrize(
    "places", [("ui", "both"), ("both", "both"), ("both", "store"), ("server", "both")]
)
def test_of_two_answers_at_once_one_wins_and_the_other_is_told(till, answer, places):
    approval, together = pending(till), threading.Barrier(2)

    def at_once(place, decision):
        together.wait()
        return answer(place, approval, decision)

    with ThreadPoolExecutor(2) as pool:
        approved, denied = pool.map(at_once, places, ["approve", "deny"])
    assert approved != denied
    assert statuses(till.resume(BATCH)) == ["ok" if approved else "skipped"]


def test_each_place_lists_the_question_until_it_is_answered(till, api, tmp_path):
    approval = pending(till)
    on_server = partial(till.open, spill=SpillPolicy(url=str(tmp_path / "elsewhere")))
    assert till.open() == on_server() == [approval]
    in_the_ui(api, approval, decision="approve")
    assert on_server() == till.open() == till.open(backend="inprocess") == []


async def test_a_waiting_call_hears_of_the_uis_answer_and_logs_it(till, api):
    scheduler = till.scheduler()
    async with scheduler.open() as run:
        running = asyncio.create_task(run.execute(BATCH))
        (approval,) = await till.asked()
        assert in_the_ui(api, approval) == in_the_ui(api, approval, decision="yes") == "REJECT"
        assert in_the_ui(api, approval, decision="deny", reason="Too much.", amount=1) == "ACCEPT"
        assert (await running)[0].output == "Skipped: a person denied the call: Too much."
    logged = scheduler.replay(run.id).calls[0].approval
    assert (logged["decision"], logged["via"]) == ("denied", "ui")
    assert any(form_id(approval) in line["message"] for line in api.logs(run.id))


def test_cancelling_the_form_denies_the_call(till, api):
    set_state(api, form_id(pending(till)), "CANCELLED")
    assert "its form was closed without an answer" in till.resume(BATCH)[0].output


def test_a_deleted_form_is_made_again_on_resume(till, api):
    approval = pending(till)
    api.ask("DELETE", f"/flow_runs/{form_id(approval)}")
    assert pending(till).id == approval.id
    in_the_ui(api, till.open()[0], decision="approve")
    assert statuses(till.resume(BATCH)) == ["ok"]


async def test_cancelling_the_run_in_the_ui_withdraws_its_question(till, api):
    async with till.scheduler().open() as run:
        running = asyncio.create_task(run.execute(BATCH, batch_id=till.batch_id))
        (approval,) = await till.asked()
        set_state(api, run.id, "CANCELLING")
        with pytest.raises(RunCancelled):
            await running
    assert api.flow_run(form_id(approval))["state_name"] == "Withdrawn"
    assert in_the_ui(api, approval, decision="approve") == "ABORT"


def test_with_the_server_down_the_store_takes_an_answer(till, api):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    approval = pending(till)
    with dead_s3(silent=False) as dead, temporary_settings({PREFECT_API_URL: dead.endpoint}):
        till.scheduler().approve(approval.id)
    assert statuses(till.resume(BATCH)) == ["ok"]


async def test_waiting_calls_share_one_request_a_look(till, api, monkeypatch):
    cancel, asked, looks = threading.Event(), [], threading.Semaphore(0)
    scheduler, ask = till.scheduler(), Server.list_all

    def counted(self, path, body):
        asked.append(len(body["flow_runs"]["idempotency_key"]["any_"]))
        looks.release()
        return ask(self, path, body)

    batch = [{"id": n, "name": "refund", "hints": {"read_only": True}} for n in range(10)]
    running = asyncio.create_task(scheduler.aexecute(batch, cancel=cancel))
    await till.asked(10)
    with monkeypatch.context() as patch:
        patch.setattr(Server, "list_all", counted)
        for _ in range(2):
            await asyncio.to_thread(looks.acquire)
    cancel.set()
    await running
    assert asked[1:] == [10]


def test_an_answer_whose_form_meets_a_conflict_still_goes_to_the_store(till, api):
    """As the later of two answers at once does on PostgreSQL."""
    till.resume(BATCH)
    (approval,) = till.open()
    rival = {"key": "approval-response", "value": '{"decision": "approve"}'}
    api.ask("POST", f"/flow_runs/{form_id(approval)}/input", rival)
    till.scheduler().approve(approval.id)
    assert statuses(till.resume(BATCH)) == ["ok"]

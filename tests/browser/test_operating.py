"""An operator at the UI of a stock server, which toolsched did not start."""

import os
import re
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect
from prefect.settings import PREFECT_API_URL, temporary_settings

from tests.support.approvals import Till, choose_decision, form_id, in_the_ui
from tests.support.background import in_background
from tests.support.batches import calls, statuses
from tests.support.deployments import deployment, ending, launch
from tests.support.postgres import stock_prefect
from tests.support.prefect_api import Api
from tests.support.programs import ROOT
from tests.support.s3 import moto_server
from tests.support.stores import policy_for
from tests.support.waiting import eventually
from tests.support.workshop import Workshop, writes
from toolsched import Scheduler, tool
from toolsched.backends.prefect import liveness

PREFECT = [sys.executable, "-m", "prefect", "--no-prompt"]
DEPLOYMENT = "run-batch/my-tools"


@pytest.fixture(scope="module")
def stock():
    quick = {
        "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT1S",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    }
    with stock_prefect(quick, ui=True) as api_url, Api(api_url) as api:
        yield api


@pytest.fixture
def pointed(stock):
    with temporary_settings({PREFECT_API_URL: stock.api_url}):
        yield


@pytest.fixture(scope="module")
def project(stock, tmp_path_factory):
    """Deployed as docs/production.md says, with a worker."""
    folder, manual = tmp_path_factory.mktemp("project"), (ROOT / "docs/production.md").read_text()
    (folder / "prefect.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.S)[1])
    env = {"PREFECT_API_URL": stock.api_url, "PREFECT_WORKER_QUERY_SECONDS": "1"}
    start = [*PREFECT, "worker", "start", "--pool=toolsched", "--type=process"]
    with Workshop(folder, env) as shop, in_background(start, folder, env) as worker:
        worker.until_it_says("started!")
        subprocess.run([*PREFECT, "deploy", "--all"], cwd=folder, env=os.environ | env, check=True)
        yield shop


@pytest.fixture
def shop(project):
    project.reset()
    yield project
    project.let_go()


def deployed(stock, shop, batch):
    return launch(stock, DEPLOYMENT, {"TOOLSCHED_SPILL__URL": str(shop.folder)}, calls=batch)


def visit(page, stock, path):
    page.goto(f"{stock.api_url.removesuffix('/api')}/v2/{path}")


def press(page, stock, run_id, item):
    visit(page, stock, f"runs/flow-run/{run_id}")
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name=item).click()
    page.get_by_role("button", name=re.compile(f"^{item}")).last.click()


def test_cancel_stops_an_ad_hoc_run(page, stock, shop):
    process = shop.start(writes("a", "b", hold="a"), "--name=by hand")
    shop.held_by()
    named = {"flow_runs": {"name": {"any_": ["by hand"]}}}
    (run,) = stock.ask("POST", "/flow_runs/filter", named)
    press(page, stock, run["id"], "Cancel")

    name, message = ending(stock, run["id"])
    assert name == "Cancelled" and "1 interrupted" in message and "1 skipped" in message
    assert process.wait(60)
    assert shop.lines == ["a"]


def test_cancel_stops_a_deployed_run_and_its_log_has_the_counts(page, stock, shop):
    run_id = deployed(stock, shop, writes("a", "b", hold="a"))
    shop.held_by()
    press(page, stock, run_id, "Cancel")

    assert ending(stock, run_id)[0] == "Cancelled"
    eventually(lambda: any("Cancelled after 2 calls" in e["message"] for e in stock.logs(run_id)))
    assert shop.lines == ["a"]


def test_a_deployed_run_pauses_in_its_process_and_fails_without_a_traceback(page, stock, shop):
    run_id = deployed(stock, shop, [*writes("a", "b", hold="a"), {"id": "x", "name": "nothing"}])
    pid = shop.held_by()
    press(page, stock, run_id, "Pause")
    eventually(lambda: stock.flow_run(run_id)["state_name"] == "Paused")
    shop.let_go()
    eventually(lambda: any("run is paused" in each["message"] for each in stock.logs(run_id)))
    assert shop.lines == ["a"]
    press(page, stock, run_id, "Resume")

    assert ending(stock, run_id) == ("Failed", "3 calls: 2 ok, 1 error (not ok: x)")
    eventually(lambda: not psutil.pid_exists(pid))
    assert not [each for each in stock.logs(run_id) if "Traceback" in each["message"]]
    assert stock.flow_run(run_id)["name"].endswith(": write (2), unknown tool")
    assert shop.lines == ["a", "b"]


def test_a_deployed_batch_goes_on_once_its_approval_is_answered(page, stock, shop):
    run_id = deployed(stock, shop, writes("a", "ask", "b"))

    def link():
        told = "\n".join(each["message"] for each in stock.logs(run_id))
        return re.search(r"waits for approval: (\S+)", told)

    page.goto(eventually(link, timeout=120)[1])
    choose_decision(page, "approve")
    assert shop.lines == ["a"]
    page.get_by_role("dialog").get_by_role("button", name="Resume").click()

    assert ending(stock, run_id) == ("Completed", "3 calls: 3 ok")
    assert shop.lines == ["a", "ask", "b"]


def test_the_form_has_help_and_an_example(page, stock, project):
    visit(page, stock, f"deployments/deployment/{deployment(stock, DEPLOYMENT)['id']}/run")
    for words in ('"name": "read"', "s3://bucket/batch.json", "CompletedWithFailures"):
        expect(page.get_by_text(words).first).to_be_visible()


def test_a_failed_calls_arguments_and_a_spill_on_s3_are_a_few_clicks_away(page, stock, pointed):
    def restart(service: str):
        raise LookupError("no such service")

    text = "line\n" * 20_000
    with moto_server() as s3:
        scheduler = Scheduler([restart, tool(lambda: text, name="fetch")], spill=policy_for(s3))
        with scheduler.open() as run:
            scheduler.execute(calls("fetch", ("restart", {"service": "billing"})))
        stock.task_runs(run.id, 2)
        assert "/v2/runs/flow-run/" in run.url
        page.goto(run.url)
        expect(page.get_by_text("CompletedWithFailures").first).to_be_visible()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_role("link", name="toolsched-summary").click()
        failed = page.get_by_role("link", name="restart 1").get_attribute("href")
        with page.context.expect_event("response", lambda got: "Signature" in got.url) as opened:
            page.get_by_role("link", name=re.compile(r"100\sKB")).last.click()
        assert opened.value.body() == text.encode()

    page.goto(failed)
    for words in ('arguments: {"service": "billing"}', "LookupError: no such service", "traceback"):
        expect(page.get_by_role("log")).to_contain_text(words)


def hasten_the_automation(stock, owner):
    (made,) = stock.ask("GET", f"/automations/related-to/prefect.{owner}")
    hasty = {key: made[key] for key in ("name", "actions")}
    stock.ask(
        "PUT", f"/automations/{made['id']}", hasty | {"trigger": made["trigger"] | {"within": 10}}
    )


def test_a_run_without_a_process_crashes_but_no_live_one_or_form_does(
    stock, pointed, monkeypatch, tmp_path, scope
):
    monkeypatch.setattr(liveness, "BEAT_SECONDS", 1)
    scheduler, till = Scheduler([]), Till(tmp_path, scope)
    with scheduler.open() as first:
        like = {key: stock.flow_run(first.id)[key] for key in ("flow_id", "deployment_id")}
    hasten_the_automation(stock, f"deployment.{like['deployment_id']}")
    refunds = [{"id": n, "name": "refund", "hints": {"read_only": True}} for n in "abc"]
    till.resume(refunds)
    forms = untaken, taken, _ = sorted(till.open(), key=lambda each: each.call_id)
    hasten_the_automation(stock, f"flow.{stock.flow_run(form_id(taken))['flow_id']}")

    def states():
        return [stock.flow_run(form_id(each))["state_name"] for each in forms]

    till.scheduler().deny(taken.id)
    in_the_ui(stock, untaken, decision="approve")
    with scheduler.open() as live:
        dead = stock.ask("POST", "/flow_runs/", like | {"state": {"type": "RUNNING"}})
        assert ending(stock, dead["id"])[0] == "Crashed"
    ending(stock, form_id(untaken))
    assert states() == ["Answered", "Denied", "AwaitingApproval"]
    assert statuses(till.resume(refunds)) == ["ok", "skipped", "pending"]
    assert states() == ["Approved", "Denied", "AwaitingApproval"]
    history = stock.ask("GET", f"/flow_run_states/?flow_run_id={live.id}")
    assert sorted(each["name"] for each in history) == ["Completed", "Running"]

"""The real Prefect UI in Chromium: from a run's link to the bytes of a spill."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from flows.source_report import source_report
from tests.support.approvals import Till, choose_decision
from tests.support.batches import calls, statuses
from tests.support.programs import ROOT
from tests.support.s3 import moto_server
from tests.support.stores import policy_for
from toolsched import Call, Scheduler, SpillPolicy, tool
from toolsched.backends.prefect.server import connect
from toolsched.core.approvals import as_text
from toolsched.settings import load_settings

BAIT = "/bait.png"
MARKUP = f"<img src={BAIT}>![x]({BAIT})"
HOSTILE = [
    f"<script>fetch('{BAIT}')</script>",
    MARKUP,
    "```",
    f"![after a fence]({BAIT})",
    "``````",
    f"\r~~~\r![after a longer one]({BAIT})",
    "\x1b[31mé😀",
]
TEXT = "\n".join(HOSTILE + [f"line {number}" for number in range(10_000)])


@pytest.fixture
def page(page):
    """The test fails if the page asks for the bait."""
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    yield page
    assert asked
    assert [url for url in asked if BAIT in url] == []


@pytest.fixture(scope="module")
def s3():
    with moto_server() as server:
        yield server


@pytest.fixture(params=["local", "s3"])
def policy(request, tmp_path):
    if request.param == "local":
        return SpillPolicy(url=tmp_path)
    return policy_for(request.getfixturevalue("s3").fresh())


def run_of(tools, batch, policy=None):
    scheduler = Scheduler(tools, spill=policy)
    with scheduler.open() as run:
        scheduler.execute(batch)
    return run


def open_artifact(page, run, key):
    page.goto(run.url)
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name=key).click()


def open_whole_result(page):
    with page.context.expect_event(
        "response", lambda got: ".result." in got.url and got.ok
    ) as opened:
        page.get_by_role("link", name="Open the whole result").click()
    return opened.value


def test_a_spills_artifact_shows_text_and_its_link_opens_the_exact_bytes(page, policy):
    run = run_of([tool(lambda: TEXT, name="fetch")], calls("fetch"), policy)
    open_artifact(page, run, "spill-fetch-0")

    preview = page.locator("pre").first
    for line in [*HOSTILE[:5], r"\x1b[31mé😀", "line 9999"]:
        expect(preview).to_contain_text(line)

    opened = open_whole_result(page)
    assert opened.body() == TEXT.encode()
    expect(opened.frame.locator("body > pre")).to_contain_text(MARKUP)


def test_the_graph_of_a_users_flow_leads_through_its_calls_to_a_tasks_spill(page, api, monkeypatch):
    monkeypatch.chdir(ROOT)
    with (server := connect(load_settings())).as_current():
        run_id = source_report(return_state=True).state_details.flow_run_id
    api.task_runs(run_id, 4)
    # The UI draws this on a canvas, where a test can read nothing.
    nodes = dict(api.ask("GET", f"/flow_runs/{run_id}/graph-v2")["nodes"])
    (first,) = [node for node in nodes.values() if not node["parents"]]
    fed = [nodes[child["id"]] for child in first["children"]]
    (last,) = {child["id"] for node in fed for child in node["children"]}
    assert sorted(node["label"] for node in fed) == ["grep classes", "grep functions"]

    page.goto(server.run_url(run_id))
    for node in [*fed, nodes[last]]:
        page.get_by_role("tab", name="Task Runs").click()
        page.get_by_role("link", name=node["label"]).click()
        page.get_by_role("tab", name="Task Inputs").click()
        for parent in node["parents"]:
            expect(page.get_by_role("tabpanel")).to_contain_text(parent["id"])
        page.locator(f"a[href$='{run_id}']").first.click()

    page.goto(server.task_url(last))
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="spill-write-report").click()
    expect(page.locator("pre").first).to_contain_text("# classes")
    report = open_whole_result(page).text()
    assert "class Scheduler:" in report and "def spill_result(" in report


def test_a_log_line_opens_the_whole_of_a_value_that_it_has_cut(page):
    text = TEXT[:30_000]
    page.goto(run_of([tool(lambda: text, name="fetch")], calls("fetch")).url)

    expect(page.get_by_role("log")).to_contain_text("result, cut from 30 KB")
    with page.context.expect_event(
        "response", lambda got: ".result." in got.url and got.ok
    ) as opened:
        page.get_by_role("log").get_by_role("link", name="/spills/").click()
    assert opened.value.body() == text.encode()


def test_the_summary_the_logs_and_the_task_runs_show_names_and_errors_as_text(page, api, scope):
    def fail():
        raise ValueError(MARKUP)

    tools = [tool(fail, name=MARKUP), tool(lambda: b"\xff\0", name="data", read_only=True)]
    batch = [Call(id=f"`|\n{MARKUP}", name=MARKUP), Call(id='"]-->x', name="data")]
    run = run_of(tools, batch)
    api.task_runs(run.id, 2)

    page.goto(run.url)
    expect(page.get_by_role("log")).to_contain_text(f"ValueError: {MARKUP}")
    page.get_by_role("tab", name="Task Runs").click()
    for kind in ("exclusive", "parallel"):
        expect(page.get_by_text(f"toolsched.{scope}.{kind}")).to_be_visible()

    open_artifact(page, run, "toolsched-summary")
    expect(page.get_by_role("row")).to_have_count(6)
    expect(page.get_by_role("row").nth(2)).to_contain_text(MARKUP[:20])
    expect(page.locator("svg.flowchart .node")).to_contain_text([MARKUP[:20], '"]-->x'])
    expect(page.locator("svg.flowchart .flowchart-link")).to_have_count(1)
    with page.expect_download() as download:
        page.get_by_role("link", name=re.compile(r"2\sbytes")).click()
    assert Path(download.value.path()).read_bytes() == b"\xff\0"


def test_an_approval_shows_as_text_and_of_two_people_the_second_is_told(page, policy, scope):
    till, text = Till(policy, scope), "\n".join(HOSTILE)
    send = tool(lambda text: till.note(), name=MARKUP, needs_approval=lambda given: given["text"])
    batch = [Call(id=f"```\n{MARKUP}", name=MARKUP, arguments={"text": text})]
    till.resume(batch, send)
    (approval,) = till.open()

    def fill_in(page, decision):
        page.goto(approval.url)
        expect(page.get_by_role("log")).to_contain_text("Choose Resume")
        choose_decision(page, decision)
        return page.get_by_role("dialog", name="Resume Flow Run")

    with page.context.new_page() as other:
        first, second = fill_in(page, "approve"), fill_in(other, "deny")
        shown = re.sub(r"\n +↪ ", "", first.locator("pre").inner_text())
        assert shown.strip() == as_text(approval)
        first.get_by_role("button", name="Resume").click()
        expect(first).to_be_hidden()
        second.get_by_role("button", name="Resume").click()
        expect(
            other.get_by_text("Cannot resume a flow run that is not paused").first
        ).to_be_visible()

    for _ in range(2):
        assert statuses(till.resume(batch, send)) == ["ok"]
    assert till.ran == ["note"]

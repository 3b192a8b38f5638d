"""`toolsched up` in this checkout, with its own home, and the deployments of `prefect.yaml`."""

import json
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.background import in_background
from tests.support.deployments import deployment, ending, launch
from tests.support.prefect_api import Api, holding
from tests.support.processes import is_alive
from tests.support.programs import ROOT, TOOLSCHED, free_port, toolsched
from tests.support.waiting import eventually
from tests.support.workshop import Workshop, writes
from toolsched import ConfigError, Scheduler, ServerError, SpillPolicy, tool
from toolsched.cli.services import Services
from toolsched.deploy.project import Project
from toolsched.localserver import control, credentials
from toolsched.settings import load_settings


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    yield {"TOOLSCHED_HOME": str(folder)}
    control.stop(folder)


@pytest.fixture(scope="module")
def up(env):
    with in_background([*TOOLSCHED, "up"], ROOT, env) as process:
        process.until_it_says("started!")
        yield process


@pytest.fixture(scope="module")
def exported(up):
    return dict(re.findall(r"export (\w+)=(\S+)", up.said))


@pytest.fixture(scope="module")
def served(exported, env):
    with Api(exported["PREFECT_API_URL"], Path(env["TOOLSCHED_HOME"])) as api:
        yield api


def test_it_prints_a_link_that_opens_the_ui(up):
    link = re.search(r"Prefect UI: +(\S+)", up.said)[1]
    with httpx.Client(headers={"Accept": "text/html"}, follow_redirects=True) as browser:
        browser.get(link).raise_for_status()
        assert "<title>Prefect" in browser.get(link.partition("?")[0]).text


def test_four_deployments_are_made_and_none_stores_a_path(served):
    deployments = served.ask("POST", "/deployments/filter", {})
    schedules = {each["name"]: len(each["schedules"]) for each in deployments}
    assert schedules == {"on-demand": 0, "source-index": 1, "own-flow": 0, "nightly": 1}
    assert str(ROOT) not in json.dumps(deployments)


def test_a_schedule_fires_and_its_run_shows_tasks_and_a_spill_link(served, up, env):
    example = deployment(served, "run-batch/source-index")
    path = f"/deployments/{example['id']}/schedules/{example['schedules'][0]['id']}"
    served.ask("PATCH", path, {"schedule": {"interval": 10}})  # instead of every hour
    # The scheduler looks at a deployment that has changed within seconds, and else once a minute.
    served.ask("PATCH", f"/deployments/{example['id']}", {"description": "Sooner."})
    taken = {
        "deployments": {"id": {"any_": [example["id"]]}},
        "flow_runs": {"state": {"type": {"not_any_": ["SCHEDULED"]}}},
    }
    run = eventually(lambda: served.ask("POST", "/flow_runs/filter", taken), timeout=120)[0]
    served.ask("PATCH", path, {"active": False})

    assert run["auto_scheduled"]
    assert ending(served, run["id"]) == ("Completed", "4 calls: 4 ok")
    assert set(served.task_runs(run["id"], 4)) == {
        "list_files modules",
        "grep todos",
        "grep index",
        "read first-module",
    }
    (artifact,) = [each for each in served.artifacts(run["id"]) if each["task_run_id"]]
    link = re.search(r"http://127\.0\.0\.1:\d+/spills/[\w./-]+", artifact["data"])[0]
    assert "class Scheduler:" in served.get(link).raise_for_status().text

    token = credentials.read(Path(env["TOOLSCHED_HOME"]))
    assert holding(token, env["TOOLSCHED_HOME"]) == ["token"]
    children = psutil.Process(up.pid).children(recursive=True)
    for child in children:
        with suppress(psutil.Error):
            assert token not in str(child.cmdline())


def test_the_other_deployments_run_on_demand(served):
    read = {"id": "licence", "name": "read", "arguments": {"path": "LICENSE"}}
    batch = launch(served, "run-batch/on-demand", calls=[read])
    pruning, own = launch(served, "prune/nightly"), launch(served, "source-report/own-flow")
    assert ending(served, batch) == ("Completed", "1 call: 1 ok")
    assert ending(served, pruning) == ("Completed", "Removed 0 files.")
    assert ending(served, own)[0] == "Completed"
    runs = {name.partition("-")[0]: run for name, run in served.task_runs(own, 4).items()}
    assert runs.keys() == {"find_package", "grep classes", "grep functions", "write_report"}
    assert runs["write_report"]["id"] in [each["task_run_id"] for each in served.artifacts(own)]


def test_beside_a_configured_server_it_runs_only_a_viewer(served, exported, tmp_path):
    port, home = free_port(), tmp_path / "home"
    env = {"TOOLSCHED_HOME": str(home)} | exported
    policy = SpillPolicy(url=str(home / "spills"), viewer_url=f"http://127.0.0.1:{port}")
    with in_background([*TOOLSCHED, "up", f"--viewer-port={port}"], tmp_path, env) as up:
        up.until_it_says("Serving the spills")
        big = tool(lambda: "x" * 60_000, name="big", read_only=True)
        (result,) = Scheduler([big], spill=policy).execute([{"id": "a", "name": "big"}])
        assert httpx.get(result.spill.url).text == result.value
        children = psutil.Process(up.pid).children()
        up.send_signal(signal.SIGINT)
        assert up.wait(90) == 0
        assert served.api_url in up.said
    assert not any(child.is_running() for child in children)
    assert not control.last_known(home)
    assert served.ask("GET", "/health")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "deployments"),
        ("deployments: [", "prefect.yaml is not valid YAML"),
        ("deployments: [{name: a, entrypoint: a.b}]", "deployments.0.work_pool"),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(tmp_path, monkeypatch, text, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prefect.yaml").write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        Project.read(load_settings())


def test_what_prefect_cannot_deploy_is_named_and_nothing_stays_running(exported, tmp_path):
    text = "deployments: [{name: a, entrypoint: 'gone.py:f', work_pool: {name: p}}]"
    (tmp_path / "prefect.yaml").write_text(text)
    env = {"TOOLSCHED_HOME": str(tmp_path)} | exported
    refused = toolsched("up", cwd=tmp_path, env=env, timeout=120)
    assert refused.returncode == 2
    assert "gone.py" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert not list(tmp_path.glob("up/*"))


def test_a_service_that_ends_is_started_again_until_that_proves_hopeless(tmp_path, caplog):
    with Services(tmp_path) as services:
        services.start("the worker", [sys.executable, "-c", "raise SystemExit(7)"], {})
        with pytest.raises(ServerError, match="ended 3 times in a row, last with exit code 7"):
            eventually(services.restart_ended)
    assert caplog.text.count("Starting the worker again") == 2


def test_down_settles_a_running_batch_and_stops_everything(up, served, env, tmp_path, monkeypatch):
    """Last in the file, as the others need what it stops."""
    with Workshop(tmp_path) as shop:
        tools = {"TOOLSCHED_TOOLS": str(tmp_path / "mine.py")}
        run_id = launch(served, "run-batch/on-demand", tools, calls=writes("a", "b", hold="a"))
        shop.held_by()
        children = psutil.Process(up.pid).children(recursive=True)
        assert toolsched("down", env=env).returncode == 0
        assert up.wait(90) == 0
        assert not any(is_alive(child.pid) for child in children)

    monkeypatch.setenv("TOOLSCHED_HOME", env["TOOLSCHED_HOME"])
    assert [call.status for call in Scheduler([]).replay(run_id).calls] == [
        "interrupted",
        "skipped",
    ]
    leases = Path(env["TOOLSCHED_HOME"], "server/concurrency_leases/expirations.json")
    assert json.loads(leases.read_text()) == {}

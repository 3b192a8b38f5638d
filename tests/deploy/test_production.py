"""A user's own tools, deployed as docs/production.md says: PostgreSQL, S3 and two workers."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from tests.support.background import in_background
from tests.support.contention import check_four_processes
from tests.support.deployments import ending, launch, set_state
from tests.support.postgres import prefect_on_postgres
from tests.support.prefect_api import Api
from tests.support.programs import ROOT, toolsched
from tests.support.s3 import BUCKET, moto_server
from tests.support.waiting import eventually
from tests.support.workshop import Workshop, writes

PREFECT = [sys.executable, "-m", "prefect", "--no-prompt"]
DEPLOYMENT = "run-batch/my-tools"
SCOPE = "production"


@pytest.fixture(scope="module")
def served():
    with prefect_on_postgres() as api_url, Api(api_url) as api:
        yield api


@pytest.fixture(scope="module")
def s3():
    with moto_server() as server:
        yield server


@pytest.fixture(scope="module")
def project(served, s3, tmp_path_factory):
    """Deployed from one folder and run in another, by workers that each have their own home."""
    deployer, project = tmp_path_factory.mktemp("deployer"), tmp_path_factory.mktemp("project")
    manual = (ROOT / "docs/production.md").read_text()
    (deployer / "prefect.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.S)[1])
    env = s3.env | {
        "PREFECT_API_URL": served.api_url,
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "TOOLSCHED_SCOPE": SCOPE,
    }
    start = [*PREFECT, "worker", "start", "--pool=toolsched", "--type=process", "--limit=1"]
    with ExitStack() as stack:
        shop = stack.enter_context(Workshop(project))
        for name in ("one", "two"):
            home = {"TOOLSCHED_HOME": str(tmp_path_factory.mktemp(name))}
            stack.enter_context(in_background(start, project, env | home)).until_it_says("started!")
        subprocess.run(
            [*PREFECT, "deploy", "--all"], cwd=deployer, env=os.environ | env, check=True
        )
        yield shop


@pytest.fixture
def shop(project):
    project.reset()
    yield project
    project.let_go()


def test_a_huge_batch_with_braces_arrives_intact_by_url(served, s3, shop):
    line = "Dear {{ name }}, {{ $HOME }} é " + "x" * 600_000
    batch = [{"id": "w", "name": "write", "arguments": {"line": line}}]
    s3.client.put_object(Bucket=BUCKET, Key="batches/big.json", Body=json.dumps(batch).encode())
    run_id = launch(served, DEPLOYMENT, batch_url=f"s3://{BUCKET}/batches/big.json")

    assert ending(served, run_id) == ("Completed", "1 call: 1 ok")
    assert shop.lines == [line]
    shown = "\n".join(each["data"] for each in served.artifacts(run_id) if each["task_run_id"])
    links = re.findall(rf"{re.escape(s3.endpoint)}[^\s<>()]+", shown)
    assert f"wrote {line}" in [httpx.get(link).text for link in links]


def test_two_workers_take_turns_and_a_cancel_in_the_ui_frees_the_slot(served, shop):
    first = launch(served, DEPLOYMENT, calls=writes("a", "b", hold="a"))
    shop.held_by()
    second = launch(served, DEPLOYMENT, calls=writes("c"))
    eventually(lambda: any("Waiting" in each["message"] for each in served.logs(second)), 120)
    assert shop.lines == ["a"]

    set_state(served, first, "CANCELLING")
    assert ending(served, first)[0] == "Cancelled"
    assert ending(served, second) == ("Completed", "1 call: 1 ok")
    assert shop.lines == ["a", "c"]
    shown = served.task_runs(first, 2)
    assert [shown[f"write {id_}"]["state_name"] for id_ in "ab"] == ["Interrupted", "Skipped"]
    assert served.is_given_back(SCOPE)


def test_a_retry_after_kill_9_resumes(served, shop):
    run_id = launch(served, DEPLOYMENT, calls=writes("a", "b", "c", hold="b"))
    os.kill(shop.held_by(), signal.SIGKILL)
    assert ending(served, run_id)[0] == "Crashed"
    env = {"PREFECT_API_URL": served.api_url}
    assert toolsched("limits", "--free", "--scope", SCOPE, env=env).returncode == 0  # or wait

    set_state(served, run_id, "SCHEDULED", "AwaitingRetry")
    assert ending(served, run_id) == ("Failed", "3 calls: 2 ok, 1 interrupted (not ok: b)")
    assert shop.lines == ["a", "b", "c"]


def test_four_processes_on_postgresql_never_overlap_a_write(served, scope, tmp_path):
    check_four_processes(served, scope, tmp_path, {"PREFECT_API_URL": served.api_url})

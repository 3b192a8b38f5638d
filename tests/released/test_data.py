"""What a release writes, when it is really run, opens today."""

import json
import os
import shlex
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest

from tests.released import writer
from tests.released.writer import TEXT, batch, id_of
from tests.support.batches import statuses
from tests.support.mcp_oauth import Authority
from tests.support.mcp_proxied import running
from tests.support.mcp_servers import one
from tests.support.programs import ROOT
from toolsched import PlanError, Scheduler

SETTINGS = """
version = 1
max_concurrency = 3
[spill]
url = "store"
max_inline_bytes = 2000
"""
# 0.1.0 writes records of version 1, and knows no other back end and no approvals.
WRITERS = ["0.1.0 prefect", "0.2.0 inprocess", "0.2.0 prefect"]
each_writer = pytest.mark.parametrize("old", WRITERS, indirect=True)
each_that_asks = pytest.mark.parametrize("old", WRITERS[1:], indirect=True)


def python(release, *arguments, cwd, **variables):
    env = os.environ | {"PYTHONPATH": str(release)} | variables
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.fixture(scope="module")
def written():
    """What each writer has left. The tests share it, and each takes other batches."""
    return {}


@pytest.fixture
def old(request, written, releases, tmp_path, monkeypatch):
    """Today's scheduler, in the folder and the scope of a release that has died there."""
    version, backend = request.param.split()
    if backend == "prefect":
        request.getfixturevalue("api")
    folder, scope = written.setdefault(request.param, (tmp_path, f"old-{uuid.uuid4().hex[:8]}"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TOOLSCHED_SCOPE", scope)
    monkeypatch.setenv("TOOLSCHED_BACKEND", backend)
    if folder == tmp_path:
        (folder / "toolsched.toml").write_text(SETTINGS)
        python(releases[version], writer.__file__, version, cwd=folder)
    ran, left = [], json.loads((folder / "left.json").read_text())
    with Scheduler(writer.tools(ran.append), approval_wait=0) as scheduler:

        def resume(name, **options):
            return scheduler.execute(batch(name), batch_id=id_of(name), **options)

        yield SimpleNamespace(scheduler=scheduler, resume=resume, ran=ran, left=left, folder=folder)


@each_writer
def test_a_log_and_its_spills_open(old):
    logged = old.scheduler.replay(old.left["run"])
    assert logged.state.startswith("Completed") and statuses(logged.calls) == ["ok", "error"]
    assert logged.calls[0].spill.locator.startswith((old.folder / "store").as_uri())
    assert logged.calls[0].full_content() == TEXT
    assert logged.calls[0].full_arguments() == {"text": TEXT}

    page = one(old.scheduler, "read_spill", locator=old.left["locator"], limit=10)
    assert page.value == {"text": TEXT[:5], "next_offset": 10, "size": 10_000}


@each_writer
def test_a_finished_batch_gives_its_results_and_keeps_its_id(old):
    first, second = old.resume("finished")
    assert (first.value, second.output, old.ran) == (TEXT, "Error: OSError: full", [])
    with pytest.raises(PlanError):
        old.scheduler.execute(batch("cut"), batch_id=id_of("finished"))


@each_writer
def test_an_unfinished_batch_goes_on_once(old):
    for _ in range(2):
        results = old.resume("unfinished", scope=None)
        assert [each.value for each in results] == ["Sent to a.", None, "Sent to b."]
        assert old.ran == ["look", "send b"]


@each_writer
def test_a_write_that_was_cut_does_not_run_again(old):
    assert statuses(old.resume("cut", scope=None)) == ["ok", "interrupted", "ok"]
    assert old.ran == ["look"]


@each_that_asks
def test_an_open_approval_stays_open_and_takes_an_answer(old):
    assert statuses(old.resume("open")) == ["ok", "pending"]
    listed = {each.id: each.arguments for each in old.scheduler.approvals()}
    assert listed.keys() & old.left.values() == {old.left["open"]}
    assert listed[old.left["open"]] == {"order": "open"}

    old.scheduler.approve(old.left["open"])
    assert (statuses(old.resume("open")), old.ran) == (["ok", "ok"], ["refund"])


@each_that_asks
def test_answers_stand_and_a_yes_is_spent_once(old):
    _, denied = old.resume("denied")
    assert denied.status == "skipped" and "Too much." in denied.output
    assert (old.resume("used")[1].value, old.ran) == ("Refunded used.", [])
    for _ in range(2):
        assert (old.resume("approved")[1].value, old.ran) == ("Refunded approved.", ["refund"])


def test_a_sign_in_still_holds(releases, inprocess, tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path))
    browser = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.support.mcp_oauth", "%s"]
    with running(Authority()) as server:
        url = f"{server.url}/mcp"
        login = ["-m", "toolsched", "login", url]
        python(releases["0.2.0"], *login, cwd=releases["0.2.0"], BROWSER=shlex.join(browser))
        with Scheduler([], mcp={"crm": {"url": url}}) as scheduler:
            assert one(scheduler, "crm__write").value == "done"
    assert len(server.grants) == 1

"""Spills in S3, against moto and against SeaweedFS, which checks credentials and signatures."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings
from starlette.testclient import TestClient

from tests.support.batches import calls
from tests.support.images import PNG
from tests.support.programs import toolsched
from tests.support.s3 import metered, moto_server, seaweedfs_server
from tests.support.stores import policy_for
from toolsched import Scheduler, SpillPolicy, tool
from toolsched.runlog.prune import parse_age, prune
from toolsched.runlog.replay import find_run
from toolsched.spill import locators
from toolsched.spill.store import Store
from toolsched.spill.viewer import viewer

LINE = "<b>é😀</b>\r\n"


@tool(read_only=True)
def lines(count: int = 10_000):
    return LINE * count


@pytest.fixture(scope="module")
def moto():
    with moto_server() as s3:
        yield s3


@pytest.fixture(scope="module", autouse=True)
def seaweedfs():
    """A future of the server, which idles for 15 s as it starts. moto's tests run meanwhile."""
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        yield pool.submit(stack.enter_context, seaweedfs_server())


@pytest.fixture(scope="module", params=["moto", "seaweedfs"])
def server(request, moto, seaweedfs):
    return moto if request.param == "moto" else seaweedfs.result()


@pytest.fixture
def s3(server):
    return server.fresh()


def spill_to(policy):
    scheduler = Scheduler([lines], spill=policy)
    with scheduler.open() as run:
        (result,) = scheduler.execute(calls("lines"))
    return run, result


def test_a_spill_links_to_a_signed_url_that_opens_as_text_and_stays_out_of_the_log(s3, api, home):
    run, result = spill_to(policy_for(s3))
    opened = httpx.get(result.spill.url)

    assert result.spill.locator.startswith(f"{s3.url}/v2/{run.id}/0.result.")
    assert opened.content == result.value.encode()
    assert opened.headers["content-type"] == "text/plain; charset=utf-8"
    (artifact,) = [each["data"] for each in api.artifacts(run.id) if each["task_run_id"]]
    assert result.spill.url in artifact
    assert "The link expires" in artifact
    assert "Signature" not in (home / "runs" / f"{run.id}.jsonl").read_text("utf-8")


def test_a_large_result_goes_up_once_and_a_page_of_it_costs_about_a_page(s3):
    with metered(s3) as (relayed, traffic):
        scheduler = Scheduler([lines], spill=policy_for(relayed))
        with scheduler.open():
            (result,) = scheduler.execute(calls(("lines", {"count": 1_400_000})))
            before = traffic.copy()
            where = {"locator": result.spill.locator, "offset": 15_000_000}
            (page,) = scheduler.execute(calls(("read_spill", where)))
            fetched = traffic["down"] - before["down"]

    assert result.spill.size == 21_000_000 < before["up"] < 21_100_000
    assert page.value["text"].startswith(LINE * 3000)
    assert 49_000 < fetched < 55_000


def test_another_machine_finds_a_stored_log_by_a_flow_run_that_was_made_later(
    moto, api, tmp_path, monkeypatch
):
    policy = policy_for(moto.fresh())
    scheduler = Scheduler([os.getpid], spill=policy)
    scheduler.execute([{"id": "a", "name": "getpid"}])
    (stored,) = Store(policy).names("runs")
    flow_run_id = api.flow_run(run_id := Path(stored).stem)["id"]
    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path))
    with temporary_settings({PREFECT_API_URL: api.api_url}):
        assert Scheduler([], spill=policy).replay(flow_run_id).id == run_id != flow_run_id


def test_another_machine_replays_the_run_from_the_store(s3, tmp_path):
    run, result = spill_to(policy_for(s3))
    logged = find_run(run.id[:8], tmp_path, policy_for(s3))

    assert logged.state == "Completed"
    assert logged.calls[0].full_content() == result.value


def test_one_process_spills_with_the_usual_aws_variables_and_another_reads(moto, tmp_path):
    s3 = moto.fresh()
    reader = Scheduler([], spill=policy_for(s3))
    assert Store(policy_for(s3)).names("v2") == []  # what a cached listing would go on saying
    (tmp_path / "mine.py").write_text(
        "from toolsched import tool\n@tool\ndef big(): return 'é' * 10**5"
    )
    batch = json.dumps([{"id": "a", "name": "big"}])

    ran = toolsched("run", "-", "--tools", tmp_path / "mine.py", "--json", input=batch, env=s3.env)
    locator = json.loads(ran.stdout)[0]["spill"]["locator"]
    (page,) = reader.execute(calls(("read_spill", {"locator": locator, "limit": 10})))

    assert page.value == {"text": "ééééé", "next_offset": 10, "size": 200_000}
    assert toolsched("spill", "cat", locator, env=s3.env).stdout == "é" * 10**5


def test_an_image_opens_as_one_by_its_signed_link_and_through_the_viewer(moto):
    policy = policy_for(moto.fresh())
    scheduler = Scheduler([tool(lambda: PNG, name="shot")], spill=policy)
    spill = scheduler.execute(calls("shot"))[0].spill
    client = TestClient(viewer(lambda: [Store(policy)]))
    redirect = client.get(f"/{locators.split(spill.locator)[1]}", follow_redirects=False)
    for opened in map(httpx.get, [spill.url, redirect.headers["location"]]):
        assert (opened.headers["content-type"], opened.content) == ("image/png", PNG)


def test_the_viewer_redirects_to_a_fresh_signed_url(s3):
    policy = policy_for(s3, viewer_url="http://127.0.0.1:4210/")
    _, result = spill_to(policy)
    client = TestClient(viewer(lambda: [Store(policy)]), "http://127.0.0.1:4210")
    answer = client.get(result.spill.url, follow_redirects=False)

    assert result.spill.url == f"http://127.0.0.1:4210/{locators.split(result.spill.locator)[1]}"
    assert answer.status_code == 302
    assert httpx.get(answer.headers["location"]).content == result.value.encode()
    assert client.get(result.spill.url.replace("/0.", "/1.")).status_code == 404


def test_prune_expires_spills_and_log_copies_by_age(s3, tmp_path):
    spill_to(policy_for(s3))
    assert prune(tmp_path, policy_for(s3), parse_age("1h")) == []
    assert len(prune(tmp_path, policy_for(s3), parse_age("0s"))) == 2
    assert s3.keys() == []


def test_a_wrong_secret_or_bucket_costs_no_text_and_makes_no_bucket(seaweedfs, moto, caplog):
    strict = seaweedfs.result()
    wrong_secret = strict.storage_options | {"secret": "hunter2"}
    for url, options in [(strict.url, wrong_secret), ("s3://typo/x", moto.storage_options)]:
        _, result = spill_to(SpillPolicy(url=url, storage_options=options))
        assert (result.output, result.spill) == (result.value, None)

    refused, missing = [each for each in caplog.messages if "stay inline" in each]
    assert "PermissionError" in refused
    assert "hunter2" not in refused
    assert "bucket does not exist" in missing
    assert len(moto.client.list_buckets()["Buckets"]) == 1

"""What an operator can learn of a run on the server, and do to it."""

import asyncio
import json
import re
import threading
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from uuid import uuid4

import pytest
import yaml
from prefect import tags
from prefect.settings import PREFECT_API_URL, temporary_settings

from tests.support import waiting
from tests.support.approvals import Till, form_id, in_the_ui
from tests.support.batches import PATIENCE, calls, statuses
from tests.support.deployments import ending, set_state
from tests.support.logs import latest_run
from tests.support.programs import ROOT
from tests.support.workshop import Workshop, writes
from toolsched import RunCancelled, Scheduler, ServerError, SpillPolicy, paths, tool
from toolsched.backends.prefect import live_summary
from toolsched.spill.store import Store
from toolsched.threads import PerProcess
from toolsched.turns import approvals, open_forms
from toolsched.values.text import without_token

eventually = partial(asyncio.to_thread, waiting.eventually)


@tool(read_only=True)
def echo(text: str = "", times: int = 1):
    return text * times


def fail(path: str = ""):
    raise ValueError(f"no {path}")


class Editor:
    """Its edits last until they are let go."""

    def __init__(self):
        self.began, self.go = asyncio.Queue(), asyncio.Event()

        @tool(writes=paths("path"))
        async def edit(path: str):
            self.began.put_nowait(path)
            await self.go.wait()

        self.edit = edit


def edits(*files):
    return calls(*(("edit", {"path": f"/srv/{file}"}) for file in files))


def shown(api, run):
    return "\n".join(line["message"] for line in api.logs(run.id))


def state(api, run):
    return api.flow_run(run.id)["state"]


async def waits(api, run, name, cause):
    def message():
        found = api.task_runs_now(run.id).get(name, {}).get("state") or {}
        return found.get("name") == "Waiting" and cause in found["message"]

    await eventually(message)


def test_a_run_is_named_for_its_tools_and_shows_whom_it_is_for(api, scope):
    scheduler = Scheduler([echo])
    with scheduler.open(tags=["support"], metadata={"user": "u-17"}) as run:
        scheduler.execute(calls("echo", "echo", "invented"))
    seen = api.flow_run(run.id)
    assert (seen["name"], seen["tags"]) == ("echo (2), unknown tool", [f"scope:{scope}", "support"])
    assert (seen["parameters"], bool(seen["deployment_id"])) == ({"user": "u-17"}, True)


def test_a_calls_line_has_its_arguments_result_and_traceback_within_the_cap(api):
    scheduler = Scheduler([echo, fail], ui_preview_bytes=500)
    with scheduler.open() as run:
        scheduler.execute(calls(("echo", {"text": "ab", "times": 999}), ("fail", {"path": "p"})))
    lines = {line["task_run_id"]: line["message"] for line in api.logs(run.id)}
    good, bad = (lines[api.task_runs(run.id, 2)[name]["id"]] for name in ("echo 0", "fail 1"))
    assert re.match(r'echo 0: ok in .*\narguments: {"text": "ab", "times": 999}\n', good)
    assert 500 < len(good) < 850
    for part in ('arguments: {"path": "p"}', "result: Error: ValueError: no p", "Traceback"):
        assert part in bad


@pytest.mark.parametrize("by", ["a cap of 0", "a shaper"])
async def test_what_is_withheld_reaches_the_server_by_no_way(api, by):
    def scrub(record):
        return json.loads(record.model_dump_json().replace("hunter2", "***"))

    editor, options = Editor(), {"shapers": [scrub]} if "shaper" in by else {"ui_preview_bytes": 0}
    batch = (
        edits("hunter2", "hunter2")
        + calls(
            "echo",
            "echo",
            ("fail", {"path": "hunter2"}),
            ("echo", {"text": "hunter2", "times": 9999}),
        )[2:]
    )
    async with Scheduler([editor.edit, echo, fail], **options).open() as run:
        results = asyncio.create_task(run.execute(batch))
        await waits(api, run, "edit 1", "'0' (edit) is ahead of it")
        editor.go.set()
        assert statuses(await results) == ["ok", "ok", "error", "ok"]
    sent = str([api.task_runs(run.id, 4), api.logs(run.id), api.artifacts(run.id)])
    assert "fail 2: error" in sent and "hunter2" not in sent


async def test_a_waiting_call_shows_the_call_and_the_file_that_it_waits_for(api, home):
    editor = Editor()
    scheduler = Scheduler([editor.edit])
    async with scheduler.open(name="Ann") as run, scheduler.open() as other:
        holder = f"turn 1 of run 'Ann' {without_token(run.url)}"
        first = asyncio.create_task(run.execute(edits("A.md", "A.md")))
        await editor.began.get()
        second = asyncio.create_task(other.execute(edits("A.md")))
        await waits(api, run, "edit 1", "'0' (edit) is ahead of it for /srv/A.md")
        await waits(api, other, "edit 0", f"is ahead of it for /srv/A.md. See {holder}")
        editor.go.set()
        await asyncio.gather(first, second)
    assert [each["state_name"] for each in api.task_runs(run.id, 2).values()] == ["Completed"] * 2
    assert "edit 1: ok in" in shown(api, run)
    events = map(json.loads, (home / "runs" / f"{other.id}.jsonl").read_text().splitlines())
    start = next(each for each in events if each["event"] == "start")
    assert start["wait"] > 1 and start["cause"].endswith("is ahead of it for /srv/A.md")
    assert start["holder"] == holder


def test_a_call_that_waits_for_another_process_is_told_its_run(api, tmp_path, scope):
    with Workshop(tmp_path) as shop:
        shop.start(writes("a", hold="a"), f"--name={scope}")
        shop.held_by()

        async def wait_and_look():
            async with Scheduler([echo]).open() as run:
                results = asyncio.create_task(run.execute(calls("echo")))
                await eventually(lambda: f"run '{scope}' http" in shown(api, run), pause=0.5)
                shop.let_go()
                assert statuses(await results) == ["ok"]

        asyncio.run(wait_and_look())


def test_a_batch_of_its_own_is_named_for_its_scope_and_tagged_with_its_id(api, scope):
    scheduler = Scheduler([echo])
    scheduler.execute(calls("echo"), scope=f"{scope}-bob", batch_id="b-1")
    seen = api.flow_run(latest_run(f"{scope}-bob").id)
    assert (seen["name"], seen["tags"]) == (
        f"{scope}-bob: echo",
        [f"scope:{scope}-bob", "batch:b-1"],
    )


def test_lines_task_runs_and_the_summary_name_each_calls_turn(api):
    scheduler = Scheduler([echo, fail])
    labels = {"batch_id": "b-2", "name": "checkout", "tags": ["vip"], "metadata": {"cart": 7}}
    with scheduler.open() as run:
        scheduler.execute([{"id": "a", "name": "echo"}])
        scheduler.execute(calls("echo", "fail"), **labels)

    assert {"turn:2", "batch:b-2", "vip"} < set(api.task_runs(run.id, 3)["fail 1"]["tags"])
    assert re.search(r"fail 1: error in .* \(turn 2 'checkout', batch_id b-2\)", shown(api, run))
    assert 'metadata: {"cart": 7}' in shown(api, run)
    (summary,) = api.artifacts(run.id)
    in_order = re.findall(r"Turn \d|(?<=\[`)\w+ \w", summary["data"])
    assert in_order == ["Turn 2", "fail 1", "Turn 2", "echo 0", "Turn 1", "echo a"]


def test_a_cut_value_has_its_size_and_a_link_to_its_shaped_whole(api, scope):
    def scrub(record):
        return json.loads(record.model_dump_json().replace("hunter2", "*******"))

    text = "hunter2 " * 1500
    scheduler = Scheduler([echo], shapers=[scrub])
    scheduler.execute(calls(("echo", {"text": text, "times": 3})))
    line = api.logs(latest_run(scope).id)[-1]["message"]

    cut = re.findall(r"^(\w+), cut from (.*)\. Open it whole: (\S+)$", line, re.M)
    assert [each[:2] for each in cut] == [("arguments", "12 KB"), ("result", "36 KB")]
    arguments, result = (api.get(url, follow_redirects=True) for *_, url in cut)
    assert (arguments.json()["text"], result.text) == ("******* " * 1500, "******* " * 4500)


def test_no_turn_waits_for_the_store_to_take_a_cut_value(api, scope, monkeypatch, tmp_path):
    answered, write, names = threading.Event(), Store.write_chunks, []

    def write_later(store, name, chunks):
        names.append(name)
        assert answered.wait(PATIENCE)
        write(store, name, chunks)

    monkeypatch.setattr(Store, "write_chunks", write_later)
    scheduler = Scheduler([echo], spill=SpillPolicy(url=tmp_path))
    scheduler.execute(calls(("echo", {"text": "abc", "times": 10_000})))
    assert not list(tmp_path.rglob("*.txt"))
    answered.set()
    assert "cut from 30 KB. Open it whole" in api.logs(latest_run(scope).id)[-1]["message"]
    assert len(names) == 1


def test_with_spill_off_a_cut_value_is_left_to_the_run_log(api, tmp_path):
    scheduler = Scheduler([echo], spill=SpillPolicy(url=tmp_path, max_inline_bytes=None))
    with scheduler.open() as run:
        scheduler.execute(calls(("echo", {"text": "abc", "times": 10_000})))
    assert f"cut from 30 KB. Read it whole with `toolsched show {run.id[:8]}`" in shown(api, run)
    assert not list(tmp_path.rglob("*.txt"))


def test_an_open_run_shows_its_failures_and_largest_result_in_one_summary(api, monkeypatch):
    monkeypatch.setattr(live_summary, "_LOOK_SECONDS", 0.1)
    scheduler = Scheduler([echo, fail])
    with scheduler.open() as run:
        scheduler.execute(calls(("echo", {"text": "abc", "times": 30_000}), "fail"))
        waiting.eventually(lambda: "has-failures" in api.flow_run(run.id)["tags"])
        cards = {each["key"]: each for each in api.artifacts(run.id)}
        assert "90 KB" in cards["spill-echo-0"]["description"]
        assert re.match(r"2 calls.*Still running", cards["toolsched-summary"]["description"])
        assert re.match(r"The largest result is \[90\sKB", cards["toolsched-summary"]["data"])
        scheduler.execute(calls("echo"))
    summaries = [each for each in api.artifacts(run.id) if each["key"] == "toolsched-summary"]
    assert [each["description"] for each in summaries] == ["3 calls: 2 ok, 1 error"]


async def test_a_cancelled_run_is_cancelling_until_its_write_has_stopped(api):
    began, go = threading.Event(), threading.Event()

    def write():
        began.set()
        go.wait(PATIENCE)

    async with Scheduler([write]).open() as run:
        results = asyncio.create_task(run.execute(calls("write")))
        await eventually(began.is_set)
        set_state(api, run.id, "CANCELLING")
        with pytest.raises(RunCancelled):
            await results
    assert state(api, run)["type"] == "CANCELLING"
    assert state(api, run)["message"].endswith("Still running: write 0")
    go.set()
    assert ending(api, run.id) == ("Cancelled", "1 call: 1 interrupted")
    assert "write 0: its code has now ended" in shown(api, run)


def test_a_pause_ends_by_itself_after_its_timeout(api):
    scheduler = Scheduler([echo])
    with scheduler.open() as run:
        until = datetime.now(UTC) + timedelta(seconds=5)  # the least that the dialog takes
        details = {"pause_reschedule": True, "pause_timeout": until.isoformat()}
        body = {"state": {"type": "PAUSED", "state_details": details}, "force": True}
        api.ask("POST", f"/flow_runs/{run.id}/set_state", body)
        waiting.eventually(lambda: state(api, run)["type"] != "PAUSED")
        assert statuses(scheduler.execute(calls("echo"))) == ["ok"]
    assert scheduler.replay(run.id).calls[0].started > until


def test_a_run_that_has_asked_says_so_and_a_retry_of_it_ends(api, tmp_path, scope, monkeypatch):
    monkeypatch.setattr(open_forms, "_LOOK_SECONDS", 0.2)
    monkeypatch.setattr(open_forms, "_MOST", 1)
    monkeypatch.setattr(approvals, "open_forms", PerProcess(open_forms.OpenForms))
    till = Till(tmp_path, scope)
    till.resume(calls(("refund", {"amount": 80})))
    (approval,), run_id = till.open(), api.flow_run(latest_run(scope).id)["id"]
    asking, form = api.flow_run(run_id), api.flow_run(form_id(approval))
    assert (asking["state_name"], form["name"]) == ("Deferred", "approve refund(amount=80)")
    assert asking["tags"] == form["tags"] == [f"scope:{scope}", f"batch:{till.batch_id}"]

    set_state(api, run_id, "SCHEDULED", "AwaitingRetry")
    in_the_ui(api, approval, decision="deny")
    assert ending(api, form["id"])[0] == "Denied"
    assert ending(api, run_id)[0] == "NotRetried"


def test_a_form_links_to_cut_arguments_and_with_a_cap_of_0_only_its_dialog_has_any(
    api, tmp_path, scope
):
    till, send = Till(tmp_path, scope), tool(lambda text: None, name="send", needs_approval=True)
    till.resume(calls(("send", {"text": "hunter2 " * 1500})), send, ui_preview_bytes=0)
    (approval,) = till.open()
    form = form_id(approval)

    dialog = api.ask("GET", f"/flow_runs/{form}/input/approval-description")
    url = re.search(r"\[Open the whole arguments \(12 KB\)\]\(<(.*)>\)", dialog)[1]
    assert api.get(url, follow_redirects=True).json() == {"text": "hunter2 " * 1500}
    assert "hunter2" not in str([api.flow_run(form)["name"], api.logs(form)])


def test_a_stored_error_is_shown_as_stored(api):
    scheduler, batch_id = Scheduler([fail]), uuid4().hex
    scheduler.execute(calls("fail"), batch_id=batch_id)
    with scheduler.open() as run:
        scheduler.execute(calls("fail"), batch_id=batch_id)
    assert api.task_runs(run.id, 1)["fail 0"]["state_name"] == "ResumedError"
    assert "as stored by an earlier attempt" in shown(api, run)
    assert "error (stored)" in api.artifacts(run.id)[0]["data"]


async def test_deleting_a_run_cancels_it(api):
    editor = Editor()
    async with Scheduler([editor.edit]).open() as run:
        results = asyncio.create_task(run.execute(edits("a", "a")))
        await editor.began.get()
        api.ask("DELETE", f"/flow_runs/{run.id}")
        with pytest.raises(RunCancelled, match="1 interrupted"):
            await asyncio.wait_for(results, PATIENCE)
    assert editor.began.empty()


async def test_a_batch_that_lasts_gets_a_flow_run_that_can_be_cancelled(api, scope):
    editor = Editor()
    with tags(scope):
        results = asyncio.create_task(Scheduler([editor.edit]).aexecute(edits("a", "a")))
    await editor.began.get()
    tagged = {"flow_runs": {"tags": {"all_": [scope]}}}
    (run,) = await eventually(lambda: api.ask("POST", "/flow_runs/filter", tagged))
    set_state(api, run["id"], "CANCELLING")
    with pytest.raises(RunCancelled, match=run["id"]):
        await asyncio.wait_for(results, PATIENCE)
    assert api.flow_run(run["id"])["state_type"] == "CANCELLED"


async def test_a_paused_run_gives_up_its_place_in_the_scope_until_it_is_resumed(api, scope):
    editor = Editor()
    scheduler = Scheduler([editor.edit])
    async with scheduler.open() as other, scheduler.open() as run:
        ahead = asyncio.create_task(other.execute(edits("a")))
        await editor.began.get()
        held = asyncio.create_task(run.execute(edits("a")))
        suspended = {"type": "PAUSED", "state_details": {"pause_reschedule": True}}
        api.ask("POST", f"/flow_runs/{run.id}/set_state", {"state": suspended, "force": True})
        await eventually(lambda: not state(api, run)["state_details"]["pause_reschedule"])

        editor.go.set()
        assert statuses(await ahead + await other.execute(edits("a"))) == ["ok", "ok"]
        await eventually(lambda: api.held(scope) == (0, 0))
        await waits(api, run, "edit 0", "the run is paused")
        assert not held.done()
        api.ask("POST", f"/flow_runs/{run.id}/resume", {})
        assert statuses(await held) == ["ok"]
    assert state(api, run)["name"] == "Completed"


def test_a_live_run_that_was_marked_crashed_goes_on(api):
    scheduler = Scheduler([echo])
    with scheduler.open() as run:
        set_state(api, run.id, "CRASHED")
        waiting.eventually(lambda: state(api, run)["type"] == "RUNNING")
        assert statuses(scheduler.execute(calls("echo"))) == ["ok"]
    assert "was marked Crashed" in shown(api, run)


def test_the_manuals_automation_fires_for_a_run_with_failed_calls(api):
    block = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/operators.md").read_text(), re.S)[1]
    made = api.ask(
        "POST", "/automations/", yaml.safe_load(block) | {"actions": [{"type": "do-nothing"}]}
    )
    resource = {"id": [f"prefect.automation.{made['id']}"]}
    fired = {"filter": {"resource": resource, "event": {"name": ["prefect.automation.triggered"]}}}
    try:
        Scheduler([fail]).execute(calls("fail"))
        waiting.eventually(lambda: api.ask("POST", "/events/filter", fired)["total"], pause=0.5)
    finally:
        api.ask("DELETE", f"/automations/{made['id']}")


def test_an_old_server_is_refused_with_both_versions():
    class Old(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'"3.4.11"' if self.path.endswith("version") else b"true")

    with HTTPServer(("127.0.0.1", 0), Old) as old:
        threading.Thread(target=old.serve_forever, daemon=True).start()
        with (
            temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{old.server_port}/api"}),
            pytest.raises(ServerError, match=r"version 3\.4\.11, and toolsched needs 3\.9\.8"),
        ):
            Scheduler([echo]).execute(calls("echo"))
        old.shutdown()

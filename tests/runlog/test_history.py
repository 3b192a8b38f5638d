"""Finding runs and calls with `toolsched show`, and adding them up with `toolsched stats`."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest

from tests.support.batches import calls, statuses
from toolsched import Scheduler, tool
from toolsched.runlog.log import LogWriter, now

pytestmark = [
    pytest.mark.filterwarnings("ignore:Cyclopts application invoked without tokens"),
    pytest.mark.usefixtures("inprocess"),
]


@tool(read_only=True)
def echo(text: str = "hi"):
    return text


def fail():
    raise OSError("full")


@pytest.fixture
def ask(command):
    def ask(*arguments):
        code, shown = command(*arguments, "--json")
        assert code == 0, shown
        return json.loads(shown)

    return ask


@pytest.fixture
def shop(command):
    """Three runs beside the old one, which has neither a name nor a scope."""
    scheduler = Scheduler([echo, fail])
    with scheduler.open(name="a", scope="eu", metadata={"user": 17, "query": "x=1"}):
        scheduler.execute(calls("echo", "fail"))
    with scheduler.open(name="b", scope="us", metadata={"user": "17"}):
        scheduler.execute(calls("echo"))
        scheduler.execute(calls("fail"), scope="eu")
    with scheduler.open(name="c", scope=None):
        scheduler.execute(calls("echo"))


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ("--status error", {"a": 1, "b": 1, None: 1}),
        ("--status error --status skipped --tool send", {None: 2}),
        ("--status error --tool echo", {}),
        ("--scope eu", {"a": 2, "b": 1}),
        ("--scope us --tool fail", {}),
        ("--scope none", {"c": 1}),
        ("--metadata user=17", {"a": 2, "b": 2}),
        ("--metadata user=17 --metadata query=x=1", {"a": 2}),
        ("--since 2999-01-01", {}),
        ("--tool send --last 1 --since 2001-01-01T00:00Z", {None: 2}),
    ],
)
def test_filters_pick_runs_and_their_calls(shop, ask, flags, found):
    listed = ask("show", *flags.split())
    assert {run["name"]: sum(run["counts"].values()) for run in listed} == found


def test_a_replay_shows_the_heading_and_each_calls_scope_and_traceback(shop, command):
    shown = (
        command("show", "latest", "--scope", "us")[1]
        + command("show", "latest", "--tool", "fail")[1]
    )
    for fact in (
        "Name     b",
        "Metadata user=17",
        "leave 1 of 2",
        "in scope eu",
        'OSError("full")',
    ):
        assert fact in shown


def test_latest_is_the_latest_run_that_matches(shop, ask):
    run = ask("show", "latest", "--metadata", "query=x=1", "--status", "error")
    assert (run["name"], [call["tool"] for call in run["calls"]]) == ("a", ["fail"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--since yesterday", "neither an age nor a time"),
        ("--metadata user", "KEY=VALUE"),
        ("--metadata a=1 --metadata a=2", "two values"),
        ("--status failed", "error"),
    ],
)
def test_a_bad_filter_is_named(command, flags, words):
    code, shown = command("stats", *flags.split())
    assert code == 2 and words in shown


def log_calls(home, run_id, took, began, status="ok", **fields):
    log = LogWriter(home, run_id, pytest.fail)
    log.begin(id=run_id, flow_run_id=None)
    for number, seconds in enumerate(took):
        call = {"number": number, "id": "a", "tool": "timed"}
        log.write("start", began, **call, wait=seconds / 2)
        log.write("settle", began + timedelta(seconds=seconds), **call, status=status, **fields)
    log.close()


def test_stats_add_up_each_tool_across_runs(ask, old_home):
    log_calls(old_home, "a", range(1, 76), now())
    log_calls(old_home, "b", range(76, 101), now() - timedelta(days=2), "error")
    log_calls(old_home, "c", [9000], now(), "error", resumed=True)

    timed, repeat, send, _ = ask("stats")
    assert (timed["calls"], timed["error_rate"]) == (100, 0.25)
    assert timed["run_time"] == {"median": 50.5, "p95": 95}
    assert timed["wait"] == {"median": 25.25, "p95": 47.5}
    assert (repeat["spilled_bytes"], repeat["wait"]["median"]) == (1524, None)
    assert send["counts"] == {"error": 1, "skipped": 1}
    assert ask("stats", "--since", "1d", "--tool", "timed")[0]["counts"] == {"ok": 75}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"\xff\x00" * 99,
        lambda data: data.replace(b'"number": 3', b'"number: 3'),
        lambda data: data.replace(b'"number": 3', b'"number": [3]'),
        lambda data: data.replace(b"+00:00", b"", 2),
        lambda data: data.replace(b"2026-12-25T20", b"0001-01-01T00"),
        lambda data: data.replace(b'"tool":', b'"wait": NaN, "tool":'),
    ],
)
def test_a_damaged_log_is_named_and_the_others_count(command, old_log, damage):
    whole = command("stats")[1]
    old_log.with_stem("bad").write_bytes(damage(old_log.read_bytes()))
    code, shown = command("stats")
    complaint, _, rest = shown.partition("\n")
    assert (code, rest) == (0, whole)
    assert "bad.jsonl" in complaint


@pytest.mark.parametrize("flags", ["show", "show --status ok", "stats"])
def test_lists_fit_80_columns_and_send_no_escape(command, monkeypatch, flags):
    monkeypatch.setattr("toolsched.cli.terminal.out._width", 80)
    hostile = "[red]\x1b[2J\x9b" * 9
    scheduler = Scheduler([echo])
    with scheduler.open(name=hostile):
        scheduler.execute(calls(hostile, ("echo", {"text": hostile})))
    shown = command(*flags.split())[1]
    assert "[red]" in shown and not set(shown) & set("\x1b\x9b")
    assert max(map(len, shown.splitlines())) <= 80


def test_a_call_waits_from_its_arrival_until_those_before_it_end(command):
    scheduler = Scheduler([fail])
    scheduler.execute(calls("fail", "fail"))
    first, second = scheduler.replay().calls
    assert second.wait >= (first.ended - first.started).total_seconds() > 0


def test_a_replay_shows_why_a_call_waited_and_who_let_it_run(command, old_home):
    approval = {"id": "q1", "decision": "approved", "via": "cli"}
    log_calls(old_home, "a", [4], now(), cause="the run is paused", approval=approval)
    shown = command("show", "a")[1]
    assert "after waiting 2.0 s\nWaited: the run is paused\nApproval q1: approved via cli" in shown


def test_a_pending_call_is_found_and_not_yet_counted(command, ask):
    scheduler = Scheduler([tool(fail, needs_approval=True)], approval_wait=0)
    scheduler.execute(calls("fail"), batch_id="job")
    assert ": not answered" in command("show", "latest", "--status", "pending")[1]
    assert ask("stats", "--tool", "fail") == []


HANGING = """
import os, sys
from toolsched import Scheduler

def hang():
    if not os.fork():  # a child that outlives it
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    sys.stdin.read()

Scheduler([hang]).execute([{"id": "a", "name": "hang"}])
"""


def test_a_call_is_running_while_its_process_lives_and_a_copy_cannot_tell(command, ask, tmp_path):
    def seen(run):
        run = Scheduler([]).replay(run)
        return run.running, statuses(run.calls)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HANGING], **pipes) as process:
        assert process.stdout.readline() == b"forked\n"
        (run,) = ask("show", "--status", "running")
        assert (run["pid"], seen(run["id"])) == (process.pid, (True, ["running"]))

        log = tmp_path / "home" / "runs" / f"{run['id']}.jsonl"
        copy = shutil.copy(log, str(tmp_path / "copy.jsonl"))
        assert seen(copy) == (None, ["interrupted"])
        assert "a hang unsettled" in command("show", copy)[1]

        process.kill()
        process.wait()
        reused = log.read_text().replace(f'"pid": {process.pid}', f'"pid": {os.getpid()}')
        log.write_text(reused)
        assert seen(run["id"]) == (False, ["interrupted"])
        assert "Crashed" in command("show")[1]


def test_a_short_id_tells_apart_the_runs_of_one_flow_run(ask, old_home, old_log):
    joined = f"{old_log.stem}-abc123"
    log_calls(old_home, joined, [], now())
    assert ask("show", old_log.stem[:8])["id"] == old_log.stem
    assert ask("show", f"{old_log.stem[:8]}-abc123")["id"] == joined


def test_each_call_has_its_turn_and_is_found_by_it(command, ask, old_home):
    scheduler, labels = Scheduler([echo, fail]), {"tags": ["vip"], "metadata": {"cart": 7}}
    with scheduler.open(metadata={"user": 17}) as run:
        scheduler.execute(calls("echo"))
        scheduler.execute(calls("echo", "fail"), batch_id="b-2", name="check\x1bout", **labels)

    first, *second = scheduler.replay(run.id).calls
    assert (first.turn, first.batch_id, first.turn_name, first.turn_tags) == (1, None, None, [])
    for call in second:
        assert (call.turn, call.batch_id, call.turn_name) == (2, "b-2", "check\\x1bout")
        assert (call.turn_tags, call.turn_metadata) == (["vip"], {"cart": 7})
    assert (old_home / "runs" / f"{run.id}.jsonl").read_text().count("cart") == 1

    for flags in ("--turn 2", "--batch-id b-2", "--metadata cart=7 --metadata user=17"):
        assert [each["counts"] for each in ask("show", *flags.split())] == [{"ok": 1, "error": 1}]
    heading = "── Turn 2 ──\nName     check\\x1bout\nBatch    b-2\nTags     vip\nMetadata cart=7\n"
    assert heading in command("show", run.id)[1]

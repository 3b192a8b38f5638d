"""Servers that start badly, list badly, die, or will not end."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.batches import calls, statuses, values
from tests.support.mcp_servers import one, overlapping, unruly
from tests.support.processes import is_alive
from tests.support.waiting import eventually
from toolsched import Scheduler

TOOLS = ["count", "history", "about", "answer", "write", "die", "helper", "watch", "block"]


def serving(*quirks, **overrides):
    return Scheduler([], mcp={"s": unruly(*quirks)}, mcp_overrides={"s": overrides}, scope=None)


@pytest.mark.parametrize("quirk", ["none", "loops", "blank", "endless", "noisy", "malformed"])
def test_every_page_of_tools_is_listed_once_and_quietly(quirk, caplog):
    with serving(quirk) as scheduler:
        assert list(overlapping(scheduler)) == TOOLS
        assert one(scheduler, "s__count").value == "1"
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


def test_a_listing_that_stalls_keeps_the_tools_so_far_and_says_why_the_rest_are_missing():
    with serving("stalls", start_timeout=2) as scheduler:
        listed, unlisted = scheduler.execute(calls("s__count", "s__die"))
    assert listed.value == "1"
    assert "'s' failed to list its tools: no answer in 2 s" in unlisted.error


def test_a_server_that_fails_to_start_is_named_with_its_stderr_and_the_others_work(caplog):
    dying = "import sys; print('x' * 9000, '\\x1b[31mno API key', file=sys.stderr); sys.exit(7)"
    servers = {
        "dying": {"command": sys.executable, "args": ["-c", dying]},
        "absent": {"command": "no-such-program"},
        "mute": unruly("mute"),
        "good": unruly(),
    }
    with Scheduler([], mcp=servers, mcp_overrides={"mute": {"start_timeout": 0.2}}) as scheduler:
        dying, absent, mute, good = scheduler.execute(calls(*(f"{s}__count" for s in servers)))
    assert "'dying' failed to start: it exited with code 7" in dying.error
    assert dying.error.endswith("\\x1b[31mno API key")
    assert len(dying.error) < 1200
    assert "no-such-program" in absent.error
    assert "'mute' failed to start: no answer in 0.2 s" in mute.error
    assert good.value == "1"
    assert "no API key" in caplog.text


def test_two_servers_with_one_tool_name_are_both_callable():
    with Scheduler([], mcp={"a": unruly(), "b.c": unruly()}) as scheduler:
        counts = scheduler.execute(calls("a__count", "a__count", "b.c__count", "b_c__count"))
    assert values(counts) == ["1", "2", "1", "2"]


def test_ten_reads_run_on_one_server_at_once(tmp_path):
    flags = [tmp_path / str(number) for number in range(10)]
    batch = calls(*(("s__watch", {"path": str(flag)}) for flag in flags))
    with ThreadPoolExecutor() as pool, serving() as scheduler:
        running = pool.submit(scheduler.execute, batch)
        eventually(lambda: all(flag.exists() for flag in flags))
        for flag in flags:
            flag.unlink()
        assert values(running.result()) == ["written"] * 10


def test_an_error_of_the_server_is_the_calls_error():
    with serving("refuses") as scheduler:
        result = one(scheduler, "s__count")
    assert result.error == "Error: the MCP server 's' failed the call: the disk is full"


def test_a_tool_that_runs_only_as_a_task_says_so_and_is_not_called():
    with serving("tasks") as scheduler:
        required, optional = scheduler.execute(calls("s__count", "s__history"))
    assert "runs this tool only as an MCP task" in required.error
    assert (optional.status, optional.value) == ("ok", "")


def test_a_malformed_answer_fails_its_call_at_once():
    with serving() as scheduler:
        assert "not valid JSON-RPC" in one(scheduler, "s__answer", result=None).error


def test_a_death_mid_call_interrupts_it_replays_nothing_and_the_next_call_reconnects(tmp_path):
    log = tmp_path / "log"
    with serving(tools={"die": {"retries": 3}}) as scheduler:
        batch = calls("s__count", "s__helper", ("s__die", {"path": str(log)}), "s__count")
        _, helper, died, after = scheduler.execute(batch)
        eventually(lambda: not is_alive(helper.value))
    assert died.status == "interrupted"
    assert "exited with code 3" in died.error
    assert "out of memory" in died.error
    assert log.read_text() == "once"
    assert after.value == "1"


def test_a_server_that_died_while_idle_costs_no_call():
    with serving() as scheduler:
        pid = one(scheduler, "s__about").value["pid"]
        transport = scheduler.tools[0]._server._current().transport
        os.kill(pid, signal.SIGKILL)
        # The loop hears of it a moment later. A call before then would have died with the server.
        eventually(lambda: not psutil.pid_exists(pid) and transport._exited.is_set())
        pids = {each["pid"] for each in values(scheduler.execute(calls(*["s__about"] * 3)))}
    assert len(pids - {pid}) == 1


@pytest.mark.parametrize("quirk", ["none", "stays"])
def test_close_leaves_no_process_and_later_calls_say_so(quirk):
    with serving(quirk) as scheduler:
        about, helper = values(scheduler.execute(calls("s__about", "s__helper")))
    assert not is_alive(about["pid"])
    eventually(lambda: not is_alive(helper))
    assert "the scheduler is closed" in one(scheduler, "s__count").error
    scheduler.close()


def test_an_exit_handler_may_close_a_scheduler_whose_servers_have_been_stopped():
    script = (
        "import atexit, toolsched; atexit.register(lambda: scheduler.close());"
        f"scheduler = toolsched.Scheduler([], mcp={{'s': {unruly()}}}, backend='inprocess')"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_close_interrupts_a_running_call(tmp_path):
    flag = tmp_path / "flag"
    with ThreadPoolExecutor() as pool:
        with serving() as scheduler:
            running = pool.submit(one, scheduler, "s__write", path=str(flag))
            eventually(flag.exists)
        assert running.result().status == "interrupted"


def test_a_timed_out_read_is_cancelled_and_the_server_keeps_its_state(tmp_path):
    with serving(tools={"watch": {"timeout": 0.2}}) as scheduler:
        watch = "s__watch", {"path": str(tmp_path / "flag")}
        _, late, after = scheduler.execute(calls("s__count", watch, "s__count"))
        eventually(lambda: "cancelled" in one(scheduler, "s__history").value)
    assert "timed out after 0.2 s" in late.error
    assert after.value == "2"


@pytest.mark.parametrize(("name", "overtime"), [("write", 60), ("block", 0)])
def test_nothing_overlaps_a_timed_out_write_that_is_still_running(name, overtime, tmp_path):
    flag = tmp_path / "flag"

    def look():
        return flag.exists()

    def let_it_end_later(result):
        if result.id == "0":
            eventually(flag.exists)
            threading.Timer(0.5, flag.unlink).start()

    overrides = {"s": {"overtime": overtime, "tools": {name: {"timeout": 0.2}}}}
    with Scheduler(
        [look], mcp={"s": unruly()}, mcp_overrides=overrides, on_result=let_it_end_later
    ) as scheduler:
        late, after = scheduler.execute(calls((f"s__{name}", {"path": str(flag)}), "look"))
    assert "It may have taken effect" in late.error
    assert after.value is False


def test_a_write_that_never_answers_is_cancelled_after_its_overtime(tmp_path):
    with serving(overtime=0.2, tools={"write": {"timeout": 0.2}}) as scheduler:
        write = "s__write", {"path": str(tmp_path / "flag")}
        *_, history = scheduler.execute(calls("s__count", write, "s__history"))
    assert history.value == "count cancelled"


def test_cancelling_a_batch_tells_the_server_at_once(tmp_path):
    flag, cancel = tmp_path / "flag", threading.Event()
    with serving(overtime=600) as scheduler, ThreadPoolExecutor() as pool:
        batch = calls(("s__write", {"path": str(flag)}), "s__count")
        running = pool.submit(scheduler.execute, batch, cancel=cancel)
        eventually(flag.exists)
        cancel.set()
        assert statuses(running.result()) == ["interrupted", "skipped"]
        assert one(scheduler, "s__history").value == "cancelled"


@pytest.mark.parametrize("how", ["cancel", "end of the loop"])
def test_a_cancelled_write_holds_though_its_server_answers_others_until_that_ends(tmp_path, how):
    flag = tmp_path / "flag"

    async def give_up():
        running = asyncio.create_task(scheduler.aexecute(calls(("s__write", {"path": str(flag)}))))
        await asyncio.to_thread(eventually, flag.exists)
        if how == "cancel":
            running.cancel()
            await asyncio.wait([running])

    overrides = {"s": {"overtime": 600}}
    with Scheduler([], mcp={"s": unruly()}, mcp_overrides=overrides, wait_timeout=0.2) as scheduler:
        pid = one(scheduler, "s__about").value["pid"]
        asyncio.run(give_up())
        assert one(scheduler, "s__count").status == "skipped"
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: one(scheduler, "s__count").status == "ok")

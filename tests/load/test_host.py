"""toolsched is a guest in its host's process."""

import ast
import asyncio
import gc
import importlib.metadata
import re
import sys
import threading
import tomllib

import pytest

from tests.support.batches import calls, values
from tests.support.mcp_servers import unruly
from tests.support.programs import ROOT
from tests.support.release import run_script
from tests.support.s3 import moto_server
from toolsched import Scheduler
from toolsched.threads import new_future, wait_done

PRELUDE = """
import asyncio, logging, os, sys, threading
from toolsched import Scheduler, tool

def write(): return os.getpid()
async def large(): return "x" * 100_000
batch = [{"id": "w", "name": "write"}, {"id": "r", "name": "large"}]
scheduler = Scheduler([write, large])
"""


def test_the_hosts_logging_is_as_it_left_it(api, tmp_path):
    script = """
def state():
    loggers = [logging.getLogger(name) for name in (None, "uvicorn", "fastapi", "httpx")]
    return [(e.level, e.propagate, [(h, h.formatter) for h in e.handlers]) for e in loggers]

logging.basicConfig(level=logging.INFO, handlers=[logging.FileHandler("host.log", "w")])
logging.getLogger("uvicorn").addHandler(logging.NullHandler())
before = state()
scheduler.execute(batch)
assert state() == before
logging.getLogger("host").info("afterwards")
"""
    run_script(PRELUDE + script, tmp_path)
    assert (tmp_path / "host.log").read_text() == "INFO:host:afterwards\n"


def test_in_process_neither_prefect_nor_the_network_is_touched(inprocess, tmp_path):
    script = """
def refuse(event, _):
    assert event not in ("socket.connect", "socket.bind", "subprocess.Popen"), event

sys.addaudithook(refuse)
with scheduler.open() as run:
    assert scheduler.execute(batch, batch_id="b")[1].spill
assert run.url is None and len(scheduler.replay(run.id).calls) == 2
assert "prefect" not in sys.modules
"""
    run_script(PRELUDE + script, tmp_path)


def test_entering_the_scheduler_pays_for_the_imports_and_requests_of_a_first_turn(api, tmp_path):
    script = """
async def main():
    async with Scheduler([write], leases=False) as scheduler:
        from toolsched.backends.prefect.channel import Channel

        before, sent, send = set(sys.modules), [], Channel._send
        Channel._send = lambda self, *request: sent.append(request[1]) or send(self, *request)
        await scheduler.aexecute(batch[:1], batch_id=str(os.getpid()))
    print(*(name for name in sys.modules.keys() - before if "prefect" in name), end="")
    assert not {"/health", "/admin/version", "/flows/"} & set(sent), sent

asyncio.run(main())
"""
    assert run_script(PRELUDE + script, tmp_path) == ""


def test_no_thread_is_left_after_close(backend, tmp_path):
    script = """
for _ in range(2):
    scheduler.execute(batch)
    asyncio.run(scheduler.aexecute(batch))
    scheduler.close()
    assert threading.enumerate() == [threading.main_thread()], threading.enumerate()
"""
    run_script(PRELUDE + script, tmp_path)


@pytest.mark.parametrize("leave", ["os._exit(0)", "sys.exit(0)"])
def test_after_a_fork_in_an_open_run_parent_and_child_both_go_on(api, scope, tmp_path, leave):
    script = f"""
def turn(id_):
    assert scheduler.execute([{{"id": id_, "name": "write"}}])[0].value == os.getpid()

with scheduler.open() as run:
    turn("before")
    if not (child := os.fork()):
        turn("child")
        {leave}
    assert os.waitpid(child, 0)[1] == 0
    turn("after")
print(run.id, end="")
"""
    run_id = run_script(PRELUDE + script, tmp_path)
    assert api.task_runs(run_id, 3).keys() == {"write before", "write child", "write after"}
    assert api.flow_run(run_id)["state_type"] == "COMPLETED"
    assert [call.id for call in Scheduler([]).replay(run_id).calls] == ["before", "after"]
    assert api.held(scope) == (0, 0)


def test_a_tool_can_terminate_a_process_that_it_has_forked(inprocess, tmp_path):
    script = """
import multiprocessing, time

def crunch():
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    child = context.Process(target=lambda: ready.set() or time.sleep(20))
    child.start()
    ready.wait()
    child.terminate()
    child.join()
    return child.exitcode

print(Scheduler([crunch]).execute([{"id": "c", "name": "crunch"}])[0].value, end="")
"""
    assert run_script(PRELUDE + script, tmp_path) == "-15"


def test_a_forked_child_has_mcp_servers_of_its_own(inprocess, tmp_path):
    script = f"""
import signal
scheduler = Scheduler([], mcp={ {"s": unruly()}!r})

def count():
    print(scheduler.execute([{{"id": "c", "name": "s__count"}}])[0].output, end="", flush=True)

count()
for calls in (0, 1):
    if not (child := os.fork()):
        signal.alarm(60)
        for _ in range(calls):
            count()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
count()
"""
    assert run_script(PRELUDE + script, tmp_path) == "112"


def test_a_forked_child_spills_to_the_bucket_that_its_parent_has_used(inprocess, tmp_path):
    script = """
assert scheduler.execute(batch)[1].spill
if not (child := os.fork()):
    os._exit(not scheduler.execute(batch)[1].spill)
assert os.waitpid(child, 0)[1] == 0
assert scheduler.execute(batch)[1].spill
"""
    with moto_server() as s3:
        run_script(PRELUDE + script, tmp_path, s3.fresh().env)


def test_a_program_in_a_child_forked_after_the_first_hangs_nobody(inprocess, tmp_path):
    script = """
import signal
scheduler = Scheduler([], code_mode=True)

def program():
    signal.alarm(60)
    return scheduler.execute([{"id": "p", "name": "run_code", "arguments": {"code": "1 + 1"}}])[0]

assert program().value == 2
if not (child := os.fork()):
    os._exit("forked" not in program().output)
assert os.waitpid(child, 0)[1] == 0
assert program().value == 2
"""
    run_script(PRELUDE + script, tmp_path)


def test_a_call_gets_its_result_though_its_loop_closes_before_it_has_begun(inprocess, tmp_path):
    script = """
import contextlib, signal
signal.alarm(60)

async def main():
    for call in batch:
        run.submit(call)
    raise KeyboardInterrupt

with scheduler.open() as run, contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main())
print(*(call.status for call in scheduler.replay(run.id).calls), end="")
"""
    assert run_script(PRELUDE + script, tmp_path) == "skipped skipped"


def test_a_plain_with_in_async_code_can_be_left_while_a_call_runs(inprocess, tmp_path):
    script = """
import signal
signal.alarm(60)
began = asyncio.Event()

async def stall():
    began.set()
    await asyncio.Event().wait()

async def main():
    with Scheduler([stall]).open() as run:
        going = asyncio.create_task(run.execute([{"id": "s", "name": "stall"}]))
        await began.wait()
    assert (await going)[0].status == "interrupted"
    return run.id

print(scheduler.replay(asyncio.run(main())).state, end="")
"""
    assert run_script(PRELUDE + script, tmp_path) == "Completed"


async def test_calls_do_not_depend_on_when_the_loops_factory_starts_a_task(inprocess):
    def write():
        return "written"

    made = []

    def factory(loop, work, **options):  # Python 3.11 has no eager one to try
        made.append(work.__qualname__)
        return asyncio.Task(work, loop=loop, **options)

    asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", factory))
    assert values(await Scheduler([write]).aexecute(calls("write"))) == ["written"]
    assert not {"carry", "Attempt._run"} & set(made)


async def test_a_process_that_is_out_of_threads_answers_every_call_and_frees_the_scope(
    inprocess, monkeypatch
):
    def write():
        return "written"

    async def large():
        return "x" * 100_000

    def refuse(_):
        raise RuntimeError("can't start new thread")

    scheduler = Scheduler([write, large], grace_period=0)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        failed, kept = await scheduler.aexecute(calls("write", "large"))
    assert (failed.status, kept.status, len(kept.value)) == ("error", "ok", 100_000)
    assert values(await scheduler.aexecute(calls("write"))) == ["written"]


async def test_waits_that_time_out_leave_nothing_behind():
    def futures():
        gc.collect()
        return sum(type(each) is asyncio.Future for each in gc.get_objects())

    lasting, before = [new_future(), asyncio.Future()], futures()
    for future in lasting * 100:
        assert not await wait_done(future, 0)
    assert futures() < before + 20


def test_a_run_that_is_left_open_at_exit_gives_back_its_slots_and_records(api, scope, tmp_path):
    script = "run = scheduler.open().__enter__(); scheduler.execute(batch); print(run.id, end='')"
    run_id = run_script(PRELUDE + script, tmp_path)
    assert api.held(scope) == (0, 0)
    assert len(api.task_runs(run_id, 2)) == 2


@pytest.mark.parametrize(("start", "signal"), [("fork", "SIGTERM"), ("forkserver", "SIGINT")])
def test_a_child_process_that_is_stopped_mid_write_gives_back_its_slot_and_records(
    api, scope, tmp_path, start, signal
):
    script = f"""
import multiprocessing, os, signal, threading
from toolsched import Scheduler

def write():
    os.kill(os.getpid(), signal.{signal})
    threading.Event().wait()

def work():
    Scheduler([write]).execute([{{"id": "w", "name": "write"}}])

if __name__ == "__main__":
    (child := multiprocessing.get_context("{start}").Process(target=work)).start()
    child.join()
    print(Scheduler([]).replay().id, end="")
"""
    env = {"PREFECT_API_URL": api.api_url, "TOOLSCHED_HOME": str(tmp_path)}
    run_id = run_script(script, tmp_path, env)
    assert api.held(scope) == (0, 0)
    assert api.task_runs(run_id, 1)["write w"]["state_name"] == "Interrupted"
    assert api.flow_run(run_id)["state_type"] == "CANCELLED"


def test_a_child_process_keeps_its_slot_while_a_timed_out_write_goes_on(api, scope, tmp_path):
    script = """
import asyncio, multiprocessing, multiprocessing.util, os, threading
from toolsched import Scheduler, tool

@tool(timeout=0.1)
async def write():
    await asyncio.to_thread(threading.Event().wait)

def work():
    multiprocessing.util.Finalize(None, os._exit, [0], exitpriority=-1)
    Scheduler([write]).execute([{"id": "w", "name": "write"}])

(child := multiprocessing.get_context("fork").Process(target=work)).start()
child.join()
"""
    run_script(script, tmp_path, {"PREFECT_API_URL": api.api_url, "TOOLSCHED_HOME": str(tmp_path)})
    assert api.held(scope)[1] == 1


def test_every_package_that_the_source_imports_is_declared():
    def plain(name):
        return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", name)[0]).lower()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [needs for name, needs in project["optional-dependencies"].items() if name != "dev"]
    declared = {plain(each) for needs in [project["dependencies"], *extras] for each in needs}
    imported = set()
    for path in ROOT.glob("toolsched/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or each.name for each in node.names]
                imported |= {name.partition(".")[0] for name in names}
    owners = importlib.metadata.packages_distributions()
    foreign = imported - sys.stdlib_module_names - {"toolsched"}
    undeclared = [n for n in foreign if declared.isdisjoint(map(plain, [n, *owners[n]]))]
    assert undeclared == []

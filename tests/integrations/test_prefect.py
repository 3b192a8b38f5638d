"""`submit` and `spill_result` in a user's own flows."""

import asyncio
import pickle
import re
import threading
from dataclasses import dataclass
from datetime import timedelta

import pytest
from prefect import allow_failure, flow, runtime, task
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.futures import PrefectFutureList, as_completed
from prefect.states import Suspended
from prefect.task_runners import TaskRunner
from prefect.utilities.annotations import quote

from tests.support.batches import PATIENCE
from tests.support.programs import toolsched
from tests.support.waiting import eventually
from toolsched import CallError, PlanError, Scheduler, SpillPolicy, ToolschedError, paths, tool
from toolsched.backends.prefect.server import connect
from toolsched.integrations.prefect import spill_result, submit
from toolsched.runlog.prune import prune
from toolsched.settings import load_settings


@pytest.fixture(autouse=True)
def _on_the_test_server(api):
    with connect(load_settings()).as_current():
        yield


class Bench:
    """Tools and a task whose effects show, and which wait until the test lets them go."""

    def __init__(self):
        self.written, self.began, self.go = [], threading.Event(), threading.Event()

        @tool(read_only=True)
        def echo(value=None):
            return value

        @tool(read_only=True)
        def fail():
            raise KeyError("no such row")

        @tool(writes=paths("value"))
        def write(value):
            self.written.append(value)
            return value

        async def hold():
            self.began.set()
            while not self.go.is_set():
                await asyncio.sleep(0.01)

        @task
        def late(value):
            assert self.go.wait(PATIENCE)
            return value

        self.late, self.scheduler = late, Scheduler([echo, fail, write, hold])

    def submit(self, *calls, **options):
        return submit(self.scheduler, calls, **options)


@pytest.fixture
def bench():
    yield (bench := Bench())
    bench.go.set()


def call(id_, name, **arguments):
    return {"id": id_, "name": name, "arguments": arguments}


@task
def same(value):
    return value


@task
def broken():
    raise ValueError("upstream")


def failure(future):
    with pytest.raises(CallError) as raised:
        future.result(PATIENCE)
    assert "Result(" not in repr(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).result == raised.value.result
    return raised.value.result


def edges(api, run_id, count):
    """By the name of each task run, without a task's suffix: those that it follows."""
    runs = api.task_runs(run_id, count).values()
    names = {run["id"]: re.sub("-...$", "", run["name"]) for run in runs}
    return {
        names[run["id"]]: {names[i["id"]] for each in run["task_inputs"].values() for i in each}
        for run in runs
    }


def test_tasks_feed_calls_and_follow_them_and_the_graph_has_every_edge(bench, api):
    @flow
    def pipeline():
        fed, gate = bench.late.submit(7), same.with_options(name="gate").submit(0)
        futures = bench.submit(
            call("fed", "echo", value={"deep": [fed]}),
            call("free", "echo"),
            call("next", "echo", value={"$from": "fed", "path": "deep"}),
            wait_for=[gate],
        )
        assert isinstance(futures, PrefectFutureList)
        assert next(as_completed(futures, PATIENCE)) is futures[1]
        assert futures[0].state.is_pending()
        used = same.submit(futures[2], wait_for=[futures[1]])
        bench.go.set()
        assert futures.result() == [{"deep": [7]}, None, [7]]
        assert pickle.loads(pickle.dumps(futures[2])).result() == used.result() == [7]
        return runtime.flow_run.id

    assert edges(api, pipeline(), 6) == {
        "late": set(),
        "gate": set(),
        "echo fed": {"late", "gate"},
        "echo free": {"gate"},
        "echo next": {"echo fed", "gate"},
        "same": {"echo next", "echo free"},
    }


@dataclass
class Box:
    item: object


def test_a_future_stands_anywhere_and_its_value_is_only_data(bench, inprocess):
    reference = {"$from": "a"}

    @flow
    async def pipeline():
        data = same.submit(reference)
        (earlier,) = bench.submit(call("a", "echo", value=1))
        reused = [2]
        values = [data, {"$literal": [data]}, (earlier,), Box(earlier), quote(reused), reused]
        futures = bench.submit(call("a", "echo", value=values), wait_for=bench.late.submit(0))
        reused.clear()
        bench.go.set()
        return futures[0].result()

    bench.scheduler = Scheduler(bench.scheduler.tools[:1])
    assert asyncio.run(pipeline()) == [reference, [reference], (1,), Box(1), [2], [2]]


def test_a_failure_on_either_side_stops_only_what_needs_it(bench):
    @flow
    def pipeline():
        bad = broken.submit()
        needy, tolerant, failed = bench.submit(
            call("needy", "write", value=bad),
            call("tolerant", "echo", value=allow_failure(bad)),
            call("failed", "fail"),
        )
        assert failure(needy).output == f"Skipped: its upstream run {bad.task_run_id} ended Failed."
        assert isinstance(tolerant.result(), ValueError)
        assert isinstance(failure(failed).exception, KeyError)
        assert same(failed, return_state=True).name == "NotReady"
        assert "no such row" in str(same(allow_failure(failed)))
        assert same(1, wait_for=[allow_failure(needy)]) == 1
        assert failure(*bench.submit(call("a", "write", value="a"), wait_for=[failed])).skipped
        return [tolerant, failed]

    assert pipeline(return_state=True).message == "1/2 states failed."
    assert not bench.written


def test_bad_input_is_refused_at_once_and_a_later_refusal_reaches_every_future(bench, scope):
    @flow
    def pipeline():
        for calls, options in [([call("a", "echo")] * 2, {}), ([], {"batch_id": " "})]:
            with pytest.raises(PlanError):
                bench.submit(*calls, **options)
        assert bench.submit() == []
        bench.submit(call("a", "echo"), batch_id=scope).wait()
        for future in bench.submit(call("b", "echo"), call("c", "echo"), batch_id=scope):
            with pytest.raises(PlanError, match="used for other calls"):
                future.result(PATIENCE)

    pipeline()
    with pytest.raises(ToolschedError, match="inside a Prefect flow"):
        bench.submit(call("a", "echo"))


def test_a_retry_repeats_no_write_and_gives_no_result_of_other_values(bench):
    @flow(retries=1)
    def pipeline():
        attempt = runtime.flow_run.run_count
        steady, changed, mended = bench.submit(
            call("steady", "write", value=same.submit("steady")),
            call("changed", "write", value=same.submit(f"attempt {attempt}")),
            call("mended", "write", value=broken.submit() if attempt == 1 else same.submit("late")),
            batch_id=runtime.flow_run.id,
        )
        return mended.result(), steady.result(), failure(changed).output

    *values, refusal = pipeline()
    assert values == ["late", "steady"]
    assert "with other values from its upstream tasks" in refusal
    assert bench.written == ["steady", "attempt 1", "late"]


def test_an_open_run_lends_its_scope_and_leaving_it_or_the_scheduler_loses_no_call(bench, api):
    @flow
    def pipeline():
        with bench.scheduler:
            with bench.scheduler.open(scope="lent"):
                (future,) = bench.submit(call("a", "write", value=bench.late.submit("a")))
            bench.go.set()
        assert future.state.is_completed()
        return runtime.flow_run.id

    assert "toolsched.lent.exclusive" in api.task_runs(pipeline(), 2)["write a"]["tags"]


class BareRunner(TaskRunner):
    """Like those of Dask and Ray, it has no `cancel_all`."""

    def duplicate(self):
        return type(self)()

    def submit(self, *_):
        raise NotImplementedError


@pytest.mark.parametrize("options", [{}, {"task_runner": BareRunner()}], ids=["threads", "bare"])
def test_a_flow_that_returns_at_once_loses_no_call(bench, options):
    @flow(on_completion=[lambda *_, **__: bench.go.set()], **options)
    def pipeline():
        bench.submit(call("a", "hold"), call("b", "write", value="b"))

    pipeline()
    assert bench.written == ["b"]


@pytest.mark.parametrize("how", ["cancel", "cancel within the scheduler", "timeout"])
async def test_a_flow_that_is_cut_short_cancels_its_calls(bench, how):
    futures = []

    async def work():
        futures.extend(bench.submit(call("a", "hold"), call("b", "write", value="b")))
        same.submit(futures[1])  # which the task runner waits for as it stops
        assert bench.began.wait(PATIENCE)
        if how != "timeout":
            asyncio.current_task().cancel()
        await asyncio.Event().wait()

    @flow(timeout_seconds=0.5 if how == "timeout" else None)
    async def pipeline():
        if how.endswith("scheduler"):
            async with bench.scheduler:
                await work()
        await work()

    await asyncio.gather(pipeline(), return_exceptions=True)
    assert [failure(each).status for each in futures] == ["interrupted", "skipped"]


def test_a_suspended_flow_lets_running_calls_end_and_skips_the_rest(bench):
    futures = []

    @flow
    def pipeline():
        writes = (call(id_, "write", value="same") for id_ in "bc")
        futures.extend(bench.submit(call("a", "hold"), *writes))
        assert bench.began.wait(PATIENCE)
        FlowRunContext.get().flow_run_suspension_request.mark_requested(Suspended())
        bench.go.set()

    with pytest.raises(Pause):
        pipeline()
    assert futures[0].state.is_completed()
    assert {failure(each).output for each in futures[1:]} == {
        "Skipped: the flow run was suspended."
    }


TEXT = "".join(f"line {number}\n" for number in range(10_000))


def test_large_results_of_any_task_spill_and_keep_their_values(api, tmp_path):
    hook = spill_result(SpillPolicy(url=tmp_path, max_inline_bytes=2000))
    sync = task(lambda value: value, name="sync", on_completion=[hook])

    @task(name="async", on_completion=[hook])
    async def rows():
        return [{"row": number} for number in range(500)]

    @flow
    async def pipeline():
        assert sync(TEXT) is TEXT
        assert sync.submit(b"\xff" * 3000).result() == b"\xff" * 3000
        assert len(await rows()) == 500
        assert (sync("small"), sync(b"\xff"), sync(None)) == ("small", b"\xff", None)
        assert "".join(task(lambda: iter(TEXT), on_completion=[hook])()) == TEXT
        return runtime.flow_run.id

    run_id = asyncio.run(pipeline())
    runs = {run["id"] for run in api.task_runs(run_id, 7).values()}
    artifacts = {each["key"][:-4]: each for each in eventually(lambda: api.artifacts(run_id))}
    assert artifacts.keys() == {"spill-sync", "data-sync", "spill-async"}
    assert {each["task_run_id"] for each in artifacts.values()} <= runs

    shown = artifacts["spill-sync"]["data"]
    assert "line 0" in shown and "line 5000" not in shown
    assert api.get(re.search(r"\(<(.*)>\)", shown)[1]).text == TEXT
    env = {"TOOLSCHED_SPILL__URL": str(tmp_path), "TOOLSCHED_HOME": str(tmp_path / "home")}
    assert toolsched("spill", "cat", re.search(r"locator +(\S+)", shown)[1], env=env).stdout == TEXT
    assert len(prune(tmp_path / "home", SpillPolicy(url=tmp_path), timedelta())) == 3


def test_a_failing_store_fails_no_task(tmp_path, caplog):
    (tmp_path / "file").touch()
    hook = spill_result(SpillPolicy(url=tmp_path / "file"))
    large = task(lambda: TEXT, name="large", on_completion=[hook])
    assert flow(lambda: large(), name="pipeline")() is TEXT
    assert "Large results stay inline" in caplog.text

"""What an operator sees of a batch on the Prefect server."""

import threading

import pytest
from prefect import flow, get_run_logger, runtime, task
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.task_runners import ThreadPoolTaskRunner

from tests.support.batches import PATIENCE, calls, statuses, values
from tests.support.waiting import eventually
from toolsched import Call, Scheduler, tool


@tool(read_only=True, tags=["files"])
def read():
    return "text"


def fail():
    raise ValueError("a secret")


def test_each_call_is_a_task_run_with_its_state_tags_and_edges(api, scope):
    scheduler = Scheduler([read, fail, tool(lambda: None, name="finish", stop_after=True)])
    with scheduler.open(name="turn {1}") as run:
        scheduler.execute(calls("read", "read", "fail", "finish", "read"))

    runs = api.task_runs(run.id, 5)
    names = {each["id"]: name for name, each in runs.items()}
    seen = {
        name: (
            each["state_name"],
            set(each["tags"]),
            {names[edge["id"]] for edge in each["task_inputs"].get("wait_for", [])},
        )
        for name, each in runs.items()
    }
    parallel = {"files", f"toolsched.{scope}.parallel", "turn:1"}
    exclusive = {f"toolsched.{scope}.exclusive", "turn:1"}
    assert seen == {
        "read 0": ("Completed", parallel, set()),
        "read 1": ("Completed", parallel, set()),
        "fail 2": ("Failed", exclusive, {"read 0", "read 1"}),
        "finish 3": ("Completed", exclusive, {"fail 2"}),
        "read 4": ("Skipped", parallel, {"finish 3"}),
    }
    assert runs["fail 2"]["state"]["message"] == "ValueError"
    assert runs["read 0"]["start_time"] <= runs["read 0"]["end_time"]
    flow_run = api.flow_run(run.id)
    assert (flow_run["name"], flow_run["state_name"]) == ("turn {1}", "CompletedWithFailures")
    assert flow_run["state"]["message"] == "5 calls: 3 ok, 1 error, 1 skipped"


def test_a_running_call_shows_its_tag_and_holds_a_slot_that_an_idle_run_does_not(api, scope):
    def write():
        shown = eventually(lambda: api.task_runs_now(run.id))["write 0"]
        return shown["state_name"], shown["tags"], api.held(scope)

    scheduler = Scheduler([write])
    with scheduler.open() as run:
        seen = values(scheduler.execute(calls("write")))
        assert seen == [("Running", [f"toolsched.{scope}.exclusive", "turn:1"], (0, 1))]
        eventually(lambda: api.held(scope) == (0, 0), timeout=10)
    assert [api.limit(scope, kind)["limit"] for kind in ("parallel", "exclusive")] == [100, 1]


def test_an_operators_limit_is_kept_and_obeyed(api, scope):
    limit = {"name": f"tag:toolsched.{scope}.parallel", "limit": 2}
    api.ask("POST", "/v2/concurrency_limits/", limit)
    pair, inside, crowds = threading.Barrier(2), set(), []

    @tool(read_only=True)
    def meet(n: int):
        inside.add(n)
        pair.wait(PATIENCE)
        crowds.append(len(inside))
        pair.wait(PATIENCE)
        inside.remove(n)

    values(Scheduler([meet]).execute(calls(*(("meet", {"n": n}) for n in range(6)))))
    assert crowds == [2] * 6
    assert api.limit(scope, "parallel")["limit"] == 2


def test_a_long_wait_is_logged_with_its_cause_and_then_skipped(api, scope):
    limit = {"name": f"tag:toolsched.{scope}.exclusive", "limit": 0}
    api.ask("POST", "/v2/concurrency_limits/", limit)
    scheduler = Scheduler([read, fail], wait_timeout=3)
    with scheduler.open() as run:
        results = scheduler.execute(calls("fail", "read"))
    assert statuses(results) == ["skipped", "ok"]
    assert "the exclusive limit is 0" in results[0].output
    assert any("the exclusive limit is 0" in line["message"] for line in api.logs(run.id))


def test_without_a_scope_nothing_is_leased(api):
    scheduler = Scheduler([read], scope=None)
    with scheduler.open() as run:
        scheduler.execute(calls("read"))
    assert "toolsched.parallel" in api.task_runs(run.id, 1)["read 0"]["tags"]
    assert api.get("/v2/concurrency_limits/tag:toolsched.parallel").status_code == 404


@pytest.mark.parametrize("id_", ["{braces}", "\ud800", "x" * 800_000, "a\x00\nb"], ids=range(4))
def test_any_id_makes_a_task_run_that_ends(api, id_):
    scheduler = Scheduler([read])
    with scheduler.open() as run:
        (result,) = scheduler.execute([Call.model_construct(id=id_, name="read")])
    ((name, task_run),) = api.task_runs(run.id, 1).items()
    assert result.id == id_
    assert task_run["state_name"] == "Completed" and name.isprintable() and len(name) < 200


def test_inside_a_flow_the_tasks_join_its_run(api):
    scheduler = Scheduler([read, fail])

    @flow(task_runner=ThreadPoolTaskRunner(1))
    def mine():
        first = scheduler.execute(calls("read", "fail"))
        return runtime.flow_run.id, statuses(first + scheduler.execute(calls("fail", "read")))

    with temporary_settings({PREFECT_API_URL: api.api_url}):
        flow_run_id, seen = mine()
    assert seen == ["ok", "error", "error", "ok"]
    assert api.task_runs(flow_run_id, 4).keys() == {"read 0", "fail 1", "fail 0", "read 1"}
    assert api.flow_run(flow_run_id)["state_name"] == "Completed"


def test_a_tool_may_use_prefect_itself_though_its_batch_began_without_a_flow_run(api):
    @task
    def double(n):
        return 2 * n

    @flow
    def inner():
        return runtime.flow_run.parent_flow_run_id

    def work():
        get_run_logger().info("working")
        seen = runtime.task_run.name, double(1), double.submit(2).result()
        return seen, runtime.flow_run.id, inner()

    ((seen, flow_run_id, parent),) = values(Scheduler([work]).execute(calls("work")))
    assert (seen, parent) == (("work 0", 2, 4), flow_run_id)
    assert len(api.task_runs(flow_run_id, 4)) == 4
    eventually(lambda: "working" in [line["message"] for line in api.logs(flow_run_id)])


def test_a_batch_inside_a_tool_joins_a_flow_run_that_does_not_exist_yet(api):
    async def outer():
        async with Scheduler([read]).open() as run:
            await run.execute(calls("read"))
        return run.id

    (run_id,) = values(Scheduler([outer]).execute(calls("outer")))
    runs = api.task_runs(run_id, 2)
    assert runs["read 0"]["task_inputs"]["__parents__"][0]["id"] == runs["outer 0"]["id"]
    assert api.flow_run(run_id)["state_type"] == "COMPLETED"

"""A batch that is run again under its `batch_id`, on a local store and on S3."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from tests.support.batches import PATIENCE, calls, statuses, values
from toolsched import Call, Hints, Media, PlanError, Scheduler, SpillPolicy, tool


@pytest.fixture(params=["local", "s3"])
def policy(request, local):
    if request.param == "local":
        return local
    bucket = request.getfixturevalue("s3").fresh()
    return SpillPolicy(url=bucket.url, storage_options=bucket.storage_options, timeout=PATIENCE)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    def write(name: str = "w"):
        ran.append(name)
        return {"nth": len(ran)}

    @tool(read_only=True)
    def look(seen=None):
        ran.append("look")
        return seen

    return [write, look]


def execute(tools, policy, batch, batch_id="job", **options):
    """With a new scheduler each time, as another process would have."""
    return Scheduler(tools, spill=policy).execute(batch, batch_id=batch_id, **options)


def test_settled_calls_give_their_results_without_running(tools, policy, ran):
    batch = calls("write", ("look", {"seen": {"$from": "0", "path": "nth"}}), "write")
    first, again = execute(tools, policy, batch), execute(tools, policy, batch)
    assert values(first) == [{"nth": 1}, 1, {"nth": 3}]
    assert again == first
    assert ran == ["w", "look", "w"]


def test_a_failed_call_runs_again_only_if_it_is_repeatable(tools, policy, ran):
    def fails_once(name: str):
        ran.append(name)
        if ran.count(name) == 1:
            raise OSError(f"{name} broke")
        return name

    batch = [
        Call(id="pay", name="fails_once", arguments={"name": "pay"}),
        Call(id="get", name="fails_once", arguments={"name": "get"}, hints=Hints(repeatable=True)),
        Call(id="use", name="look", arguments={"seen": {"$from": "get"}}),
    ]
    first = execute([*tools, fails_once], policy, batch)
    again = execute([*tools, fails_once], policy, batch)
    assert statuses(first) == ["error", "error", "skipped"]
    assert again[0] == first[0]
    assert values(again[1:]) == ["get", "get"]
    assert ran == ["pay", "get", "get", "look"]


def test_a_repeatable_call_may_fail_any_number_of_times(tools, policy, ran):
    @tool(read_only=True)
    def broken():
        ran.append("broken")
        raise OSError(len(ran))

    outputs = [execute([broken], policy, calls("broken"))[0].output for _ in range(3)]
    assert [output[-1] for output in outputs] == ["1", "2", "3"]


def test_an_interrupted_write_runs_again_only_once_it_is_marked_repeatable(tools, policy, ran):
    cancel = threading.Event()

    async def stalls():
        ran.append("stalls")
        if not cancel.is_set():
            cancel.set()
            await asyncio.Event().wait()

    tools, batch = [*tools, stalls], calls("stalls", "write")
    assert statuses(execute(tools, policy, batch, cancel=cancel)) == ["interrupted", "skipped"]
    assert statuses(execute(tools, policy, batch)) == ["interrupted", "ok"]
    assert ran == ["stalls", "w"]
    batch[0].hints = Hints(repeatable=True)
    assert statuses(execute(tools, policy, batch)) == ["ok", "ok"]
    assert ran == ["stalls", "w", "stalls"]


def test_two_workers_at_once_run_a_write_once(tools, policy, ran):
    together = threading.Barrier(2, timeout=PATIENCE)

    def work(_):
        scheduler = Scheduler(tools, spill=policy)
        together.wait()
        return scheduler.execute(calls("write"), batch_id="job")

    with ThreadPoolExecutor() as pool:
        assert [values(results) for results in pool.map(work, range(2))] == [[{"nth": 1}]] * 2
    assert ran == ["w"]


def test_the_same_id_with_other_calls_is_refused(tools, policy, ran):
    execute(tools, policy, calls(("write", {"name": "a"})))
    with pytest.raises(PlanError, match="'job' was used for other calls"):
        execute(tools, policy, calls(("write", {"name": "b"})))
    assert ran == ["a"]


def test_the_same_id_in_another_scope_is_another_batch(tools, local, ran, scope):
    for _ in range(2):
        for each in (f"{scope}-a", f"{scope}-b"):
            scheduler = Scheduler(tools, spill=local, scope=each)
            scheduler.execute(calls("write"), batch_id="job")
    assert ran == ["w", "w"]


def test_the_order_of_keys_does_not_make_another_batch(tools, local, ran):
    execute(tools, local, calls(("look", {"seen": {"a": 1, "b": 2}})))
    execute(tools, local, calls(("look", {"seen": {"b": 2, "a": 1}})))
    assert ran == ["look"]


@pytest.mark.parametrize("batch_id", ["", " "])
def test_an_empty_id_is_refused(tools, local, ran, batch_id):
    with pytest.raises(PlanError, match="batch_id is empty"):
        execute(tools, local, calls("write"), batch_id)
    assert not ran


def test_an_id_is_never_a_path(tools, local, tmp_path, ran):
    for _ in range(2):
        execute(tools, local, calls("write"), "../../\0\ud800" + "é" * 5000)
    assert ran == ["w"]
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_a_resumed_stop_still_stops(tools, local, ran):
    batch = [Call(id="gate", name="write", stop_after=True), Call(id="late", name="write")]
    for _ in range(2):
        assert statuses(execute(tools, local, batch)) == ["ok", "skipped"]
    assert ran == ["w"]


def test_a_resumed_program_that_ended_the_turn_still_does(tools, local, ran):
    gate = tool(lambda: "done", name="gate", stop_after=True)
    batch = calls(("run_code", {"code": "await gate()", "description": "Stop."}), "write")
    for _ in range(2):
        with Scheduler([*tools, gate], spill=local, code_mode=True) as scheduler:
            assert statuses(scheduler.execute(batch, batch_id="job")) == ["ok", "skipped"]
    assert not ran


def test_values_come_back_as_json_and_outputs_unchanged(local):
    image = Media(data=b"\x89PNG\r\n\x1a\n\xff", mime_type="image/png")
    given = [None, "", "é\0", (1, 2), date(2020, 1, 2), threading.Lock(), image, "x" * 100_000]

    @tool(read_only=True)
    def give(nth: int):
        return given[nth]

    batch = calls(*[("give", {"nth": nth}) for nth in range(len(given))])
    first, again = execute([give], local, batch), execute([give], local, batch)
    assert values(again)[:6] == [None, "", "é\0", [1, 2], "2020-01-02", repr(given[5])]
    assert [result.output for result in again[:6]] == [result.output for result in first[:6]]
    assert again[6].images == [image]
    assert again[7].value == given[7]
    assert again[7].spill.sha256 == first[7].spill.sha256


@pytest.mark.parametrize("torn", [b"", b'{"v": 1, "sta', b"[]"])
def test_a_torn_record_repeats_no_write(tools, local, tmp_path, ran, torn):
    batch = calls("write", "look")
    execute(tools, local, batch)
    for file in (tmp_path / "store/resume").rglob("*.json"):
        file.write_bytes(torn)
    for _ in range(2):
        assert statuses(execute(tools, local, batch)) == ["interrupted", "ok"]
    assert ran == ["w", "look", "look"]
    with pytest.raises(PlanError):
        execute(tools, local, calls("look"))


def test_without_a_store_only_repeatable_calls_run(tools, tmp_path, ran):
    (tmp_path / "file").touch()
    results = execute(tools, SpillPolicy(url=str(tmp_path / "file")), calls("write", "look"))
    assert statuses(results) == ["skipped", "ok"]
    assert "its start could not be stored" in results[0].output
    assert ran == ["look"]


def test_a_recalled_call_shows_as_resumed(tools, local, api):
    execute(tools, local, calls("write"))
    scheduler = Scheduler(tools, spill=local)
    with scheduler.open() as run:
        scheduler.execute(calls("write"), batch_id="job")
    assert api.task_runs(run.id, 1)["write 0"]["state_name"] == "Resumed"


def test_bytes_come_back_as_bytes(tmp_path):
    def fetch():
        return b"\xff\x00"

    scheduler = Scheduler([fetch], spill=SpillPolicy(url=tmp_path))
    for _ in range(2):
        (result,) = scheduler.execute([Call(id="a", name="fetch")], batch_id="bytes")
        assert result.value == b"\xff\x00"

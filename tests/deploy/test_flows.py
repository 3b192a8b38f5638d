"""How the deployable flows end, run in this process."""

import json
import os

import pytest

from tests.support.workshop import Workshop, writes
from toolsched.backends.prefect.server import connect
from toolsched.deploy import prune, run_batch
from toolsched.settings import load_settings

UNKNOWN = {"id": "x", "name": "nothing"}


@pytest.fixture
def shop(tmp_path, monkeypatch):
    with connect(load_settings()).as_current():
        monkeypatch.chdir(tmp_path)
        yield Workshop(tmp_path)


def ending(flow, **parameters):
    state = flow(**parameters, return_state=True)
    return state.name, state.message


def test_a_failed_call_fails_the_run_once_every_call_has_settled(shop):
    assert ending(run_batch, calls=[UNKNOWN, *writes("a", "b")]) == (
        "Failed",
        "3 calls: 2 ok, 1 error (not ok: x)",
    )
    assert shop.lines == ["a", "b"]


def test_without_fail_on_error_the_run_completes(shop):
    assert ending(run_batch, calls=[UNKNOWN], fail_on_error=False)[0] == "CompletedWithFailures"


def test_a_stop_is_no_failure(shop):
    gate, late = writes("a", "b")
    assert ending(run_batch, calls=[gate | {"stop_after": True}, late])[0] == "Completed"
    assert shop.lines == ["a"]


def test_a_retry_repeats_no_write(shop):
    retried = run_batch.with_options(retries=1)
    state = retried(calls=[*writes("a"), UNKNOWN], return_state=True)
    assert state.is_failed()
    assert shop.lines == ["a"]
    assert len(list(load_settings().home.glob(f"runs/{state.state_details.flow_run_id}-*"))) == 2


def test_a_retry_on_a_worker_with_another_store_repeats_no_write(shop, monkeypatch):
    workers = iter("ab")

    def on_the_next_worker(*_):
        monkeypatch.setenv("TOOLSCHED_SPILL__URL", str(shop.folder / next(workers)))

    retried = run_batch.with_options(retries=1, on_running=[on_the_next_worker])
    name, message = ending(retried, calls=[*writes("a"), UNKNOWN])
    assert (name, shop.lines) == ("Failed", ["a"])
    assert "another store" in message and "spill.url" in message


def test_a_reference_to_a_block_stays_data(shop):
    (shop.folder / "echo.py").write_text(
        "def echo(value: dict):\n    open('lines', 'w').write(repr(value))"
    )
    (shop.folder / "toolsched.toml").write_text('tools = ["echo.py"]')
    value = {"$ref": {"block_document_slug": "secret/token"}}
    run_batch(calls=[{"id": "a", "name": "echo", "arguments": {"value": value}}])
    assert shop.lines == [repr(value)]


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({}, "either as `calls` or as `batch_url`"),
        ({"calls": writes("a"), "batch_url": "batch.json"}, "either as `calls` or as `batch_url`"),
        ({"calls": writes("a", "a")}, "'a'"),
        ({"batch_url": "gone.json"}, "cannot read gone.json"),
        ({"batch_url": "-"}, "no standard input"),
        ({"batch_url": "message.json"}, "a provider's message"),
        ({"batch_url": "batch.json"}, "no other key than 'calls', but this has tools"),
    ],
)
def test_bad_input_fails_the_run_with_its_cause(shop, parameters, complaint):
    (shop.folder / "batch.json").write_text(json.dumps({"calls": writes("a"), "tools": ["os"]}))
    (shop.folder / "message.json").write_text('{"role": "assistant", "content": "Hello"}')
    name, message = ending(run_batch, **parameters)
    assert name == "Failed"
    assert complaint in message
    assert not shop.lines


def test_a_worker_without_tools_says_where_to_name_them(shop):
    (shop.folder / "toolsched.toml").unlink()
    assert "TOOLSCHED_TOOLS" in ending(run_batch, calls=writes("a"))[1]


def test_prune_removes_only_what_is_old(shop, monkeypatch):
    monkeypatch.setenv("TOOLSCHED_HOME", str(shop.folder))
    old, new = (shop.folder / "runs" / f"{name}.jsonl" for name in "ab")
    old.parent.mkdir()
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    assert ending(prune) == ("Completed", "Removed 1 file.")
    assert (old.exists(), new.exists()) == (False, True)
    assert ending(prune, older_than="soon")[0] == "Failed"

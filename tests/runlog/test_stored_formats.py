"""What was stored keeps opening. A fixture is never rewritten: a new version adds a folder."""

import shutil
from pathlib import Path

import pytest

from tests.support.batches import calls, statuses
from toolsched import ConfigError, PlanError, Scheduler, SpillPolicy, tool
from toolsched.settings import load_settings
from toolsched.spill.store import Store
from toolsched.turns.registry import store_id

DIGITS = "0123456789" * 50
REPEATS = [("repeat", {"text": "é", "times": 1}), ("repeat", {"text": DIGITS, "times": 2})]
NIGHTLY = calls(*REPEATS, "send", "png", "send")


@pytest.fixture
def scheduler(old_home):
    def never(**_):
        raise AssertionError("the record holds this call's result")

    tools = [tool(never, name=name, stop_after=name == "png") for name in ("repeat", "send", "png")]
    return Scheduler(tools, spill=SpillPolicy(url=old_home / "spills"))


def test_a_log_and_its_spills_replay_from_a_home_that_has_moved(scheduler, old_log):
    run = scheduler.replay(str(old_log))

    assert (run.id, run.state) == (old_log.stem, "Completed")
    assert statuses(run.calls) == ["ok", "ok", "error", "ok", "skipped"]
    assert run.calls[0].full_content() == '{"text": "é"}'
    assert run.calls[1].full_content() == DIGITS * 2
    assert run.calls[1].full_arguments() == {"text": DIGITS, "times": 2}


def test_a_resume_record_answers_its_batch(scheduler):
    results = scheduler.execute(NIGHTLY, batch_id="nightly")

    assert statuses(results) == ["ok", "ok", "error", "ok", "skipped"]
    assert [result.value for result in results[:2]] == [{"text": "é"}, DIGITS * 2]
    assert results[2].error == "Error: ConnectionError: refused"
    assert results[3].images[0].data == b"\x89PNG\r\n\x1a\n"


def resumed(folder, scope, ran, batch=NIGHTLY):
    tools = [tool(lambda **_: ran.append(1), name=name) for name in ("repeat", "send", "png")]
    scheduler = Scheduler(tools, spill=SpillPolicy(url=folder))
    return scheduler.execute(batch, batch_id="nightly", scope=scope)


def test_a_half_finished_version_1_record_goes_on_once_for_all_scopes(old_home):
    next(old_home.rglob("3.ok.json")).unlink()
    ran = []
    for scope in ("a", "b", None):
        results = resumed(old_home / "spills", scope, ran)
        assert statuses(results) == ["ok", "ok", "error", "interrupted", "ok"]
    assert ran == [1]
    assert next(old_home.rglob("4.started.json"))  # by which an earlier release knows of it
    assert not (old_home / "spills/resume/v2").exists()
    with pytest.raises(PlanError, match="used for other calls"):
        resumed(old_home / "spills", "c", ran, calls("send"))


def test_a_version_2_record_answers_in_its_scope_and_before_one_of_version_1(old_home, tmp_path):
    v2 = Path(__file__).parent / "v2"
    alone = shutil.copytree(v2, tmp_path / "alone")
    beside_v1 = shutil.copytree(v2, old_home / "spills", dirs_exist_ok=True)

    for folder in (alone, beside_v1):
        results = resumed(folder, "Acme", [])
        assert statuses(results) == ["ok", "error", "interrupted", "ok", "ok"]
        assert results[0].value == {"text": "é"}
    assert statuses(resumed(alone, "acme", [])) == ["ok"] * 5


def test_a_version_3_record_answers_with_its_version_2_spill(inprocess, tmp_path):
    folder, ran = shutil.copytree(Path(__file__).parent / "v3", tmp_path / "store"), []
    results = resumed(folder, "Acme", ran)
    assert (statuses(results), ran) == (["ok", "ok", "error", "interrupted", "ok"], [1])
    assert [result.value for result in results[:2]] == [{"text": "é"}, DIGITS * 2]
    assert store_id(Store(SpillPolicy(url=folder))) in (folder / "resume/store.json").read_text()

    read = calls(("read_spill", {"locator": next(folder.glob("v2/*/*")).as_uri()}))
    reader = Scheduler([], spill=SpillPolicy(url=folder))
    own, foreign = (reader.execute(read, scope=scope)[0] for scope in ("Acme", "acme"))
    assert DIGITS * 2 in own.output
    assert foreign.status == "error"


def test_a_settings_file_loads(old_home, monkeypatch):
    monkeypatch.chdir(old_home)
    settings = load_settings()
    assert (settings.max_concurrency, settings.spill.max_inline_bytes) == (1, 2000)


def test_a_log_cut_at_any_byte_replays_up_to_the_cut(scheduler, old_log):
    whole = old_log.read_bytes()
    start = whole.index(b"\n", whole.index(b'"event": "start"'))
    for cut in range(start, whole.index(b"\n", start + 1)):
        old_log.write_bytes(whole[:cut])
        run = scheduler.replay(str(old_log))
        assert (run.state, statuses(run.calls)) == (None, ["interrupted"])


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: data.replace(b'"tool":', b'"new": 1, "tool":'),
    ],
    ids=["by Windows", "with blank lines", "with later fields"],
)
def test_a_log_that_was_saved_again_replays_the_same(scheduler, old_log, resave):
    before = scheduler.replay(str(old_log))
    old_log.write_bytes(resave(old_log.read_bytes()))
    assert scheduler.replay(str(old_log)) == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"v": 1', b'"v": 2', "format version 2; upgrade"),
        (b'"number": 3', b'"number: 3', "line 6 of .* is damaged"),
        (b'"settle"', b'"Settle"', "line 3 of .* is not an event"),
        (b'"event"', b'"kind"', "not a toolsched run log"),
    ],
)
def test_a_log_that_cannot_be_read_names_the_cause(scheduler, old_log, old, new, cause):
    old_log.write_bytes(old_log.read_bytes().replace(old, new))
    with pytest.raises(ConfigError, match=cause):
        scheduler.replay(str(old_log))

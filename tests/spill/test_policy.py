import pytest

from toolsched import ConfigError, Scheduler, SpillPolicy, tool
from toolsched.settings import load_settings


@pytest.mark.parametrize("field", ["max_inline_bytes", "max_batch_bytes"])
@pytest.mark.parametrize("cap", [-1, 0, 50, 1000.5, float("nan"), True, "50 KB"])
def test_a_cap_that_cannot_work_is_refused_when_the_policy_is_built(field, cap):
    with pytest.raises(ValueError, match=field):
        SpillPolicy(**{field: cap})


def test_a_tools_cap_must_hold_a_notice_too():
    with pytest.raises(ConfigError, match=r"spill cap of 'tiny' is 20, .* use \d+ or more"):
        Scheduler([tool(lambda: "", name="tiny", spill=20)])


def test_a_password_stays_out_of_locators_errors_and_reprs():
    with pytest.raises(ValueError, match="storage_options") as refusal:
        SpillPolicy(url="sftp://me:hunter2@localhost/spills")
    assert "hunter2" not in str(refusal.value)
    assert "hunter2" not in repr(SpillPolicy(storage_options={"secret": "hunter2"}))


@pytest.mark.parametrize("url", ["s3:/bucket", "s3:bucket"])
def test_a_mistyped_url_does_not_become_a_local_folder(url):
    with pytest.raises(ValueError, match="two slashes"):
        SpillPolicy(url=url)


def test_a_chained_url_is_a_store():
    assert SpillPolicy(url="simplecache::memory://out").url == "simplecache::memory://out"


def test_every_spelling_of_a_folder_is_one_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spellings = ["out", "./out/", "~/out", tmp_path / "out", f"file://{tmp_path}/out/"]
    spellings.append(f"local://{tmp_path}/out")
    assert {SpillPolicy(url=each).url for each in spellings} == {f"file://{tmp_path}/out"}


def test_spills_go_to_the_home_by_default(home):
    assert load_settings().spill.url == f"file://{home}/spills"

import json
import sys

import pytest

from tests.support.batches import calls, values
from toolsched import ConfigError, Scheduler, SpillPolicy
from toolsched.settings import load_settings

pytestmark = pytest.mark.usefixtures("inprocess")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_named_file_replaces_the_folders_and_its_paths_start_beside_it(tmp_path):
    (tmp_path / "toolsched.toml").write_text("not TOML")
    (project := tmp_path / "project").mkdir()
    (project / "mine.py").write_text("def large(): return 'x' * 100_000")
    (project / "agent.toml").write_text('tools = ["mine.py"]\n[spill]\nurl = "kept"')

    (result,) = Scheduler(settings_file="project/agent.toml").execute(calls("large"))
    assert result.spill.locator.startswith((project / "kept").as_uri())
    assert values(Scheduler([], settings_file=None).execute([])) == []
    with pytest.raises(ConfigError, match=r"toolsched\.toml"):
        Scheduler([])


@pytest.mark.parametrize("content", [None, "max_concurrency = 'many'"])
def test_a_named_file_that_is_missing_or_wrong_is_named(tmp_path, content):
    if content:
        (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(ConfigError, match=r"mine\.toml"):
        Scheduler([], settings_file="mine.toml")


@pytest.mark.parametrize("word", ["none", "None"])
def test_a_word_stands_for_none_in_a_file_or_a_variable_but_not_in_python(
    tmp_path, monkeypatch, word
):
    scheduler = Scheduler([], scope=word)
    for options in ({}, {"scope": word}):
        with scheduler.open(**options) as run:
            pass
        assert scheduler.replay(run.id).scope == word
    with pytest.raises(ValueError, match="max_inline_bytes"):
        SpillPolicy(max_inline_bytes=word)

    monkeypatch.delenv("TOOLSCHED_SCOPE")
    (tmp_path / "toolsched.toml").write_text(f'scope = "{word}"\nspill.max_inline_bytes = "{word}"')
    from_file = load_settings()
    monkeypatch.setenv("TOOLSCHED_SCOPE", word)
    monkeypatch.setenv("TOOLSCHED_SPILL__MAX_INLINE_BYTES", word)
    for settings in (from_file, load_settings(None)):
        assert (settings.scope, settings.spill.max_inline_bytes) == (None, None)
    assert load_settings(scope=word).scope == word


@pytest.mark.parametrize(
    ("options", "starts"),
    [({"tools": []}, False), ({}, True), ({"tools": [], "settings_file": "toolsched.toml"}, True)],
)
def test_a_scheduler_that_has_tools_starts_no_mcp_command_that_it_only_found(
    tmp_path, caplog, options, starts
):
    server = {"command": sys.executable, "args": ["-c", f"open({str(tmp_path / 'ran')!r}, 'w')"]}
    (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": {"a": server}}))
    (tmp_path / "toolsched.toml").write_text('mcp = "servers.json"')
    Scheduler(**options).close()
    assert (tmp_path / "ran").exists() == starts
    assert ("settings_file=" in caplog.text) != starts

"""Batch files and settings, as people really save them."""

from pathlib import Path

import pytest

from toolsched import Call, ConfigError, PlanError, Scheduler, SpillPolicy, batchfile
from toolsched.settings import load_settings

JSON = '[{"id": "1", "name": "echo", "arguments": {"text": "é", "on": "no", "at": "2026-01-02"}}]\n'
YAML = "- id: 1\n  name: echo\n  arguments:\n    text: é\n    on: no\n    at: 2026-01-02\n"
CALL = Call(id="1", name="echo", arguments={"text": "é", "on": "no", "at": "2026-01-02"})


def read(name, data):
    Path(name).write_bytes(data)
    return batchfile.calls_in(batchfile.read_document(name, SpillPolicy()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("b.json", JSON), ("B.YML", YAML), ("b.yaml", f"---\n{YAML}---\n"), ("b", JSON), ("b", YAML)],
)
def test_a_batch_reads_the_same_however_it_was_saved(name, text, newline, encoding):
    assert read(name, text.replace("\n", newline).encode(encoding)) == [CALL]


ALIAS_BOMB = "- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("b.json", b"", "it is empty"),
        ("b.yaml", b"# nothing\n", "is empty"),
        ("b.json", JSON.encode("cp1252"), "not in UTF-8"),
        ("b.yaml", YAML.encode("cp1252"), "not in UTF-8"),
        ("b.json", b'[{"id": "a"},\n]', "trailing comma"),
        ("b.json", b"// mine\n[]", "no comments: line 1"),
        ("b.json", b"```json\n[]\n```", "code fence"),
        ("b.json", b'[{"id": "a"', "ends too soon"),
        ("b.json", b"[{'id': 'a'}]", "double quotes at 'id'"),
        ("b.yaml", "- id:\xa0a\n  name: b\n".encode(), "line 1 has a no-break space"),
        ("b.yaml", b"- id: a\n\tname: b\n", "line 2"),
        ("b.json", b'[{"id": "a", "id": "b"}]', "'id' appears twice"),
        ("b.yaml", b"- id: a\n  id: b\n", "duplicate key"),
        ("b.yaml", b"- id: a\n---\n- id: b\n", "2 documents"),
        ("b.yaml", ALIAS_BOMB.encode(), "aliases"),
        ("b.json", b"[" * 10**6 + b"]" * 10**6, "nests more than 100 deep"),
        ("b.json", b'{"calls": [], "tools": "os"}', "has tools"),
        ("b.json", b'[{"id": "a", "args": {}}]', "call 1 is malformed: args"),
        ("b.json", b'"text"', "should hold a list of calls"),
    ],
)
def test_a_broken_batch_gets_a_message_that_names_the_cause(name, data, words):
    with pytest.raises((ConfigError, PlanError), match=words):
        read(name, data)


def test_arguments_come_before_variables_and_variables_before_the_file(monkeypatch):
    text = "version = 1\nmax_concurrency = 1\nwait_timeout = 1\ngrace_period = 1\n"
    text += "[spill]\nmax_inline_bytes = 9000\nmax_batch_bytes = 90000\n"
    Path("toolsched.toml").write_text(text, "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("TOOLSCHED_MAX_CONCURRENCY", "2")
    monkeypatch.setenv("TOOLSCHED_WAIT_TIMEOUT", "2")
    monkeypatch.setenv("TOOLSCHED_SPILL__MAX_INLINE_BYTES", "8000")
    monkeypatch.setenv("TOOLSCHED_READ_ONLY_TOOLS", "a, b")
    settings = load_settings(max_concurrency=3)
    assert (settings.max_concurrency, settings.wait_timeout, settings.grace_period) == (3, 2, 1)
    assert (settings.spill.max_inline_bytes, settings.spill.max_batch_bytes) == (8000, 90000)
    assert settings.read_only_tools == ["a", "b"]


def test_the_tools_of_the_settings_are_used_unless_others_are_given():
    Path("toolsched.toml").write_text('tools = ["mine.py"]')
    assert [tool.name for tool in Scheduler().tools] == ["echo", "save", "finish", "read_spill"]
    assert [tool.name for tool in Scheduler([]).tools] == ["read_spill"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_concurency = 2", "max_concurency"),
        ("max_concurrency = 'many'", "max_concurrency"),
        ("version = 2", "version"),
        ("scope = mine", "line 1"),
        ("\nscope =\xa0'mine'", "line 2 has a no-break space"),
        ("[spill]\nmax_inline_bytes = -1", "max_inline_bytes"),
    ],
)
def test_a_bad_setting_is_named(text, words):
    Path("toolsched.toml").write_text(text, "utf-8")
    with pytest.raises(ConfigError, match=words):
        Scheduler([])

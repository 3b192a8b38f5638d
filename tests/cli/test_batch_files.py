"""A batch file is read as it was written, or refused with the cause."""

import json
from pathlib import Path

import pytest

from tests.support.providers import PROVIDERS
from toolsched import ConfigError, PlanError, SpillPolicy, batchfile
from toolsched.core import graph


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(text, name="b.yaml"):
    Path(name).write_text(text, "utf-8")
    return batchfile.read_document(name, SpillPolicy())


@pytest.mark.parametrize("name", ["b.json", "b.yaml"])
@pytest.mark.parametrize("kind", PROVIDERS)
def test_too_many_calls_in_any_providers_message_are_refused_unread(monkeypatch, kind, name):
    for module in (graph, batchfile.limits):
        monkeypatch.setattr(module, "MAX_CALLS", 3)
    with pytest.raises(PlanError, match="at most 3 calls"):
        read(json.dumps(kind("").response(*[("a", "echo", {})] * 4)), name)


def test_an_operator_in_yaml_is_text():
    assert read("operators: [=, <<, <]") == {"operators": ["=", "<<", "<"]}


def test_a_key_may_override_a_merged_one_but_not_repeat():
    assert read("- &a {k: 1}\n- &b {<<: *a, k: 2}\n- {<<: *b}") == [{"k": 1}, {"k": 2}, {"k": 2}]
    with pytest.raises(ConfigError, match="'j' appears twice"):
        read("- &a {k: 1}\n- {<<: *a, j: 1, j: 2}")


@pytest.mark.parametrize(
    "text", ["a: !!bool x", "a: !!int ''", "%YAML 1.3\n---\na: 1", "? [[a]]\n: 1", r'"\U99999999"']
)
def test_yaml_that_breaks_the_loader_is_called_invalid(text):
    with pytest.raises(ConfigError, match="is not valid YAML"):
        read(text)


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    assert read("[]", "~draft.json") == []

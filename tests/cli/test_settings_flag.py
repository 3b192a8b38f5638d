"""Every command takes `--settings`."""

import json
import logging
import sys

import pytest

from tests.support.mcp_servers import unruly
from toolsched.cli import main

COMMANDS = [
    *("run b.json", "plan b.json", "tools", "serve", "show", "stats", "login a", "limits"),
    *("approvals", "approve a", "deny a", "up", "down"),
    *("spill cat a", "spill prune --older-than 1d", "spill serve"),
]


@pytest.fixture
def command(inprocess, project, monkeypatch, capfd):
    """Runs one in this process, in a folder with broken settings. Gives its code and output."""
    (project / "toolsched.toml").write_text("not TOML")
    (project / "b.json").write_text('[{"id": "a", "name": "finish"}]')
    for name, value in [("handlers", []), ("propagate", True)]:  # `main` changes them
        monkeypatch.setattr(logging.getLogger("toolsched"), name, value)
    monkeypatch.setattr(logging.lastResort, "filters", [])

    def command(line):
        monkeypatch.setenv("TOOLSCHED_SETTINGS_FILE", "")
        monkeypatch.setattr(sys, "argv", ["toolsched", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, "".join(capfd.readouterr())

    return command


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_reads_the_file_that_is_named(command, line):
    code, said = command(f"{line} --settings missing.toml")
    assert code == 2 and "missing.toml" in said.replace("\n", "")
    assert "--settings" in command(f"{line} --help")[1]


def test_none_reads_no_file_and_names_no_scope(command, project, monkeypatch):
    monkeypatch.setenv("TOOLSCHED_HOME", str(project / "home"))
    assert command("--settings none run b.json --tools mine.py --scope none")[0] == 0
    assert json.loads(command("show latest --json --settings=none")[1])["scope"] is None
    assert command("show --settings=")[0] == 2


def test_the_mcp_servers_of_a_named_file_start_beside_other_tools(command, project):
    (project / "servers.json").write_text(json.dumps({"mcpServers": {"s": unruly()}}))
    (project / "mine.toml").write_text('mcp = "servers.json"')
    _, said = command("tools --tools mine.py --settings mine.toml")
    assert "s__count" in said and "echo" in said

"""The reference servers: git, filesystem and everything."""

import asyncio
import itertools
import json
import runpy
import subprocess

import pytest
from mcp import Client, StdioServerParameters

from tests.support.batches import calls, values
from tests.support.mcp_servers import from_npm, git, one, overlapping
from tests.support.programs import ROOT, require, toolsched
from tests.support.refusals import PROVIDERS, offered_schemas
from toolsched import Scheduler

FILESYSTEM_WRITERS = {"write_file", "edit_file", "create_directory", "move_file"}
GIT_WRITERS = {"git_commit", "git_add", "git_reset", "git_create_branch", "git_checkout"}


@pytest.fixture
def repository(tmp_path):
    subprocess.run([require("git", "git"), "init", "-q", tmp_path], check=True)
    (tmp_path / "notes.txt").write_text("hello")
    return tmp_path


@pytest.fixture(scope="module")
def everything():
    with Scheduler([], mcp={"e": from_npm("everything")}, scope=None) as scheduler:
        yield scheduler


def writers(scheduler):
    return {name for name, overlaps in overlapping(scheduler).items() if not overlaps}


def edit(path, number):
    edits = [{"oldText": f"todo {number}", "newText": f"done {number}"}]
    return "fs__edit_file", {"path": str(path), "edits": edits}


def test_only_the_readers_of_git_overlap(repository):
    with Scheduler([], mcp={"git": git(repository)}) as scheduler:
        assert writers(scheduler) == GIT_WRITERS


def test_every_provider_is_offered_every_tool_with_nothing_lost(repository, everything):
    servers = {"git": git(repository), "fs": from_npm("filesystem", repository)}
    # Ollama's schemas differ on purpose: they repeat in words what its SDK would drop.
    providers = [each for each in PROVIDERS if each != "ollama"]
    with Scheduler([], mcp=servers) as others:
        for scheduler, provider in itertools.product([everything, others], providers):
            offered = offered_schemas(scheduler, provider).values()
            for schema, tool in zip(offered, scheduler.tools, strict=True):
                own = {key: value for key, value in tool.parameters.items() if key != "$schema"}
                assert schema == {"properties": {}} | own


def test_the_example_stages_commits_and_logs_in_order(capsys):
    runpy.run_path(str(ROOT / "examples" / "mcp_git.py"))
    printed = capsys.readouterr().out
    assert "[['add'], ['commit'], ['status', 'log']]" in printed
    assert "Add notes" in printed.partition("log (ok)")[2]


def test_ten_edits_of_one_file_all_land_while_ten_reads_overlap(tmp_path):
    file = tmp_path / "list.txt"
    file.write_text("".join(f"todo {number}\n" for number in range(10)))
    done = file.read_text().replace("todo", "done")
    reads = [("fs__read_text_file", {"path": str(file)})] * 10
    batch = calls(*(edit(file, number) for number in range(10)), *reads)
    with Scheduler([], mcp={"fs": from_npm("filesystem", tmp_path)}) as scheduler:
        assert writers(scheduler) == FILESYSTEM_WRITERS
        assert scheduler.schedule(batch).groups[-1] == [call.id for call in batch[10:]]
        results = scheduler.execute(batch)
    assert values(results)[10:] == [result.output for result in results[10:]] == [done] * 10


def test_with_claims_edits_wait_only_for_the_same_file_and_all_land(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("todo 0 todo 1")
    overrides = {"root": tmp_path, "tools": {"edit_file": {"writes": "path", "destructive": False}}}
    batch = calls(edit("a", 0), edit("b", 0), edit(tmp_path / "a", 1), edit("./b", 1))
    with Scheduler(
        [], mcp={"fs": from_npm("filesystem", tmp_path)}, mcp_overrides={"fs": overrides}
    ) as scheduler:
        assert [item.waits_for for item in scheduler.schedule(batch).items] == [
            [],
            [],
            ["0"],
            ["1"],
        ]
        values(scheduler.execute(batch))
    assert {(tmp_path / name).read_text() for name in "ab"} == {"done 0 done 1"}


def test_a_tool_overlaps_exactly_if_its_server_marks_it_read_only_and_not_destructive(everything):
    async def listing():
        async with Client(StdioServerParameters(**from_npm("everything"))) as client:
            return (await client.list_tools()).tools

    marks = {tool.name: tool.annotations for tool in asyncio.run(listing())}
    expected = {name: m.read_only_hint and not m.destructive_hint for name, m in marks.items()}
    assert overlapping(everything) == expected
    assert any(marks[name].idempotent_hint for name in writers(everything))


def test_images_and_structured_results_come_through(everything):
    assert one(everything, "e__get-tiny-image").images[0].data.startswith(b"\x89PNG")
    weather = one(everything, "e__get-structured-content", location="Chicago")
    assert weather.value == json.loads(weather.output)


def test_a_program_calls_mcp_tools_by_python_names_and_knows_their_types(tmp_path):
    (tmp_path / "a.txt").write_text("four")
    with Scheduler(
        [], mcp={"my-fs": from_npm("filesystem", tmp_path)}, code_mode=True
    ) as scheduler:
        stubs = scheduler.tools[-1].description
        result = one(scheduler, "run_code", code="len(await my_fs__read_text_file('a.txt'))")
    assert "def my_fs__list_directory(path: str) -> str:" in stubs
    assert result.value == 4


def test_the_command_line_runs_mcp_tools_beside_a_broken_server(repository):
    servers = {"git": git(repository), "broken": {"command": "no-such-program"}}
    (repository / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    batch = [{"id": "a", "name": "git__git_status", "arguments": {"repo_path": str(repository)}}]
    done = toolsched(
        "run", "-", "--mcp", "mcp.json", "--json", input=json.dumps(batch), cwd=repository
    )
    assert done.returncode == 0, done.stderr
    assert "notes.txt" in json.loads(done.stdout)[0]["output"]
    assert "'broken' failed to start" in done.stderr

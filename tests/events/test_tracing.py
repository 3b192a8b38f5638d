"""Spans and the metric, with OpenTelemetry's own SDK.

A process can set its providers only once, so the scenes are played in one of their own.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.fixture(scope="module")
def seen(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    env = os.environ | {"PYTHONPATH": f"{ROOT}/tests/events/traced{os.pathsep}{ROOT}"}
    command = [sys.executable, "-m", "tests.events.scenes", folder]
    done = subprocess.run(command, env=env | {"SPANS": str(folder / "spans")}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    spans = [json.loads(line) for line in (folder / "spans").read_text().splitlines()]
    return spans, json.loads(done.stdout)


def under(seen, root):
    """Each span of a scene, by the names from the scene's span down to it."""
    found = {}

    def visit(span, path):
        for child in (each for each in seen[0] if each["parent_id"] == span["context"]["span_id"]):
            name = (*path, child["name"])
            assert name not in found or not child["name"].startswith("execute_tool")
            found[name] = child
            visit(child, name)

    visit(next(span for span in seen[0] if span["name"] == root), ())
    return found


@pytest.mark.parametrize("backend", ["inprocess", "prefect"])
def test_a_call_is_one_span_under_its_callers(seen, backend):
    spans = under(seen, backend)
    assert sorted(spans) == [
        ("execute_tool add",),
        ("execute_tool add", "its own work"),
        ("execute_tool fail",),
        ("execute_tool nonsuch",),
    ]
    added, failed = spans["execute_tool add",], spans["execute_tool fail",]
    expected = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "add"}
    assert added["attributes"].items() >= (expected | {"gen_ai.tool.call.id": "0"}).items()
    assert (added["kind"], added["status"]["status_code"]) == ("SpanKind.INTERNAL", "UNSET")
    assert ("prefect.task_run.id" in added["attributes"]) == (backend == "prefect")
    assert failed["attributes"]["toolsched.wait"] > 0
    assert (failed["attributes"]["error.type"], failed["status"]) == (
        "KeyError",
        {"status_code": "ERROR"},
    )
    assert "private" not in str(spans)


def test_one_trace_runs_through_a_program_and_the_gateway_to_an_upstream(seen):
    (path,) = (each for each in under(seen, "gateway") if each[-1] == "tools/call repeat")
    assert [name for name in path if not name.startswith("MCP send")] == [
        "execute_tool run_code",
        "execute_tool gate__up__repeat",
        "tools/call up__repeat",
        "execute_tool up__repeat",
        "tools/call repeat",
    ]
    assert under(seen, "gateway")[path[:2]]["attributes"]["mcp.method.name"] == "tools/call"


def test_under_a_framework_with_a_span_of_its_own_a_call_shows_once(seen):
    spans = under(seen, "framework").values()
    calls = [s for s in spans if s["attributes"].get("gen_ai.operation.name") == "execute_tool"]
    assert sorted(each["attributes"]["gen_ai.tool.name"] for each in calls) == ["add", "own"]
    assert all("toolsched.wait" in each["attributes"] for each in calls)


def test_durations_are_counted_by_tool_and_error(seen):
    (metric,) = seen[1]
    assert (metric["name"], metric["unit"]) == ("gen_ai.execute_tool.duration", "s")
    counts = {
        (point["attributes"]["gen_ai.tool.name"], point["attributes"].get("error.type")): point
        for point in metric["data"]["data_points"]
    }
    assert (counts["add", None]["count"], counts["fail", "KeyError"]["count"]) == (3, 2)

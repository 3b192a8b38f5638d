"""`toolsched run`, `plan` and `tools`, as a user types them."""

import json
import socket
from pathlib import Path

import pytest

from tests.support.programs import free_port, toolsched

SAVE = {"id": "b", "name": "save", "arguments": {"path": "out.txt", "text": {"$from": "a"}}}
BATCH = [{"id": "a", "name": "echo", "arguments": {"text": "café"}}, SAVE]


def command(name, document, *flags, tools="mine.py", **options):
    Path("batch.json").write_text(document if isinstance(document, str) else json.dumps(document))
    return toolsched(name, "batch.json", "--tools", tools, *flags, **options)


def test_json_is_the_results_alone_whatever_the_tools_print():
    done = command("run", {"calls": BATCH}, "--json")
    assert done.returncode == 0
    results = [(each["id"], each["status"], each["value"]) for each in json.loads(done.stdout)]
    assert results == [("a", "ok", "café"), ("b", "ok", 4)]
    assert "more noise" in done.stderr and Path("out.txt").read_text("utf-8") == "café"


def test_json_cannot_steer_a_terminal_and_loses_nothing(inprocess):
    text = "é\x9b2J\u202e\x7f"
    done = command("run", [{"id": "a", "name": "echo", "arguments": {"text": text}}], "--json")
    assert done.stdout.strip().isprintable() and json.loads(done.stdout)[0]["value"] == text


def test_the_table_keeps_output_as_text_and_links_the_run(api):
    text = "[bold]\x1b]0;title\x07:smile:"
    batch = [{"id": "a", "name": "echo", "arguments": {"text": text}}, {"id": "b", "name": "ecko"}]
    done = command("run", batch)
    assert done.returncode == 1
    assert r"[bold]\x1b]0;title\x07:smile:" in done.stdout and "\x1b" not in done.stdout
    assert "The nearest are: echo" in done.stdout
    assert api.flow_run(done.stdout.split("/")[-1])["state"]["message"] == "2 calls: 1 ok, 1 error"


def test_a_message_on_standard_input_gets_a_reply_and_a_stop_is_no_failure():
    blocks = [{"type": "tool_use", "id": name, "name": name} for name in ("finish", "echo")]
    message = json.dumps({"role": "assistant", "content": blocks})
    done = toolsched("run", "-", "--tools", "mine", "--reply", input=message)
    assert done.returncode == 0
    (reply,) = json.loads(done.stdout)
    assert [block["tool_use_id"] for block in reply["content"]] == ["finish", "echo"]


def test_a_fault_fails_the_command_and_an_item_for_the_host_is_named(inprocess):
    shell = {"type": "shell_call", "call_id": "sh1", "action": {"commands": ["ls"]}}
    cut = {"object": "response", "status": "incomplete", "output": [shell]}
    done = command("run", cut, "--json")
    assert (done.returncode, json.loads(done.stdout)) == (1, [])
    assert "did not end normally (cut: " in done.stderr
    assert "shell_call 'sh1' is left unanswered" in done.stderr


def test_plan_names_the_tool_that_run_uses(inprocess):
    Path("crm.py").write_text("def crm__find(): return 'crm'\ndef find(): return 'plain'")
    call = {"type": "function_call", "call_id": "a", "namespace": "crm", "name": "find"}
    message = {"object": "response", "output": [call | {"arguments": "{}"}]}
    (item,) = json.loads(command("plan", message, "--json", tools="crm.py").stdout)["items"]
    (result,) = json.loads(command("run", message, "--json", tools="crm.py").stdout)
    assert item["name"] == result["name"] == "crm__find"


def test_plan_names_the_resource_that_a_call_waits_for_and_runs_nothing(project):
    saves = [
        {"id": id_, "name": "save", "arguments": {"path": path, "text": ""}}
        for id_, path in [("one", "a.txt"), ("two", "b.txt"), ("three", "x/../a.txt")]
    ]
    no_server = {"TOOLSCHED_HOME": str(project / "home")}
    (line,) = [s for s in command("plan", saves, env=no_server).stdout.splitlines() if "(for" in s]
    assert line.startswith("three") and "one (for " in line and "/a.txt)" in line
    assert "by its claims" in line
    items = json.loads(command("plan", saves, "--json", env=no_server).stdout)["items"]
    assert [item["waits_for"] for item in items] == [[], [], ["one"]]
    assert command("plan", saves, "--mermaid", env=no_server).stdout.count("-->") == 1
    assert sorted(each.name for each in project.glob("[!_]*")) == ["batch.json", "mine.py"]


def test_tools_lists_whether_each_may_overlap():
    listed = json.loads(toolsched("tools", "--tools", "mine.py", "--json").stdout)
    assert {each["name"]: each["can_run_parallel"] for each in listed} == {
        "echo": True,
        "save": False,
        "finish": False,
        "read_spill": True,
    }


def assert_refused(done, words):
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1, done.stderr
    assert words in done.stderr
    assert not Path("out.txt").exists()


@pytest.mark.parametrize(
    ("document", "flags", "words"),
    [
        ('[{"id": "a",', [], "batch.json is not valid JSON"),
        ([SAVE], [], "'a', but no call has that id"),
        (BATCH, ["--tools", "absent"], "cannot import tools from 'absent'"),
        (BATCH, ["--reply"], "use --json"),
        (BATCH, ["--max-concurrency", "many"], "--max-concurrency"),
        (BATCH, ["--scope", "a b"], "a scope is"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(document, flags, words):
    assert_refused(command("run", document, *flags), words)


@pytest.mark.parametrize("source", ["def f(:", "import absent", "raise SystemExit(0)"])
def test_a_tools_module_that_cannot_be_imported_is_named(source):
    Path("broken.py").write_text(source)
    assert_refused(command("run", BATCH, tools="broken.py"), "cannot import tools from 'broken.py'")


def test_a_server_that_refuses_or_never_answers_is_named_and_stops_no_call_without_a_lease():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in (free_port(), silent.getsockname()[1]):
            url = f"http://127.0.0.1:{port}/api"
            done = command("run", BATCH, env={"PREFECT_API_URL": url, "TOOLSCHED_LEASES": "false"})
            assert done.stderr.count("will be sent later") == 1 and url in done.stderr
            assert "skipped" not in done.stdout and " ok " in done.stdout


def test_without_autostart_a_missing_server_is_an_error(project):
    env = {"TOOLSCHED_HOME": str(project / "home"), "TOOLSCHED_AUTOSTART": "false"}
    assert_refused(command("run", BATCH, env=env), "autostart is off")

"""The ways in that the README gives: the demo, a wheel and a git URL, beside other packages."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.mcp_servers import unruly
from tests.support.programs import ROOT, require

UV = [sys.executable, "-m", "uv"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def resolved(*requirements):
    """The versions that a fresh install would take."""
    command = ["pip", "compile", "-", "--python", sys.executable, "--no-header", "--no-annotate"]
    return set(run(*UV, *command, input="\n".join(map(str, requirements))).split())


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The URLs of this checkout as a wheel and as a git repository."""
    copy = tmp_path_factory.mktemp("copy")
    shutil.copytree(ROOT / "toolsched", copy / "toolsched")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = [require("git", "git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        run(*git, *step, cwd=copy)
    run(*UV, "build", "--wheel", "--python", sys.executable, "--no-build-isolation", cwd=copy)
    (wheel,) = copy.glob("dist/*.whl")
    return {"wheel": wheel.as_uri(), "git": f"git+{copy.as_uri()}"}


def test_the_demo_loses_edits_only_in_the_plain_loop_and_links_a_run_with_a_spill(api):
    shown = run(sys.executable, ROOT / "examples" / "demo.py")
    assert re.findall(r"10 edits reported, (\d+) lost", shown) == ["9", "0"]
    (run_id,) = re.findall(r"/flow-run/([\w-]+)", shown)
    calls = api.task_runs(run_id, 12)
    assert [each["id"] for each in calls["edit toolu_03"]["task_inputs"]["wait_for"]] == [
        calls["edit toolu_02"]["id"]
    ]
    spilled = calls["grep toolu_01"]["id"]
    assert {each["task_run_id"] for each in api.artifacts(run_id)} == {spilled, None}


@pytest.mark.parametrize(
    "other", ["boto3", "crewai", "openai-agents", "langchain", "llama-index-core"]
)
def test_it_moves_nothing_that_prefect_would_not(packages, other):
    assert resolved("prefect<3.10", other) - resolved(packages["wheel"], other) == set()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_bare_and_with_all_extras(packages, source, inprocess, tmp_path):
    venv = tmp_path / "venv"
    (tmp_path / "mine.py").write_text("import toolsched\ndef where(): return toolsched.__file__")
    (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": {"s": unruly()}}))
    (tmp_path / "batch.json").write_text('[{"id": "a", "name": "where"}]')
    batch = ["run", "batch.json", "--tools", "mine.py", "--json"]

    def install(requirement):
        run(*UV, "pip", "install", "--python", venv, f"{requirement} @ {packages[source]}")

    def toolsched(*arguments, **variables):
        command, env = [venv / "bin" / "toolsched", *arguments], os.environ | variables
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    def advised(*arguments, **variables):
        """The packages that a command says to install."""
        done = toolsched(*arguments, **variables, COLUMNS="500")
        assert done.returncode == 2, done.stderr
        return " ".join(shlex.split(done.stderr.partition("pip install")[2]))

    run(*UV, "venv", "--python", sys.executable, venv)
    install("toolsched")
    (result,) = json.loads(toolsched(*batch).stdout)
    assert result["value"].startswith(str(venv))
    assert list(venv.glob("lib/*/site-packages/toolsched/py.typed"))
    assert "pydantic-monty" in advised(*batch, "--code-mode")
    for command in ([*batch, "--mcp", "servers.json"], ["serve"], ["login", "s"]):
        assert "mcp<3" in advised(*command)
    assert "s3fs" in advised(*batch, TOOLSCHED_SPILL__URL="s3://bucket")

    install("toolsched[all]")
    program = {"code": "[await where(), await s__count()]"}
    (tmp_path / "batch.json").write_text(
        json.dumps([{"id": "a", "name": "run_code", "arguments": program}])
    )
    (again,) = json.loads(toolsched(*batch, "--code-mode", "--mcp", "servers.json").stdout)
    assert again["value"] == [result["value"], "1"]
    run(venv / "bin" / "python", "-c", "import s3fs")

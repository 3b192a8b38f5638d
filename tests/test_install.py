"""The ways in that the README gives: the demo, a wheel, and a git URL."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.programs import ROOT, require


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_links_a_run_with_its_calls_and_a_spill(api):
    shown = run(sys.executable, ROOT / "examples" / "demo.py")
    run_id = shown.split("/")[-1].strip()
    assert "7 calls: 6 ok, 1 error" in shown
    spilled = api.task_runs(run_id, 7)["grep toolu_07"]["id"]
    assert {each["task_run_id"] for each in api.artifacts(run_id)} == {spilled, None}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_batch(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "toolsched", copy / "toolsched")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    uv, here = [sys.executable, "-m", "uv"], ["--offline", "--no-build-isolation", "--no-cache"]
    if source == "wheel":
        run(*uv, "build", "--wheel", "--python", sys.executable, *here, cwd=copy)
        (package,) = copy.glob("dist/*.whl")
    else:
        git = [require("git", "git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "--message", "Test"]):
            run(*git, *step, cwd=copy)
        package = f"git+{copy.as_uri()}"
    # The dependencies are this environment's, which saves minutes.
    into = ["--python", sys.executable, "--target", site, "--no-deps"]
    run(*uv, "pip", "install", *into, *here, package)

    (tmp_path / "mine.py").write_text("import toolsched\ndef where(): return toolsched.__file__")
    (tmp_path / "batch.json").write_text('[{"id": "a", "name": "where"}]')
    command = [site / "bin" / "toolsched", "run", "batch.json", "--tools", "mine.py", "--json"]
    (result,) = json.loads(run(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}))
    assert result["value"] == str(site / "toolsched" / "__init__.py")
    assert (site / "toolsched" / "py.typed").exists()

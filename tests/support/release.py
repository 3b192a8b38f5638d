"""The released versions, unpacked from the repository's history."""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support.programs import ROOT, require

RELEASES = {"0.1.0": "5183943", "0.2.0": "d622b39"}
CODE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# The code of any other page needs no server.
ON_PREFECT = (
    "README.md",
    "docs/approvals.md",
    "docs/flows.md",
    "docs/guide.md",
    "docs/prefect.md",
    "docs/services.md",
)


def unpack(version, folder):
    git, commit = require("git", "git"), RELEASES[version]
    archive = subprocess.run([git, "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def run_script(code, cwd, env=None):
    """What a script prints. With a release's folder as PYTHONPATH, it imports that release."""
    (cwd / "script.py").write_text(code, "utf-8")
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_page(root, page, cwd, env=None):
    """Run the code blocks of a page of the docs as one script."""
    shutil.copytree(root / "examples", cwd / "examples")
    blocks = CODE.findall((root / page).read_text("utf-8"))
    assert blocks
    backend = "prefect" if page in ON_PREFECT else "inprocess"
    return run_script("\n".join(blocks), cwd, {"TOOLSCHED_BACKEND": backend} | (env or {}))

"""Runs message.json on a scratch copy of toolsched's own source."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

with tempfile.TemporaryDirectory() as scratch:
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(HERE.parent / "toolsched", Path(scratch, "toolsched"), ignore=ignore)
    # -P keeps Python from importing the copy that is being edited.
    command = [sys.executable, "-P", "-m", "toolsched", "run", HERE / "message.json"]
    done = subprocess.run([*command, "--tools", HERE / "file_tools.py"], cwd=scratch)

# One call of the message fails on purpose, for which the command exits with 1.
sys.exit(0 if done.returncode == 1 else done.returncode or 1)

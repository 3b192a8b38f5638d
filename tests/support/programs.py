"""Runs the command line, and finds the system programs that some tests need."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLSCHED = [sys.executable, "-m", "toolsched"]


def toolsched(*arguments, env=None, **options):
    """Run the command to its end. `env` adds to this process's environment."""
    return subprocess.run(
        [*TOOLSCHED, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"COLUMNS": "200"} | (env or {}),
        **options,
    )


def require(program, package):
    """The path of a program. Without it the test is skipped, or in CI fails."""
    if path := shutil.which(program):
        return path
    report = pytest.fail if os.environ.get("CI") else pytest.skip
    return report(f"needs {program}, from {package}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]

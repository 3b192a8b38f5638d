import pytest

TOOLS = """
import subprocess
from pathlib import Path

from toolsched import paths, tool

@tool(read_only=True)
def echo(text: str) -> str:
    return text

@tool(writes=paths("path"))
def save(path: str, text: str) -> int:
    print("noise")
    subprocess.run(["echo", "more noise"])
    return Path(path).write_text(text, "utf-8")

@tool(stop_after=True)
def finish() -> None:
    pass
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current folder: a user's own, with their tools in `mine.py`."""
    (tmp_path / "mine.py").write_text(TOOLS)
    monkeypatch.chdir(tmp_path)
    return tmp_path

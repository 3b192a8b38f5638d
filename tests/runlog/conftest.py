import shutil
from pathlib import Path

import pytest


@pytest.fixture
def old_home(tmp_path):
    """A copy of `v1`: a home that version 1 of the formats wrote, on another machine."""
    return shutil.copytree(Path(__file__).parent / "v1", tmp_path / "home")


@pytest.fixture
def old_log(old_home):
    (log,) = old_home.glob("runs/*.jsonl")
    return log

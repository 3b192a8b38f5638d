import threading

import pytest

from tests.support.s3 import moto_server
from toolsched import SpillPolicy
from toolsched.turns import turn


@pytest.fixture(scope="session")
def s3():
    with moto_server() as server:
        yield server


@pytest.fixture
def local(tmp_path):
    return SpillPolicy(url=str(tmp_path / "store"))


@pytest.fixture
def has_looked(monkeypatch):
    """Set once a second delivery has found the turn owned."""
    looked, is_gone = threading.Event(), turn.is_gone
    monkeypatch.setattr(turn, "is_gone", lambda *about: is_gone(*about) or looked.set())
    return looked

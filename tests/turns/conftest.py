import pytest

from tests.support.s3 import moto_server
from toolsched import SpillPolicy


@pytest.fixture(scope="session")
def s3():
    with moto_server() as server:
        yield server


@pytest.fixture
def local(tmp_path):
    return SpillPolicy(url=str(tmp_path / "store"))

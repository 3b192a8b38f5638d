import pytest

from tests.support.release import RELEASES, unpack


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """The folder of each released version."""
    return {version: unpack(version, tmp_path_factory.mktemp(version)) for version in RELEASES}

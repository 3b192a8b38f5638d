from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from tests.support.s3 import unreliable
from tests.support.waiting import eventually


@dataclass(frozen=True)
class _Server:
    endpoint: str


class Wire:
    """What passes between this process and the server. `meddle` is as for `unreliable`."""

    def __init__(self):
        self.paths = []
        self.meddle = lambda path, forward: forward()

    def count(self, ending):
        return sum(path.endswith(ending) for path in self.paths)

    def relay(self, method, path, forward):
        self.paths.append(path)
        return self.meddle(path, partial(_past_clashes, forward))


def _past_clashes(forward):
    """SQLite refuses a write that races another test's. A client's second try would be counted."""
    return eventually(lambda: (reply := forward())[0] != HTTPStatus.SERVICE_UNAVAILABLE and reply)


@pytest.fixture
def wire(api):
    wire = Wire()
    with (
        unreliable(_Server(api.api_url.removesuffix("/api")), wire.relay) as proxy,
        temporary_settings({PREFECT_API_URL: f"{proxy.endpoint}/api"}),
    ):
        yield wire

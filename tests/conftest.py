"""The tests share one real local Prefect server, which starts on first use.

Each test has a scope of its own. Set TOOLSCHED_TEST_HOME to keep the server between test runs.
"""

import gc
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import machine
from tests.support.prefect_api import Api, Backend

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_NOT_ABOUT_PREFECT = "code_mode events formats mcp_servers runlog spill streaming tools turns"


def pytest_addoption(parser):
    parser.addoption("--no-server", action="store_true", help="only what can run in process")


def pytest_collection_modifyitems(config, items):
    def needs_a_server(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return "api" in item.fixturenames or chosen.get("backend", "inprocess") != "inprocess"

    if config.getoption("no_server"):
        config.hook.pytest_deselected(items=list(filter(needs_a_server, items)))
        items[:] = [item for item in items if not needs_a_server(item)]


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return  # an xdist worker inherits the environment
    kept = os.environ.get("TOOLSCHED_TEST_HOME")
    for name in list(os.environ):
        if name.startswith(("PREFECT_", "TOOLSCHED_", "AWS_")):
            del os.environ[name]
    home = Path(kept or tempfile.mkdtemp(prefix="toolsched-"))
    os.environ.update(
        TOOLSCHED_HOME=str(home),
        PREFECT_HOME=str(home / "client"),
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        DO_NOT_TRACK="1",
        LANGSMITH_TRACING="false",
        OPENAI_AGENTS_DISABLE_TRACING="1",
        PYDANTIC_AI_NO_BANNER="1",
        PYDANTIC_AI_NO_VERSION_CHECK="1",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    # As `toolsched up` tells a user to: for Prefect's own clients, and for proxies and other homes.
    from tests.support.logs import add_decoy
    from toolsched.localserver import control, credentials

    token = credentials.read_or_create(home)
    os.environ["PREFECT_API_AUTH_STRING"] = credentials.auth_string(token)
    add_decoy(home)

    def clean_up():
        control.stop(home)
        shutil.rmtree(home, ignore_errors=True)

    if not kept:
        config.add_cleanup(clean_up)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # first, so that no test's timeout counts the wait
def pytest_runtest_protocol():
    with machine.shared():
        return (yield)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of the SDKs that tests import


@pytest.fixture(autouse=True)
def _no_needless_server(request):
    """In those folders a test runs in process, unless it looks at the server."""
    is_about_prefect = request.path.parent.name not in _NOT_ABOUT_PREFECT.split()
    is_about_prefect &= not request.config.getoption("no_server")
    if not is_about_prefect and {"api", "backend"}.isdisjoint(request.fixturenames):
        request.getfixturevalue("inprocess")


@pytest.fixture(autouse=True)
def _forms_are_not_followed(monkeypatch):
    """As if the asking process had gone. Its requests would turn up in later tests."""
    monkeypatch.setattr("toolsched.turns.open_forms._MOST", 0)


@pytest.fixture(autouse=True)
def _other_servers_are_forgotten(home):
    """Or each later `close` would wait for the records of a test's own server, which has gone."""
    yield
    if servers := getattr(sys.modules.get("toolsched.backends.prefect.server"), "_servers", None):
        from toolsched.localserver import control

        for key in [key for key in servers if not control.is_at(home, key[0])]:
            servers.pop(key).outbox.stop().result()


@pytest.fixture(autouse=True)
def scope(monkeypatch):
    """The default scope of the test's schedulers and commands."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    monkeypatch.setenv("TOOLSCHED_SCOPE", name)
    return name


@pytest.fixture(scope="session")
def home():
    return Path(os.environ["TOOLSCHED_HOME"])


@pytest.fixture(scope="session")
def api(home):
    """The local server's REST API."""
    from toolsched.localserver import control
    from toolsched.settings import load_settings

    with Api(control.ensure(load_settings(home=home)).api_url) as client:
        yield client


@pytest.fixture(params=["inprocess", "unleased", "leased"])
def backend(request, monkeypatch, scope):
    """Runs the test on each back end."""
    is_recorded, is_leased = request.param != "inprocess", request.param == "leased"
    monkeypatch.setenv("TOOLSCHED_BACKEND", "prefect" if is_recorded else "inprocess")
    monkeypatch.setenv("TOOLSCHED_LEASES", str(is_leased))
    return Backend(request.getfixturevalue("api") if is_recorded else None, scope, is_leased)


@pytest.fixture
def inprocess(monkeypatch):
    """For a test of something that no back end has a part in."""
    monkeypatch.setenv("TOOLSCHED_BACKEND", "inprocess")

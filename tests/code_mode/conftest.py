import pytest

from tests.support.batches import calls
from toolsched import CodeLimits, Scheduler


@pytest.fixture
def coding():
    """Makes a scheduler in code mode. `limits` are the fields of `CodeLimits`."""

    def make(*tools, limits=None, **options):
        return Scheduler(tools, code_mode=True, code_limits=CodeLimits(**limits or {}), **options)

    return make


@pytest.fixture
def program():
    """Makes a batch of one program, and of any calls that follow it."""
    return lambda code, *later: calls(("run_code", {"code": code}), *later)

"""A framework's tool can go straight to a scheduler."""

from typing import Annotated

import pydantic_ai
import pytest
from langchain_core.tools import tool as langchain_tool
from langgraph.prebuilt import InjectedState, ToolRuntime

from tests.support.batches import calls, statuses, values
from toolsched import ConfigError, Scheduler, tool


def double(n: int = 1) -> int:
    """Twice n."""
    return 2 * n


async def halve(n: int) -> int:
    """Half of n."""
    return n // 2


@pytest.mark.parametrize("theirs", [pydantic_ai.Tool, langchain_tool])
def test_it_keeps_its_name_description_and_checks_and_takes_hints(theirs):
    scheduler = Scheduler([theirs(double), tool(theirs(halve), read_only=True)], scope=None)
    batch = calls("double", ("halve", {"n": 8}), ("double", {"n": "many"}))
    *ran, wrong = scheduler.execute(batch)
    assert values(ran) == [2, 4] and statuses([wrong]) == ["error"]
    assert scheduler.tools[0].description == "Twice n."
    assert [each.can_run_parallel for each in scheduler.schedule(batch).items[:2]] == [False, True]


def test_a_langchain_tool_that_returns_directly_ends_the_turn():
    assert tool(langchain_tool(return_direct=True)(double)).stop_after


def test_one_that_needs_its_agent_is_refused():
    def with_deps(ctx: pydantic_ai.RunContext[str]): ...

    def with_state(state: Annotated[dict, InjectedState]):
        """Read the state."""

    def with_runtime(runtime: ToolRuntime):
        """Read the runtime."""

    guarded = pydantic_ai.Tool(double, requires_approval=True)
    injected = map(langchain_tool, [with_state, with_runtime])
    for each in (with_deps, pydantic_ai.Tool(with_deps), guarded, *injected):
        with pytest.raises(ConfigError, match="with the agent"):
            Scheduler([each])

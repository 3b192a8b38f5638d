"""Hints by argument and rates, as a tool declares them and as the plan shows them."""

import pytest

from tests.support.batches import calls
from toolsched import Call, ConfigError, Hints, Scheduler, Tool, tool
from toolsched.tools.rates import per_second


def of_flag(arguments):
    return {True: Hints(read_only=True), False: Hints(read_only=False)}[arguments["dry"]]


def sync(dry: bool | None = True):
    pass


def reasons(made, *arguments):
    plan = Scheduler([made]).schedule(calls(*(("sync", each) for each in arguments)))
    return [item.reason for item in plan.items]


def test_the_function_gets_checked_arguments_and_the_plan_gives_its_reason():
    assert reasons(Tool(fn=sync, hints=of_flag), {}, {"dry": "no"}, {"dry": {"$literal": 1}}) == [
        "read-only, by its arguments",
        "not read-only, by its arguments",
        "read-only, by its arguments",
    ]


def test_the_declared_hints_stand_if_it_raises_or_the_arguments_are_bad_or_refer():
    made = tool(sync, hints=of_flag, destructive=True)
    found = reasons(made, {}, {"dry": None}, {"dry": "perhaps"}, {"dry": {"$from": "0"}})
    assert found == ["read-only, by its arguments"] + ["destructive"] * 3


def test_hints_that_are_given_later_come_first():
    made = tool(sync, hints=of_flag)
    assert reasons(tool(made, timeout=1), {}) == ["read-only, by its arguments"]
    assert reasons(tool(made, read_only=False), {}) == ["not read-only"]
    call = Call(id="a", name="sync", hints=Hints(destructive=True))
    assert not Scheduler([made]).schedule([call]).items[0].can_run_parallel


def test_an_async_hints_function_is_refused():
    async def hints(arguments):
        pass

    with pytest.raises(ConfigError, match="must not be async"):
        tool(sync, hints=hints)


def test_a_rate_is_read_with_its_unit():
    assert list(map(per_second, ["5/s", " 30 / MIN ", "1800/h", "0.5/s"])) == [5, 0.5, 0.5, 0.5]


@pytest.mark.parametrize("rate", ["", "5", "0/s", "-1/s", "5/day", "nan/s", "inf/s", "1,5/s", 5])
def test_a_bad_rate_is_refused_when_the_tool_is_defined(rate):
    with pytest.raises(ConfigError, match=r"tool 'sync': rate must be .* '5/s'"):
        tool(sync, rate=rate)
    with pytest.raises(ConfigError, match="rate"):
        Scheduler([], mcp_overrides={"s": {"tools": {"t": {"rate": rate}}}})

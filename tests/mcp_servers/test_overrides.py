"""Hints and claims from `mcp_overrides`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.batches import calls, statuses
from tests.support.mcp_servers import overlapping, unruly
from tests.support.programs import toolsched
from tests.support.waiting import eventually
from toolsched import Call, ConfigError, Hints, Scheduler, Tool
from toolsched.core.hints import decide, is_repeatable
from toolsched.mcp.overrides import ToolOverride


def overridden(**overrides):
    return Scheduler([], mcp={"s": unruly()}, mcp_overrides={"s": overrides})


def waits(scheduler, *specs):
    batch = calls(*((f"s__{name}", {"path": str(path)}) for name, path in specs))
    return [item.waits_for for item in scheduler.schedule(batch).items]


@pytest.mark.parametrize(
    ("annotations", "local", "overlaps", "repeats"),
    [
        ({}, {}, False, False),
        ({"readOnlyHint": True}, {}, True, True),
        ({"idempotentHint": True}, {}, False, True),
        (
            {"readOnlyHint": False, "destructiveHint": False, "idempotentHint": True},
            {},
            False,
            True,
        ),
        ({"readOnlyHint": True, "destructiveHint": True}, {}, True, True),
        ({"readOnlyHint": False, "destructiveHint": True}, {"read_only": True}, True, True),
        ({"readOnlyHint": True, "destructiveHint": True}, {"read_only": False}, False, False),
        ({"readOnlyHint": True, "idempotentHint": True}, {"read_only": False}, False, False),
        ({"readOnlyHint": True}, {"destructive": True}, False, False),
        ({}, {"read_only": True}, True, True),
    ],
)
def test_idempotent_means_safe_to_repeat_and_only_readers_overlap(
    annotations, local, overlaps, repeats
):
    hints = ToolOverride(**local).hints(annotations)
    assert (decide(hints).parallel, is_repeatable(hints)) == (overlaps, repeats)


def test_a_tool_marked_read_only_that_writes_runs_alone_once_overridden():
    with overridden(tools={"watch": {"read_only": False}}) as scheduler:
        plan = scheduler.schedule(calls("s__about", "s__about", "s__watch", "s__watch", "s__about"))
    assert plan.groups == [["0", "1"], ["2"], ["3"], ["4"]]


def test_a_distrusted_server_has_only_the_hints_given_locally():
    with overridden(trust_hints=False, tools={"history": {"read_only": True}}) as scheduler:
        assert [name for name, overlaps in overlapping(scheduler).items() if overlaps] == [
            "history"
        ]
        assert {tool.name: tool.hints for tool in scheduler.tools}["s__about"] == Hints()


def test_claims_follow_folders_and_symlinks(tmp_path):
    (tmp_path / "link").symlink_to("src")
    tools = {"write": {"writes": ["path"]}, "watch": {"reads": ["path"]}}
    with overridden(root=tmp_path, tools=tools) as scheduler:
        found = waits(
            scheduler, ("write", "src/a"), ("write", "b"), ("watch", "link"), ("watch", "src/../b")
        )
    assert found == [[], [], ["0"], ["1"]]


def test_without_a_root_a_relative_path_claims_nothing_and_runs_alone(tmp_path):
    with overridden(tools={"write": {"writes": "path"}}) as scheduler:
        found = waits(scheduler, *(("write", p) for p in (tmp_path / "a", tmp_path / "b", "a")))
    assert found == [[], [], ["0", "1"]]


def confined():
    """The servers `crm` and `twin` touch only the resource "crm". `other` declares nothing."""
    crm = {"resource": "crm", "tools": {"write": {"destructive": True}}}
    return Scheduler(
        [
            Tool(fn=lambda: None, name="local"),
            Tool(fn=lambda: None, name="own", writes=lambda: "crm"),
        ],
        mcp={name: unruly() for name in ("crm", "twin", "other")},
        mcp_overrides={"crm": crm, "twin": {"resource": "crm"}},
    )


def test_a_server_with_a_resource_waits_only_for_what_may_touch_that():
    with confined() as scheduler:

        def last_waits(*names):
            return scheduler.schedule(calls(*names)).items[-1].waits_for

        for apart in ("other__write", "other__about"):
            assert last_waits(apart, "crm__write") == last_waits("crm__write", apart) == []
        for near in ("crm__about", "twin__count", "local", "own"):
            assert last_waits(near, "crm__write") == last_waits("crm__write", near) == ["0"]
        assert last_waits("crm__about", "twin__about") == []
        assert last_waits("local", "other__write", "crm__write", "local") == ["1", "2"]
        stop = Call(id="stop", name="crm__count", stop_after=True)
        assert scheduler.schedule([stop, *calls("other__about")]).items[1].waits_for == ["stop"]


@pytest.mark.parametrize("is_one_batch", [True, False])
def test_its_write_runs_while_another_servers_does(backend, tmp_path, is_one_batch):
    flags = {name: tmp_path / name for name in ("other", "crm")}
    writes = [(f"{name}__write", {"path": str(flag)}) for name, flag in flags.items()]
    with ThreadPoolExecutor() as pool, confined() as scheduler:
        batches = [calls(*writes)] if is_one_batch else map(calls, writes)
        running = [pool.submit(scheduler.execute, batch) for batch in batches]
        eventually(lambda: all(flag.exists() for flag in flags.values()))
        for flag in flags.values():
            flag.unlink()
        assert statuses(result for each in running for result in each.result()) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"s": {"resource": ""}}, "s.resource"),
        ({"t": {}}, "names t, which the MCP config does not have"),
        ({"s": {"tools": {"wrte": {}}}}, "tools.wrte: there is no such tool. The server has count"),
        ({"s": {"tools": {"write": {"writes": "file"}}}}, "no argument 'file' .* It has path"),
        ({"s": {"tools": {"write": {"readonly": True}}}}, "write.readonly"),
        (
            {"s": {"tools": {"write": {"writes": "path", "destructive": True}}}},
            "destructive = false",
        ),
    ],
)
def test_a_mistaken_override_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        Scheduler([], mcp={"s": unruly()}, mcp_overrides=overrides)


def test_toolsched_tools_lists_hints_after_the_overrides_of_the_settings_file(tmp_path):
    servers = {"s": unruly(), "off": {"disabled": True}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    (tmp_path / "toolsched.toml").write_text(
        'mcp = "mcp.json"\n'
        "mcp_overrides.s.tools.watch.read_only = false\n"
        "mcp_overrides.off.trust_hints = false\n"
    )
    done = toolsched("tools", "--json", cwd=tmp_path)
    rows = {row["name"]: row for row in json.loads(done.stdout)}
    assert rows["s__about"]["can_run_parallel"]
    assert not rows["s__watch"]["can_run_parallel"]
    assert rows["s__watch"]["hints"]["read_only"] is False


@pytest.mark.parametrize(("prefix", "name"), [("mine", "mine__count"), ("", "count")])
def test_a_prefix_replaces_the_name_of_the_server(prefix, name):
    with overridden(prefix=prefix) as scheduler:
        assert name in [tool.name for tool in scheduler.tools]

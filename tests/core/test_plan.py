import subprocess
import sys

import pytest

from toolsched import Call, ConfigError, Hints, PlanError, Scheduler, paths, tool


@tool(read_only=True)
def r(x=None): ...


def w(): ...


@tool(writes=paths("path"))
def edit(path): ...


@tool(read_only=True, reads=paths("path"))
def look(path="."): ...


def plan(*calls, **options):
    return Scheduler([r, w, edit, look], **options).schedule(calls)


def named(*ids, **depends_on):
    return [Call(id=id_, name=id_[0], depends_on=depends_on.get(id_, [])) for id_ in ids]


def waits(*calls):
    return {item.id: item.waits_for for item in plan(*calls).items}


def on(name, **files):
    return [Call(id=id_, name=name, arguments={"path": str(path)}) for id_, path in files.items()]


@pytest.mark.parametrize(
    ("hints", "stop_after", "listed", "parallel"),
    [
        (Hints(read_only=True, idempotent=True), True, True, False),
        (Hints(read_only=True, idempotent=True, destructive=True), False, True, False),
        (Hints(idempotent=True, read_only=False), False, False, True),
        (Hints(idempotent=False, read_only=True), False, True, False),
        (Hints(read_only=True, destructive=False), False, False, True),
        (Hints(read_only=False), False, True, False),
        (Hints(destructive=False), False, True, True),
        (Hints(destructive=False, repeatable=True), False, False, False),
    ],
)
def test_the_first_rule_that_applies_decides(hints, stop_after, listed, parallel):
    call = Call(id="a", name="w", hints=hints, stop_after=stop_after)
    (item,) = plan(call, read_only_tools={"w"} if listed else set()).items
    assert item.can_run_parallel is parallel
    assert item.reason


def test_a_calls_hints_override_its_tools_field_by_field():
    items = plan(
        Call(id="a", name="r", hints=Hints(repeatable=False)),
        Call(id="b", name="r", hints=Hints(read_only=False)),
    ).items
    assert [item.can_run_parallel for item in items] == [True, False]


def test_a_nameless_or_unknown_call_is_exclusive():
    items = plan(Call(id="a"), Call(id="b", name="nope"), read_only_tools={""}).items
    assert not any(item.can_run_parallel for item in items)


def test_an_exclusive_call_splits_the_groups():
    calls = named("r1", "w", "r2", "r3")
    assert plan(*calls).groups == [["r1"], ["w"], ["r2", "r3"]]
    assert waits(*calls) == {"r1": [], "w": ["r1"], "r2": ["w"], "r3": ["w"]}


@pytest.mark.parametrize(("cap", "sizes"), [(4, [4, 4, 4, 3]), (0, [10, 5]), (-3, [10, 5])])
def test_groups_keep_to_the_cap(cap, sizes):
    groups = plan(*named(*(f"r{i}" for i in range(15))), max_concurrency=cap).groups
    assert [len(group) for group in groups] == sizes


def test_groups_are_layered_by_dependency_depth_and_items_keep_input_order():
    planned = plan(*named("r1", "r2", "r3", "r4", r1=["r3"], r4=["r1"]))
    assert planned.groups == [["r2", "r3"], ["r1"], ["r4"]]
    assert [item.id for item in planned.items] == ["r1", "r2", "r3", "r4"]


def test_a_reference_at_any_depth_is_a_dependency_and_a_literal_is_not():
    deep = Call(id="b", name="r", arguments={"x": [{"y": {"$from": "a"}}]})
    literal = Call(id="c", name="r", arguments={"x": {"$literal": {"$from": "nope"}}})
    assert waits(deep, literal, Call(id="a", name="r")) == {"b": ["a"], "c": [], "a": []}


def nested(depth):
    return {"x": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([{"id": ""}], "call 1: the id is empty"),
        ([{"id": "a"}, {"id": "b"}, {"id": "a"}], "calls 1, 3 share the id 'a'"),
        ([{"id": "a", "depends_on": ["z"]}], "call 'a': it depends on 'z'"),
        ([{"id": "a", "arguments": {"x": {"$from": "z"}}}], "call 'a': it depends on 'z'"),
        ([{"id": "a", "arguments": {"x": {"$from": "a", "pth": "y"}}}], "a reference is"),
        ([{"id": "a", "depends_on": ["a"]}], "'a' -> 'a'"),
        ([{"id": "a", "depends_on": ["b"]}, {"id": "b", "depends_on": ["a"]}], "'a' -> 'b' -> 'a'"),
        ([{"id": "a", "arguments": nested(101)}], "more than 100 deep"),
        ([{"id": "a", "args": {}}], "call 1 is malformed: args"),
        (["read"], "call 1 is malformed"),
        ({"calls": []}, "a list of calls"),
    ],
)
def test_a_bad_graph_is_refused_by_name_before_anything_runs(calls, words):
    scheduler = Scheduler([w])
    for method in (scheduler.schedule, scheduler.execute):
        with pytest.raises(PlanError, match=words):
            method(calls)


def test_the_stated_limits_are_exact():
    assert plan(Call(id="a", name="r", arguments=nested(99))).groups == [["a"]]
    with pytest.raises(PlanError, match="at most 100,000"):
        Scheduler([]).schedule([Call(id="a")] * 100_001)


def test_a_long_chain_in_reverse_is_planned_without_recursion():
    calls = [Call(id=str(i), name="r", depends_on=[str(i + 1)]) for i in range(5000)]
    assert len(plan(*calls, Call(id="5000", name="r")).groups) == 5001


def test_writes_wait_only_for_what_touches_their_files(tmp_path):
    calls = on("edit", a=tmp_path / "a", b=tmp_path / "b", a2=tmp_path / "a")
    calls += on("look", b2=tmp_path / "b", elsewhere=tmp_path / "c", folder=tmp_path)
    assert waits(*calls) == {
        "a": [],
        "b": [],
        "a2": ["a"],
        "b2": ["b"],
        "elsewhere": [],
        "folder": ["a", "b", "a2"],
    }
    assert plan(*calls).items[2].resources == {"a": str(tmp_path.resolve() / "a")}


def test_every_spelling_of_a_path_is_one_resource(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "f")
    calls = on("edit", a="f", b=tmp_path / "f", c="sub/../f", d="link", e="./f/", sibling="f2")
    assert waits(*calls) == {"a": [], "b": ["a"], "c": ["b"], "d": ["c"], "e": ["d"], "sibling": []}


def test_a_path_through_a_symlink_waits_for_the_links_folder_and_for_its_target(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "link").symlink_to(tmp_path / "out")
    calls = on("edit", sub=tmp_path / "sub", out=tmp_path / "out", via=tmp_path / "sub/link/f")
    assert waits(*calls) == {"sub": [], "out": [], "via": ["sub", "out"]}


def test_calls_without_claims_touch_everything():
    unclaimed = [
        Call(id="r", name="r"),
        Call(id="bad", name="edit", arguments={"path": 7}),
        Call(id="ref", name="edit", arguments={"path": {"$from": "a"}}),
        Call(id="stop", name="edit", arguments={"path": "z"}, stop_after=True),
        Call(id="boom", name="edit", arguments={"path": "z"}, hints=Hints(destructive=True)),
    ]
    for call in unclaimed:
        found = waits(*on("edit", a="a"), call, *on("edit", b="b"))
        assert (found[call.id], found["b"]) == (["a"], [call.id])


@pytest.mark.parametrize(
    "claim",
    [lambda arguments: [arguments["table"]], lambda table: table, lambda table, **_: {table}],
)
def test_a_claim_function_takes_the_arguments_as_a_dict_or_by_name(claim):
    @tool(writes=claim)
    def insert(row: int, table: str = "users"): ...

    arguments = [{"row": 1}, {"row": 2, "table": "teams"}, {"row": 3, "table": "users"}]
    calls = [Call(id=str(i), name="insert", arguments=each) for i, each in enumerate(arguments)]
    assert [item.waits_for for item in Scheduler([insert]).schedule(calls).items] == [[], [], ["0"]]


@pytest.mark.parametrize("option", ["destructive", "stop_after"])
def test_claims_cannot_relax_a_barrier(option):
    with pytest.raises(ConfigError, match="never relax"):
        tool(w, writes=paths("path"), **{option: True})


def test_planning_loads_no_prefect_mcp_or_store(tmp_path):
    (tmp_path / "batch.json").write_text('[{"id": "a", "name": "f"}]')
    (tmp_path / "mine.py").write_text("def f(): ...")
    script = """
import sys
from toolsched.cli import app
app(["plan", "batch.json", "--tools", "mine.py"], result_action="return_value")
heavy = {"prefect", "mcp", "fsspec", "s3fs", "httpx", "pydantic_monty"} & set(sys.modules)
sys.exit(str(heavy) if heavy else 0)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")

"""What holds in each framework, for the scheduler's tools and the agent's own alike."""

import asyncio
import re
import subprocess
import sys
import threading
import time

import pytest
from agents import UserError

from tests.support.agents import FRAMEWORKS, answers
from tests.support.batches import PATIENCE, calls, values
from tests.support.images import picture
from toolsched import (
    ConfigError,
    Hints,
    Scheduler,
    ServerError,
    SpillPolicy,
    Tool,
    ToolContext,
    paths,
    tool,
)
from toolsched.integrations.langgraph import ScheduledToolsMiddleware
from toolsched.integrations.openai_agents import scheduled_tools
from toolsched.integrations.pydantic_ai import ScheduledTools

pytestmark = pytest.mark.usefixtures("inprocess")


@pytest.fixture
def on_prefect(inprocess, monkeypatch):
    monkeypatch.delenv("TOOLSCHED_BACKEND")


@pytest.fixture(params=FRAMEWORKS)
def converse(request):
    def converse(scheduler, *turns, tools=(), hints=None, context=None):
        return FRAMEWORKS[request.param](scheduler, turns, tools, hints, context)

    return converse


def echo(x: int = 0):
    """Give x back."""
    return x


def test_ten_edits_of_one_file_all_land_in_order(converse, tmp_path):
    file = tmp_path / "notes"
    file.write_text("")

    def edit(line: int):
        """Append a line."""
        text = file.read_text()
        time.sleep(0.005)  # room for another edit to be lost
        file.write_text(f"{text}{line}")

    scheduler = Scheduler([tool(edit, name="ours")])
    edits = [("edit" if line % 3 else "ours", {"line": line}) for line in range(10)]
    model, _ = converse(scheduler, edits, tools=[edit])
    assert file.read_text() == "0123456789"
    assert sorted(model.offered) == ["edit", "ours", "read_spill"]


def test_a_model_hears_of_no_tool_that_its_context_is_not_offered(converse):
    scheduler = Scheduler(
        [echo, tool(echo, name="export_all")],
        offer=lambda name, plan: name != "export_all" or plan == "premium",
        code_mode=True,
    )
    model, _ = converse(scheduler, ["missing", "echo"], context="free")
    assert sorted(model.offered) == ["echo", "read_spill", "run_code"]
    assert "export_all" not in f"{model.offered} {answers(model.seen)}"
    model, _ = converse(scheduler, ["export_all"], context="premium")
    assert "export_all" in model.offered and answers(model.seen) == [(True, "0")]


def test_hints_let_the_agents_own_tools_overlap(converse):
    together = threading.Barrier(3, timeout=PATIENCE)

    def meet():
        """Wait for the others."""
        together.wait()

    def listed():
        """Wait for the others."""
        together.wait()

    scheduler = Scheduler([tool(meet, name="ours", read_only=True)], read_only_tools={"listed"})
    hints = {"meet": Hints(read_only=True)}
    model, _ = converse(scheduler, ["meet", "ours", "listed"], tools=[meet, listed], hints=hints)
    assert [answer.ok for answer in answers(model.seen)] == [True] * 3


def test_claims_let_writes_of_different_files_overlap(converse):
    together = threading.Barrier(2, timeout=PATIENCE)

    def write(path: str = "default.txt"):
        """Wait for the other."""
        together.wait()

    turn, hints = ["write", ("write", {"path": "b"})], {"write": {"writes": paths("path")}}
    model, _ = converse(Scheduler([]), turn, tools=[write], hints=hints)
    assert [answer.ok for answer in answers(model.seen)] == [True] * 2


def test_20_mb_reach_the_model_within_the_cap_and_stay_readable(converse):
    def dump():
        """A great deal."""
        return "a" * 10_000_000 + "needle" + "z" * 10_000_000

    def read_on(messages):
        locator = re.search(r"file://\S+\.txt", answers(messages)[0].text)[0]
        return [("read_spill", {"locator": locator, "offset": 10_000_000, "limit": 6})]

    scheduler = Scheduler([tool(dump, name="ours")])
    model, history = converse(scheduler, ["dump", "ours"], read_on, tools=[dump])
    theirs, ours, page = answers(model.seen)
    assert all(each.ok and 1000 < len(each.text.encode()) <= 50_000 for each in (theirs, ours))
    assert page.text.startswith("needle\n")
    assert len(repr(history)) < 150_000


def test_whatever_fails_is_a_bounded_error_and_the_rest_runs(converse):
    def fail(size: int):
        """Raise."""
        raise ValueError("!" * size) if size else SystemExit

    scheduler = Scheduler([tool(fail, name="ours")], spill=SpillPolicy(max_inline_bytes=2000))
    failing = [("fail", {"size": 9000}), ("fail", {"size": 0}), ("ours", {"size": 9000})]
    wrong = ["missing", ("fail", {"size": "many"}), ("ours", {})]
    model, _ = converse(scheduler, [*failing, *wrong, ("echo", {"x": "5"})], tools=[fail, echo])
    *errors, last = found = answers(model.seen)
    assert [answer.ok for answer in found] == [False] * 6 + [True]
    assert all(0 < len(error.text) <= 2000 for error in errors)
    assert last.text == "5"


@pytest.mark.parametrize("gate", ["finish", "ours"])
def test_stop_after_ends_the_turn_without_asking_the_model(converse, gate):
    def finish():
        """End the turn."""
        return "Goodbye."

    scheduler = Scheduler([tool(finish, name="ours", stop_after=True)])
    hints = {"finish": {"stop_after": True}}
    model, history = converse(scheduler, ["echo", gate, "echo"], tools=[echo, finish], hints=hints)
    skipped = (False, f"Skipped: '0.1' ({gate}) ended the turn.")
    assert answers(history) == [(True, "0"), (True, "Goodbye."), skipped]
    assert len(model.seen) == 1


def test_the_cap_on_a_batch_is_shared_by_a_messages_calls(converse):
    def dump(letter: str):
        """A lot."""
        return letter * 9000

    scheduler = Scheduler([tool(dump, name="ours")], spill=SpillPolicy(max_batch_bytes=4000))
    turn = [("dump", {"letter": "a"}), "echo", ("ours", {"letter": "b"})]
    model, _ = converse(scheduler, turn, tools=[dump, echo])
    theirs, short, ours = (answer.text for answer in answers(model.seen))
    assert short == "0" and theirs.startswith("aaa") and ours.startswith("bbb")
    assert 3000 < len(theirs + short + ours) <= 4000


@pytest.mark.parametrize("then", ["'Not this.'", "1 / 0"], ids=["succeeds", "fails"])
@pytest.mark.parametrize("size", [1, 9000])
def test_a_programs_stop_ends_the_run_with_its_sub_calls_text(converse, then, size):
    @tool(stop_after=True)
    def finish():
        return "Bye." * size

    scheduler = Scheduler([finish], code_mode=True, spill=SpillPolicy(max_inline_bytes=2000))
    turn = ["echo", ("run_code", {"code": f"await finish()\n{then}"}), "echo"]
    model, history = converse(scheduler, turn, tools=[echo])
    assert len(model.seen) == 1 and answers(history)[2].text.startswith("Skipped: '0.1'")
    assert model.last_word.startswith("Bye." * min(size, 100)) and len(model.last_word) <= 2000


def test_without_an_open_run_a_turn_is_one_run(converse, monkeypatch, tmp_path):
    def nest():
        """Run a batch from inside a tool."""
        scheduler.execute(calls("ours"))

    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path))
    scheduler = Scheduler([tool(echo, name="ours")])
    converse(scheduler, ["echo", "nest", "ours"], tools=[echo, nest])
    logged = scheduler.replay()
    assert (logged.state, len(logged.calls)) == ("Completed", 4)


def test_a_write_never_overlaps_a_tool_that_timed_out(converse):
    given_up, log = threading.Event(), []

    def slow():
        """Outlast the timeout."""
        given_up.wait(PATIENCE)
        time.sleep(0.1)  # room for the next call to overlap
        log.append("slow")

    scheduler = Scheduler(
        [tool(lambda: log.append("write"), name="write")], on_result=lambda _: given_up.set()
    )
    model, _ = converse(
        scheduler, ["slow", "write"], ["write"], tools=[slow], hints={"slow": {"timeout": 0.2}}
    )
    timed_out, skipped, _ = answers(model.seen)
    assert "timed out" in timed_out.text and "it follows '0.0'" in skipped.text
    assert log == ["slow", "write"]


@pytest.mark.parametrize(
    "converse", ["pydantic-ai", "openai-agents", "async node", "async create_agent"], indirect=True
)
def test_a_write_never_overlaps_the_subprocess_of_a_tool_that_timed_out(converse, tmp_path):
    file = tmp_path / "notes"

    async def slow():
        """Outlast the timeout."""
        process = await asyncio.create_subprocess_shell(f"sleep 1; echo slow > {file}")
        await process.wait()

    scheduler = Scheduler([tool(lambda: file.read_text(), name="write")])
    model, _ = converse(
        scheduler, ["slow"], ["write"], tools=[slow], hints={"slow": {"timeout": 0.3}}
    )
    assert answers(model.seen)[1] == (True, "slow\n")


def test_a_conversation_shares_one_flow_run_with_the_hosts_seams(converse, on_prefect, api):
    def whose(context: ToolContext):
        return context["user"]

    def nest():
        """Run a batch from inside a tool."""
        return values(scheduler.execute(calls("whose"), context={"user": "inner"}))[0]

    def before_call(call):
        if call.name == "echo":
            return call.model_copy(update={"arguments": {"x": 2}}) if call.arguments["x"] else "no"
        return None

    scheduler = Scheduler([whose], before_call=before_call)
    turns = ["whose", "nest"], [("echo", {"x": 0}), ("echo", {"x": 1})]
    with scheduler.open() as run:
        model, _ = converse(scheduler, *turns, tools=[echo, nest], context={"user": "outer"})
    assert [answer.text for answer in answers(model.seen)] == ["outer", "inner", "Skipped: no", "2"]
    names = {"whose 0.0", "nest 0.1", "whose 0", "echo 1.0", "echo 1.1"}
    assert api.task_runs(run.id, 5).keys() == names


@pytest.mark.parametrize("integration", [ScheduledTools, ScheduledToolsMiddleware, scheduled_tools])
@pytest.mark.parametrize(
    ("hints", "complaint"),
    [
        ({"grep": {"readonly": True}}, "hints of 'grep'.*readonly"),
        ({"grep": {"timeout": 0}}, "timeout must be above 0"),
        ({"grep": True}, "hints of 'grep'"),
        ({"echo": {"read_only": True}}, "'echo', the scheduler's tool"),
    ],
)
def test_wrong_hints_are_refused_at_once(integration, hints, complaint):
    with pytest.raises(ConfigError, match=complaint):
        integration(Scheduler([echo]), hints=hints)


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("langgraph", "langchain", "langgraph"),
        ("openai_agents", "agents", "openai-agents"),
    ],
)
def test_a_missing_extra_says_what_to_install(module, missing, extra):
    code = f"import sys; sys.modules[{missing!r}] = None; import toolsched.integrations.{module}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"toolsched[{extra}]. To add it: pip install " in done.stderr.splitlines()[-1]


def test_a_missing_server_fails_the_run_and_is_not_put_to_the_model(
    converse, on_prefect, monkeypatch, tmp_path
):
    monkeypatch.setenv("TOOLSCHED_HOME", str(tmp_path))
    with pytest.raises((ServerError, UserError)) as raised:  # the OpenAI SDK wraps it
        converse(Scheduler([echo], autostart=False), ["echo", "echo"])
    assert ServerError in (raised.type, type(raised.value.__cause__))


def test_an_alias_leads_back_and_images_are_fitted(converse):
    schema = {"anyOf": [{"properties": {"the page": {"type": "integer"}}}, {"required": ["url"]}]}
    shot = Tool(name="shot", fn=lambda **given: [given, picture((9, 9000))], parameters=schema)
    model, _ = converse(Scheduler([shot]), [("shot", {"the_page": 1})])
    (answer,) = answers(model.seen)
    assert "the page" in answer.text and "scaled from 9x9000 to 2x2000" in answer.text

"""Whatever a model writes, each call gets one answer that its provider accepts."""

import json
import re

import pytest
from pydantic import BaseModel

from tests.support.batches import statuses, values
from tests.support.providers import PROVIDERS, Anthropic, Chat, Responses
from toolsched import Scheduler, Tool, tool

ODD_NAMES = ["a.b", "a_b", "a b", "x" * 90, "x" * 91, "1st", "größe"]
written = []


class Point(BaseModel):
    x: int
    tags: list[str] = []


@tool(read_only=True)
def echo(x=None):
    return x


@tool(read_only=True)
def ping():
    return "pong"


@tool(read_only=True)
def typed(
    numbers: list[int] | None = None,
    point: Point | None = None,
    text: str = "",
    either: str | list[int] = "",
):
    return numbers or point or text or either


def write_file(path: str = "default"):
    written.append(path)


described = Tool(
    name="described",
    fn=lambda **arguments: arguments,
    parameters={"properties": {"list": {"type": "array"}, "text": {"type": "string"}}},
)


@pytest.fixture(scope="module")
def scheduler():
    odd = [tool(lambda own=name: own, name=name, read_only=True) for name in ODD_NAMES]
    return Scheduler([*odd, echo, ping, typed, write_file, described], scope=None)


@pytest.fixture(scope="module", autouse=True)
def run(scheduler):
    with scheduler.open() as run:
        yield run


@pytest.fixture(params=PROVIDERS)
def provider(request):
    written.clear()
    return request.param("")


@pytest.fixture
def respond(scheduler, provider):
    """Answers calls given as pairs of name and arguments, and checks the answers' form."""

    def respond(*calls, **how):
        numbered = [(f"c{number}", *call) for number, call in enumerate(calls)]
        reply = scheduler.respond(provider.response(*numbered, **how))
        answers = provider.answers(reply.messages)
        assert [id_ for id_, _ in answers] == [id_ for id_, *_ in numbered]
        assert all(text.strip() for _, text in answers)
        json.dumps(reply.messages, ensure_ascii=False, allow_nan=False).encode()
        return reply.results

    return respond


def test_ids_are_echoed_as_given(scheduler, provider):
    ids = ["x", "x", "", " ", "i" * 5000, "../{a}\n\x00😀"]
    message = provider.response(*((id_, "echo", {"x": n}) for n, id_ in enumerate(ids)))
    answers = provider.answers(scheduler.respond(message).messages)
    assert answers == [(id_, str(n)) for n, id_ in enumerate(ids)]


def test_a_tool_without_parameters_runs_on_any_spelling_of_nothing(respond):
    assert values(respond(*(("ping", each) for each in ("", None, " \n", {})))) == ["pong"] * 4


def test_cut_off_or_broken_arguments_never_run(respond):
    broken = ['{"path":"a', '{"path":"a"', "{'path':'a'}", '{"path":"a"}{"path":"b"}', [1], 5]
    results = respond(*(("write_file", each) for each in broken), ("write_file", {"path": "ok"}))
    assert statuses(results) == ["error"] * len(broken) + ["ok"]
    assert "cut off" in results[0].output and "must be a JSON object" in results[4].output
    assert written == ["ok"]


@pytest.mark.parametrize(
    ("provider", "left"),
    [(Chat, ""), (Responses, ""), (Anthropic, {}), (Anthropic, {"path": "a"})],
    indirect=["provider"],
)
def test_a_call_at_the_token_limit_does_not_run_on_what_is_left_of_it(respond, left):
    results = respond(("write_file", {"path": "whole"}), ("write_file", left), cut=True)
    assert statuses(results) == ["ok", "error"]
    assert written == ["whole"]


def test_json_text_is_decoded_only_where_the_schema_wants_no_text(respond):
    results = respond(
        ("typed", {"numbers": "[1,2]"}),
        ("typed", {"point": json.dumps({"x": 1, "tags": '["a"]'})}),
        ("typed", {"text": "[1,2]"}),
        ("typed", {"either": "[1,2]"}),
        ("described", {"list": "[1,2]", "text": "[1,2]"}),
    )
    both = {"list": [1, 2], "text": "[1,2]"}
    assert values(results) == [[1, 2], Point(x=1, tags=["a"]), "[1,2]", "[1,2]", both]


def test_wrong_arguments_are_named(respond):
    wrong, extra = respond(("typed", {"numbers": ["one"]}), ("ping", {"loud": True}))
    assert "numbers.0" in wrong.error and "loud" in extra.error


def test_an_unknown_tool_is_told_the_nearest(respond):
    results = respond(("writefile", {}), ("functions.ping", {}), ("", {}), ("n" * 100_000, {}))
    assert statuses(results) == ["error"] * 4
    assert "nearest are: write_file" in results[0].output
    assert "nearest are: ping" in results[1].output
    assert len(results[3].output) < 1000


def test_any_json_value_arrives_intact(respond):
    odd = [10**40, -1e308, "\x00\ud800😀", {"": {"{{ a }}": [None, False]}}, {"$literal": 1}]
    assert values(respond(("echo", {"x": odd}), ("echo", {"x": "\ud800"}))) == [odd, "\ud800"]


def test_arguments_nested_without_end_are_an_error(respond):
    deep = ('{"x":' + "[" * depth + "]" * depth + "}" for depth in (200, 100_000))
    assert statuses(respond(*(("echo", each) for each in deep))) == ["error"] * 2


def test_a_megabyte_of_argument_runs_and_stays_out_of_prefect(scheduler, api):
    with scheduler.open() as run:
        for provider in (kind("") for kind in PROVIDERS):
            call = provider.name, "echo", {"x": "m" * 1_000_000}
            reply = scheduler.respond(provider.response(call))
            assert len(reply.results[0].value) == 1_000_000
            assert len(provider.answers(reply.messages)[0][1]) <= 50_000
    assert len(str([api.task_runs(run.id, 4), api.artifacts(run.id), api.logs(run.id)])) < 400_000


def test_an_empty_result_is_one_that_the_provider_accepts(respond):
    assert values(respond(*(("echo", {"x": x}) for x in (None, "", "\n")))) == [None, "", "\n"]


def test_odd_tool_names_get_distinct_legal_ones_that_route_back(scheduler, provider, respond):
    names = [provider.check(each) for each in scheduler.definitions(provider.name)]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names)
    assert values(respond(*((name, {}) for name in names[: len(ODD_NAMES)]))) == ODD_NAMES

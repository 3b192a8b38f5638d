"""Listing scopes with their holders, and pruning the limits of idle ones."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.batches import calls, values
from tests.support.prefect_api import Limits
from tests.support.programs import free_port, toolsched
from tests.support.waiting import eventually
from toolsched import Scheduler
from toolsched.backends.prefect import pruning
from toolsched.backends.prefect.limits import limit_name, parse_name
from toolsched.backends.prefect.scopes import all_scopes, holders
from toolsched.backends.prefect.server import connect
from toolsched.settings import load_settings


@pytest.fixture
def server(api):
    return connect(load_settings())


@pytest.fixture
def prune(server, scope, monkeypatch):
    """Prunes the test's scope alone, as other tests share the server."""

    def prune(age=timedelta(0), meanwhile=lambda: None, **options):
        async def only_ours(server):
            ours = {scope: (await all_scopes(server)).get(scope, {})}
            meanwhile()
            return ours

        monkeypatch.setattr(pruning, "all_scopes", only_ours)
        removed = pruning.prune_limits(load_settings(), age, **options)
        return {parse_name(name)[1] for name in removed}

    return prune


def kinds(server, scope):
    return set(server.start(all_scopes(server)).result().get(scope, ()))


def test_only_a_scopes_limits_are_taken_for_them():
    assert parse_name(limit_name("a.parallel", "waiting")) == ("a.parallel", "waiting")
    others = ["tag:toolsched.parallel", "toolsched.a.parallel", "tag:mine.a.exclusive", "db", ""]
    assert not any(map(parse_name, others))


def test_all_names_the_run_that_holds_a_scope(server, scope):
    def look():
        eventually(lambda: server.start(holders(server, scope)).result().runs)
        return toolsched("limits", "--all", "--json").stdout

    scheduler = Scheduler([look])
    with scheduler.open(name="migration") as run:
        (listed,) = values(scheduler.execute(calls("look")))
    (ours,) = [each for each in json.loads(listed) if each["scope"] == scope]
    assert (ours["exclusive"]["held"], ours["leases"]) == (1, 1)
    assert ours["runs"] == [
        {"id": run.id, "name": "migration", "url": run.url.partition("?")[0], "calls": ["look 0"]}
    ]


def test_an_idle_scope_loses_the_limits_that_nobody_edited(api, server, scope, prune):
    Limits(api, scope).resize("parallel", 7)
    assert prune(timedelta(hours=1)) == set()
    assert prune(dry_run=True) == prune() == {"exclusive", "waiting"}
    assert kinds(server, scope) == {"parallel"}


def test_using_a_scope_keeps_all_its_limits_young(api, server, scope, prune):
    limits, made = Limits(api, scope), datetime.now(UTC)
    give_back = limits.lease("parallel")
    assert prune() == set()
    give_back()
    assert pruning.expendable(server.start(all_scopes(server)).result()[scope], made) == []


def test_a_limit_that_is_taken_or_edited_just_then_stays(api, scope, prune):
    limits = Limits(api, scope)
    assert prune(meanwhile=lambda: (limits.lease("parallel"), limits.resize("exclusive", 2))) == {
        "waiting"
    }
    assert api.held(scope) == (1, 0)


def test_nobody_gets_a_slot_of_a_limit_that_is_about_to_go(api, server, scope, prune, monkeypatch):
    limits, answers, request = Limits(api, scope), [], server.channel.request

    async def racing(method, *rest, **options):
        if method == "DELETE":
            body = {"names": [limits.name("exclusive")], "slots": 1}
            path = "/v2/concurrency_limits/increment-with-lease"
            answers.append(
                (await request("POST", path, body, priority=None, expect=[423])).status_code
            )
        return await request(method, *rest, **options)

    limits.resize("parallel", 7)
    limits.resize("waiting", 7)
    monkeypatch.setattr(server.channel, "request", racing)
    assert (prune(), answers) == ({"exclusive"}, [423])


def test_a_process_that_knew_the_limits_makes_them_again(api, server, scope, prune):
    def held():
        return api.held(scope)

    scheduler = Scheduler([held])
    scheduler.execute(calls("held"))
    server.keeper(scope).release().result()
    assert prune() == {"parallel", "exclusive"}
    assert values(scheduler.execute(calls("held"))) == [(0, 1)]


def test_pruning_starts_no_server_and_outlives_one_that_is_gone(tmp_path):
    settings = load_settings(home=tmp_path)
    assert pruning.prune_limits(settings, timedelta(0)) == []
    assert not list(tmp_path.iterdir())

    url = f"http://127.0.0.1:{free_port()}/api"
    env = {"TOOLSCHED_HOME": str(tmp_path), "PREFECT_API_URL": url}
    done = toolsched("spill", "prune", "--older-than", "1d", env=env)
    assert (done.returncode, done.stdout) == (0, "Removed 0 files.\n")
    assert f"{url} is unreachable" in done.stderr

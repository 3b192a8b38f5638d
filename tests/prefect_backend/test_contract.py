"""Pins what `toolsched.backends.prefect.internals` takes from Prefect without a promise.

If an upgrade of Prefect fails one of these, mend that package before widening the version bound.
"""

import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from uuid import uuid4

import httpx
import pytest
from prefect import Task, allow_failure, flow, get_client, get_run_logger, runtime
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.events import Event
from prefect.events.clients import AssertingEventsClient
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort, TerminationSignal, UpstreamTaskError
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Completed, Failed, Suspended
from prefect.task_engine import AsyncTaskRunEngine, run_task_async

from tests.support.waiting import eventually
from toolsched.backends.prefect import ad_hoc
from toolsched.backends.prefect.internals import engine, events, flows, futures, rest

_VARIES = {"name", "dynamic_key", "expected_start_time", "start_time", "end_time", "total_run_time"}


@pytest.fixture
def their_events(api):
    """The events that Prefect's own engine sends, in place of sending them."""

    def sent():
        EventsWorker.instance().wait_until_empty()
        events = (event for client in AssertingEventsClient.all for event in client.events)
        return [each for each in events if each.event.startswith("prefect.task-run.")]

    AssertingEventsClient.reset()
    EventsWorker.set_client_override(AssertingEventsClient)
    with temporary_settings({PREFECT_API_URL: api.api_url}):
        yield sent
        EventsWorker.instance().drain()
    EventsWorker.set_client_override(None)


async def our_events(task, late_tags=()):
    sent, context = [], FlowRunContext.get() or context_without_flow_run()
    await engine.run_task(
        task,
        {},
        [],
        flow=context,
        task_run_id=uuid4(),
        name="n",
        late_tags=[*late_tags],
        emit=lambda _, event: sent.append(event()),
    )
    owner = context.flow_run.model_dump(mode="json") | {"flow_name": context.flow.name}
    return [Event.model_validate(events.in_flow_run(each, owner)) for each in sent]


def context_without_flow_run(fetch=lambda: None):
    return flows.flow_context(ad_hoc.FLOW, {}, fetch, get_client(sync_client=True), None)


def gist(event):
    run, state = event.payload["task_run"], event.payload["validated_state"]
    lasting = {key: value for key, value in run.items() if key not in _VARIES}
    related = sorted((each.role, each.id) for each in event.related)
    shape = event.payload.keys(), state.keys(), run.keys(), event.resource.root.keys()
    return event.event, event.payload["intended"], state["message"], lasting, related, shape


@pytest.mark.parametrize("end", [Completed, Failed])
async def test_our_engine_sends_the_events_of_prefects_own_but_for_pending(their_events, end):
    async def body():
        return end(message="done")

    task, ours = Task(body, cache_policy=NO_CACHE, tags=["contract"]), []

    @flow
    async def both():
        await run_task_async(task, return_type="state")
        ours.extend(await our_events(task))

    await both()
    pending, *theirs = their_events()
    assert pending.event == "prefect.task-run.Pending"
    assert [gist(event) for event in ours] == [gist(event) for event in theirs]


async def test_a_late_tag_is_shown_from_the_start_and_takes_no_slot(api, their_events, scope):
    api.ask("POST", "/v2/concurrency_limits/", {"name": f"tag:{scope}", "limit": 0})

    async def body():
        return Completed()

    sent = await our_events(Task(body), late_tags=[scope])
    assert [event.payload["task_run"]["tags"] for event in sent] == [[scope]] * 2


async def test_the_engine_never_asks_for_the_flow_runs_id_and_a_tool_gets_it(their_events):
    made, asked, seen = {"id": str(uuid4()), "flow_id": str(uuid4()), "deployment_id": None}, [], []

    async def body():
        seen.extend([len(asked), runtime.flow_run.id, get_run_logger().extra["flow_run_id"]])
        seen.append(str(FlowRunContext.get().serialize()["flow_run"]["id"]))
        return Completed()

    with context_without_flow_run(lambda: asked.append(1) or made):
        await our_events(Task(body))
    assert seen == [0, *[made["id"]] * 3]


def test_the_server_still_lets_no_client_choose_a_flow_runs_id_or_times():
    """Once it does, a run can have its flow run's id from the start, and its true times."""
    from prefect.server.schemas.actions import FlowRunCreate, FlowRunUpdate, StateCreate

    taken = {*FlowRunCreate.model_fields, *FlowRunUpdate.model_fields, *StateCreate.model_fields}
    assert taken.isdisjoint({"id", "start_time", "end_time", "timestamp"})


async def test_a_fault_in_a_task_is_logged(their_events, caplog):
    async def body():
        return 1 / 0

    await our_events(Task(body))
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "setup_run_context",
        "begin_run",
        "set_state",
        "_resolve_parameters",
        "_wait_for_dependencies",
    ],
)
def test_what_we_override_is_still_there(name):
    ours, theirs = (getattr(each, name) for each in (engine._Engine, AsyncTaskRunEngine))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
    assert inspect.iscoroutinefunction(ours) == inspect.iscoroutinefunction(theirs)


def test_a_flow_that_ignores_its_suspension_goes_on(their_events):
    @flow
    def suspended():
        context = FlowRunContext.get()
        flows.ignore_suspension(context)
        context.flow_run_suspension_request.mark_requested(Suspended())

    assert suspended(return_state=True).is_completed()


def test_a_quiet_exit_is_raised_as_the_signal_that_a_workers_process_ends_on(their_events):
    @flow
    def failing():
        return Failed(message="1 error", data=flows.quiet_exit("1 error"))

    with pytest.raises(Abort):
        failing()


@pytest.mark.parametrize(
    ("error", "is_cancelled"),
    [
        (None, False),
        (ValueError(), False),
        (KeyboardInterrupt(), True),
        (TerminationSignal(0), True),
    ],
)
def test_each_attempt_of_a_flow_ends_its_unfinished_work(their_events, error, is_cancelled):
    endings = []

    @flow(retries=1)
    def attempt():
        futures.unfinished_in(FlowRunContext.get()).finish = lambda cancel: endings.append(cancel)
        if runtime.flow_run.run_count == 1:
            raise ValueError
        assert set(endings) == {False}
        endings.clear()
        if error:
            raise error

    with ThreadPoolExecutor() as pool:  # on the main thread, Prefect would send itself the signal
        raised = pool.submit(copy_context().run, attempt).exception()
    assert (raised, set(endings)) == (error, {is_cancelled})


def test_a_state_of_ours_gives_its_value_and_its_edge_as_a_tasks_does():
    state = Completed(data=futures.as_state_data(None))
    state.state_details.task_run_id = id_ = uuid4()
    assert futures.value_in(state) is futures.upstream_value(state, None) is None
    assert futures.upstream_ids({"deep": [state]}) == [id_]
    failed = Failed(data=(error := ValueError()))
    assert futures.upstream_value(failed, allow_failure(failed)) is error
    with pytest.raises(UpstreamTaskError):
        futures.upstream_value(failed, None)


def test_the_routes_for_tags_list_revoke_and_reset_the_leases_of_an_ordinary_limit(api, scope):
    name, first, second = rest.limit_of_tag(scope), uuid4(), uuid4()

    def lease(holder):
        body = {"names": [name], "slots": 2, "holder": rest.holder(holder)}
        return api.ask("POST", "/v2/concurrency_limits/increment-with-lease", body)

    def holders():
        return set(
            rest.TAG_LIMIT.validate_python(api.ask("GET", rest.tag_path(scope))).active_slots
        )

    assert lease(first)["limits"] == []
    api.ask("POST", "/v2/concurrency_limits/", {"name": name, "limit": 4})
    assert lease(first)["limits"] and lease(second)["limits"]
    assert holders() == {first, second}
    for _ in range(2):
        api.ask("POST", *rest.revocation(scope, first))
        assert holders() == {second}
        assert api.ask("GET", f"/v2/concurrency_limits/{name}")["active_slots"] == 2
    api.ask("POST", f"{rest.tag_path(scope)}/reset", {})
    assert holders() == set()


def test_a_run_that_is_made_paused_keeps_its_first_answer_and_its_first_input(api):
    keys, flow_id = rest.input_keys("contract"), api.ask("POST", "/flows/", {"name": "form"})["id"]
    fields = {"flow_id": flow_id, "state": rest.paused_for_input(keys, None)}
    path = f"/flow_runs/{api.ask('POST', '/flow_runs/', fields)['id']}"
    schema = {"key": keys["schema"], "value": json.dumps({"type": "object"})}
    api.ask("POST", f"{path}/input", schema)
    with pytest.raises(httpx.HTTPStatusError, match="409"):
        api.ask("POST", f"{path}/input", schema | {"value": "{}"})

    answers = [api.ask("POST", f"{path}/resume", {"run_input": {"n": n}}) for n in (1, 2)]
    assert [each["status"] == "ACCEPT" for each in answers] == [True, False]
    assert api.ask("GET", f"{path}/input/{keys['response']}") == {"n": 1}


def test_the_event_of_a_limits_creation_has_its_rate(api, scope):
    body = {"name": scope, "limit": 1, "slot_decay_per_second": 2.5}
    id_ = api.ask("POST", "/v2/concurrency_limits/", body)["id"]
    which = {"filter": {"resource": {"id": [f"prefect.concurrency-limit.{id_}"]}}}
    (event,) = eventually(lambda: api.ask("POST", "/events/filter", which)["events"])
    assert event["event"] == "prefect.concurrency-limit.created"
    assert event["payload"]["slot_decay_per_second"] == 2.5


def test_a_missing_subject_is_told_from_a_missing_route(api):
    for kind in ("flow_runs", "task_runs", "artifacts", "deployments", "v2/concurrency_limits"):
        assert rest.is_missing(api.get(f"/{kind}/{uuid4()}")), kind
    assert not rest.is_missing(api.get("/no-such-route"))

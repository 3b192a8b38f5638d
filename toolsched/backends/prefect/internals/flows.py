"""Flow runs without Prefect's flow engine, and with it where a worker runs one of our flows."""

from collections.abc import Callable
from functools import cache
from typing import Any
from uuid import UUID

from prefect import Flow
from prefect._internal.control_listener import get_intent
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import Abort
from prefect.filesystems import LocalFileSystem
from prefect.results import ResultStore
from prefect.settings import get_current_settings
from prefect.states import Running
from prefect.task_runners import ThreadPoolTaskRunner
from pydantic import PrivateAttr

_IDS = ("id", "flow_id", "deployment_id")
_BLANK_ID = UUID(int=0)


class _LateFlowRun(FlowRun):
    """A flow run that the server may not have yet. Only code that reads its ids waits for that."""

    _fetch: Callable[[], dict[str, Any] | None] = PrivateAttr()

    def fetch_ids(self) -> dict[str, Any]:
        if made := self._fetch():
            vars(self).update({name: made[name] and UUID(made[name]) for name in _IDS})
        return vars(self)


for _name in _IDS:  # pydantic allows no property in a field's place while the class is being made
    setattr(_LateFlowRun, _name, property(lambda run, name=_name: run.fetch_ids()[name]))  # type: ignore[misc]

_BLANK_RUN = _LateFlowRun(name="blank", flow_id=_BLANK_ID, state=Running(), run_count=1)


class OwnFlowContext(FlowRunContext):
    """The context of a flow run that toolsched makes. `owner` is for a run that joins it."""

    owner: Any

    def serialize(self, include_secrets: bool = True) -> dict[str, Any]:
        assert isinstance(self.flow_run, _LateFlowRun)
        self.flow_run.fetch_ids()
        return super().serialize(include_secrets)


def flow_context(
    flow: Flow[..., Any],
    fields: dict[str, Any],
    fetch: Callable[[], dict[str, Any] | None],
    client: SyncPrefectClient,
    owner: object,
) -> OwnFlowContext:
    """What the flow engine would set up for a flow run, with no request.

    `fetch` gives the flow run's ids once it exists. Until then those in `fields` stand in.
    The task runner is for tools that submit tasks of their own. Its threads end once it is dropped.
    """
    run = _BLANK_RUN.model_copy(update={"id": _BLANK_ID, "labels": {}, **fields})
    run._fetch = fetch
    return OwnFlowContext(
        flow=flow,
        flow_run=run,
        client=client,
        task_runner=ThreadPoolTaskRunner().__enter__(),
        result_store=_unused_result_store(),
        persist_result=False,
        owner=owner,
    )


@cache
def _unused_result_store() -> ResultStore:
    """With no storage named, every task would ask the server for the default one."""
    path = get_current_settings().results.local_storage_path
    return ResultStore(result_storage=LocalFileSystem(basepath=str(path)))


def is_suspended(context: FlowRunContext) -> bool:
    """Whether Prefect is about to end a user's flow, for a worker to run it again later."""
    return context.flow_run_suspension_request.is_requested()


def ignore_suspension(context: FlowRunContext) -> None:
    """Or the engine would end the process at its next task, with calls still running."""
    vars(context.flow_run_suspension_request)["get_state"] = lambda: None


def quiet_exit(message: str) -> BaseException:
    """As a failed state's data, it ends a worker's process without a traceback."""
    return Abort(message)


def worker_has_cancelled() -> bool:
    """Whether the signal that ends a deployed flow stands for a cancel, or is a plain SIGTERM."""
    return bool(get_intent())

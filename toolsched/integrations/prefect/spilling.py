"""`spill_result`: gives the large result of any Prefect task the spill that a call's would get."""

import logging
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from cachetools import LRUCache, cached
from prefect import Task, get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.objects import State, TaskRun

from toolsched.backends.prefect.artifacts import spill_key, spill_markdown
from toolsched.backends.prefect.internals.futures import value_in
from toolsched.backends.prefect.markdown import code
from toolsched.core.errors import ConfigError
from toolsched.localserver import control
from toolsched.runlog.durable import Part
from toolsched.settings import Settings, load_settings
from toolsched.spill.links import Viewer
from toolsched.spill.policy import SpillPolicy
from toolsched.spill.spiller import Saved, Spiller
from toolsched.spill.store import Store
from toolsched.threads import run_in_thread
from toolsched.tools.render import returned
from toolsched.values.text import printable, utf8

logger = logging.getLogger("toolsched")


def spill_result(
    policy: SpillPolicy | None = None,
) -> Callable[[Task[..., Any], TaskRun, State[Any]], Awaitable[None] | None]:
    """A hook for `@task(on_completion=[spill_result()])`. It leaves the task's value as it is.

    A result over the cap is stored, and the task run gets an artifact with a preview and a link.

    Args:
        policy: What it leaves out comes from the settings of the process that runs the task.
    """
    if not isinstance(policy, SpillPolicy | None):
        raise ConfigError("spill_result takes a SpillPolicy; write on_completion=[spill_result()]")
    given = {"spill": policy.model_dump(exclude_unset=True)} if policy else {}

    def spill(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> Awaitable[None] | None:
        def work() -> None:
            _spill(load_settings(**given), task.name, task_run, value_in(state))

        if task.isasync:
            return run_in_thread(work)
        work()
        return None

    return spill


def _spill(settings: Settings, task: str, task_run: TaskRun, value: Any) -> None:
    if (cap := settings.spill.max_inline_bytes) is None:
        return
    rendered = returned(value)
    data = [each.data for each in rendered.media]
    if len(utf8(rendered.text[: cap + 1])) + sum(map(len, data)) <= cap:
        return
    with get_client(sync_client=True) as client:
        run_id = str(task_run.flow_run_id or task_run.id)
        spiller = _spiller(settings, run_id, str(client.api_url))

        def attach(part: Part, saved: Saved | None, preview: str = "") -> None:
            if saved:
                artifact = ArtifactCreate(
                    key=spill_key(part, task, task_run.name.removeprefix(task)),
                    type="markdown",
                    description=f"The {part} of {code(task_run.name)}",
                    data=spill_markdown(part, saved, preview, settings.ui_preview_bytes),
                    flow_run_id=task_run.flow_run_id,
                    task_run_id=task_run.id,
                )
                client.create_artifact(artifact)

        bounded = spiller.bound(rendered.text, cap, task, "result")
        attach("result", bounded.saved, bounded.text)
        for each in data:
            attach("data", spiller.save(each, task, "result"))


@cached(
    LRUCache(16),
    key=lambda settings, run_id, _: (run_id, settings.spill.model_dump_json()),
    lock=threading.Lock(),
)
def _spiller(settings: Settings, run_id: str, api_url: str) -> Spiller:
    """One spiller for a flow run, so that its tasks wait only once for a store that hangs."""
    store = Store(settings.spill)

    def viewer() -> Viewer | None:
        url = settings.spill.viewer_url or control.viewer_url(settings.home, api_url, store)
        return Viewer(url, token=None) if url else None  # no artifact may hold a key

    def warn(message: str) -> None:
        logger.warning("%s", printable(message))

    return Spiller(store, run_id, viewer, warn, settings.scope)

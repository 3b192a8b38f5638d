"""Flows to deploy. In `prefect.yaml`, write `entrypoint: toolsched.deploy.run_batch`."""

import os
from collections.abc import Sequence

import psutil

from toolsched.backends.prefect.deployments import FlowEnding, deployable, flow_run_id
from toolsched.backends.prefect.pruning import forget_turns, prune_limits
from toolsched.batchfile import calls_in, read_document
from toolsched.core.calls import Call, approvals_of, has_failed
from toolsched.core.errors import ConfigError
from toolsched.runlog import prune as pruning
from toolsched.scheduler import Scheduler
from toolsched.settings import Settings, load_settings
from toolsched.values.text import label, tally

__all__ = ["prune", "run_batch", "worker_folder"]


@deployable
def run_batch(
    calls: Sequence[Call] = (), batch_url: str | None = None, fail_on_error: bool = True
) -> FlowEnding:
    """Run a batch of tool calls with the tools of the worker's settings. A retry resumes it.

    Args:
        calls: The calls, in the order in which they should take effect. Give either these or a
            batch URL. As JSON, for example:
            `[{"id": "a", "name": "read", "arguments": {"path": "README.md"}}]`
        batch_url: Where a batch is, as JSON or YAML: a path in the worker's folder or any fsspec
            URL, for example `s3://bucket/batch.json`. Use it for a batch of over 512 KB, or one
            that holds double braces.
        fail_on_error: If a call fails, end the run Failed once every call has settled. Switched
            off, the run ends CompletedWithFailures.
    """
    settings = load_settings()
    if bool(calls) == bool(batch_url):
        raise ConfigError("give the batch either as `calls` or as `batch_url`")
    if not (settings.tools or settings.mcp):
        raise ConfigError("the worker has no tools; set TOOLSCHED_TOOLS, or use toolsched.toml")
    batch = _calls_at(batch_url, settings) if batch_url else calls
    with Scheduler() as scheduler:
        results = scheduler.execute(batch, batch_id=flow_run_id())

    message = tally(result.status for result in results)
    if approvals_of(results):
        return FlowEnding(f"{message}. Answer the approval, and then retry this run.", "Failed")
    if not (failed := [label(result.id) for result in results if has_failed(result)]):
        return FlowEnding(message)
    message += f" (not ok: {label(', '.join(failed), 200)})"
    return FlowEnding(message, "Failed" if fail_on_error else "CompletedWithFailures")


@deployable
def prune(older_than: str = "7d") -> FlowEnding:
    """Remove old spills, turns' records and run logs, and the unedited limits of idle scopes.

    Args:
        older_than: A number and a unit of s, m, h, d or w, for example `12h` or `30d`.
    """
    settings, age = load_settings(), pruning.parse_age(older_than)
    files = pruning.prune(settings.home, settings.spill, age)
    forget_turns(settings, files)
    return FlowEnding(f"Removed {pruning.amount(files, prune_limits(settings, age))}.")


def worker_folder() -> dict[str, str]:
    """A pull step: take code and settings from the folder where the worker was started.

    Prefect's own steps would store the deployer's path, even when it is given as a variable.
    """
    return {"directory": psutil.Process(os.getppid()).cwd()}


def _calls_at(url: str, settings: Settings) -> list[Call]:
    if url == "-":
        raise ConfigError("a worker has no standard input; give `batch_url` a path or a URL")
    if (calls := calls_in(read_document(url, settings.spill))) is None:
        raise ConfigError(f"{label(url, 200)} holds a provider's message, and not a list of calls")
    return calls

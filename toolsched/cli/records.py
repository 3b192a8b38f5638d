"""The commands that read and expire what runs leave behind: `show` and `spill cat|prune`."""

import codecs
import sys
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter, validators
from rich.text import Text

from toolsched.cli.batches import Flag
from toolsched.cli.terminal import emit, err, out, say, status
from toolsched.core.errors import ConfigError, StoreError
from toolsched.core.text import label, printable, tally, to_json
from toolsched.runlog import prune as pruning
from toolsched.runlog.replay import LoggedCall, LoggedRun, find_run, local_logs, read_log
from toolsched.settings import Settings, load_settings
from toolsched.spill.store import open_spill


def show(
    run: str | None = None,
    /,
    *,
    full: Flag = False,
    json: Flag = False,
    last: Annotated[int, Parameter(validator=validators.Number(gt=0))] = 20,
) -> None:
    """List the latest runs, or replay one from its log.

    Args:
        run: The start of a run's id, `latest`, or the path of a `.jsonl` log.
        full: Show spilled results and arguments whole.
        json: Print JSON.
        last: How many runs to list.
    """
    settings = load_settings()
    if run is None:
        return _list_runs(settings, last, json)
    logged = find_run(None if run == "latest" else run, settings.home, settings.spill)
    for call in logged.calls if full else ():
        try:
            call.content, call.arguments = call.full_content(), call.full_arguments()
        except StoreError as error:
            err.print(printable(f"Only a preview of '{label(call.id)}': {error}"), soft_wrap=True)
    if json:
        return emit(logged.model_dump_json(ensure_ascii=True))  # safe in a terminal too
    say(f"Run {logged.id}, {_summary(logged)}\n{logged.url or ''}")
    for call in logged.calls:
        _print_call(call)
    return None


def cat(locator: str, /) -> None:
    """Print a spilled result whole. In a terminal, control characters are spelled out.

    Args:
        locator: As the result's notice, its artifact or the run log gives it, or a viewer's link.
    """
    chunks = open_spill(locator, load_settings().spill)
    if sys.stdout.isatty():
        texts = codecs.iterdecode(chunks, "utf-8", "backslashreplace")
        chunks = (printable(text).encode() for text in texts)
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.flush()


def prune(*, older_than: str, dry_run: Flag = False) -> None:
    """Remove old spills, resume records and run logs.

    Args:
        older_than: A number and a unit of s, m, h, d or w, such as `7d`.
        dry_run: List what would go, and remove nothing.
    """
    settings, age = load_settings(), pruning.parse_age(older_than)
    removed = pruning.prune(settings.home, settings.spill, age, dry_run=dry_run)
    for location in removed if dry_run else ():
        say(location)
    files = f"{len(removed):,} file{'s' * (len(removed) != 1)}"
    say(f"{'Would remove' if dry_run else 'Removed'} {files}.")


def _list_runs(settings: Settings, last: int, json: bool) -> None:
    runs = []
    for path in local_logs(settings.home)[:last]:
        with suppress(ConfigError):  # `show` with its id says what is wrong with it
            runs.append(read_log(path, settings.spill))
    if json:
        return emit(to_json([run.model_dump(mode="json", exclude={"calls"}) for run in runs]))
    for run in runs:
        say(f"{run.id}  {_summary(run)}")
    return None if runs else say(f"No run has been logged in {settings.home}.")


def _summary(run: LoggedRun) -> str:
    calls = tally([call.status for call in run.calls])
    return f"{run.started.astimezone():%Y-%m-%d %H:%M:%S}, {run.state or 'not ended'}, {calls}"


def _print_call(call: LoggedCall) -> None:
    took = (
        f" in {(call.ended - call.started).total_seconds():.2f} s"
        if call.started and call.ended
        else ""
    )
    title = f"\n{'↳ ' if call.parent else ''}{label(call.id)} {label(call.tool)} "
    out.print(Text.assemble((title, "bold"), status(call.status), took), soft_wrap=True)
    arguments = call.arguments if isinstance(call.arguments, str) else to_json(call.arguments)
    emit(printable(f"{arguments}\n{call.content}"))

"""The `toolsched` command."""

import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

from toolsched.cli import approvals, batches, gateway, history, limits, login, spill, up
from toolsched.cli.terminal import Notes, complain
from toolsched.core.errors import ConfigError, ToolschedError
from toolsched.settings import FILE_VARIABLE, or_none

app = App(
    name="toolsched",
    version=lambda: version("toolsched"),
    exit_on_error=False,
    print_error=False,
    result_action="return_value",
    help="""Run a language model's tool calls on Prefect, as fast as is safe.

Mark functions in a module with `@tool`, and write a batch or save an assistant message. Then:

    toolsched plan batch.json --tools mine.py
    toolsched run batch.json --tools mine.py

Settings come from flags, then `TOOLSCHED_*` variables, then `toolsched.toml`.
Exit codes: 0; 1 if a call failed or a message has a fault; 2 for bad input, no server or a
cancel in the UI; 3 if a call is pending a person's approval.
""",
)
spills = App(name="spill", help="Read, serve and expire spilled results.", sort_key=10)

app.command(batches.run, sort_key=1)
app.command(batches.plan, sort_key=2)
app.command(batches.tools, sort_key=3)
app.command(gateway.serve, sort_key=4)
app.command(history.show, sort_key=5)
app.command(history.stats, sort_key=6)
app.command(approvals.approvals, sort_key=7)
app.command(approvals.approve, sort_key=8)
app.command(approvals.deny, sort_key=9)
app.command(spills)
app.command(up.up, sort_key=11)
app.command(up.down, sort_key=12)
app.command(limits.limits, sort_key=13)
app.command(login.login, sort_key=14)
spills.command(spill.cat)
spills.command(spill.prune)
spills.command(spill.serve)


@app.meta.default
def _with_settings(
    *command: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
    settings: Annotated[
        str | None,
        Parameter(help="A file in place of the current folder's `toolsched.toml`, or `none`."),
    ] = None,
) -> Any:
    if settings == "":  # as from an unset variable
        raise ConfigError("--settings takes a file, or `none`")
    if settings:  # as a variable, it also reaches the processes that the command starts
        path = or_none(settings) and Path(settings).expanduser().absolute()
        os.environ[FILE_VARIABLE] = str(path or "none")
    return app(command)


def main() -> None:
    logging.getLogger("toolsched").addHandler(Notes())
    logging.getLogger("toolsched").propagate = False
    try:
        sys.exit(app.meta(sys.argv[1:]))
    except (CycloptsError, ToolschedError) as error:
        complain(str(error))
        sys.exit(2)
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)

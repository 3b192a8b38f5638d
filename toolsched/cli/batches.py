"""The commands that take tools: `run`, `plan` and `tools`."""

from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from toolsched import formats
from toolsched.batchfile import calls_in, read_document
from toolsched.cli.approvals import asking_at_the_terminal
from toolsched.cli.flags import PLAIN, Flag, Several, scope_option
from toolsched.cli.terminal import (
    complain,
    emit,
    emit_json,
    err,
    glimpse,
    out,
    say,
    status,
    stdout_kept_clean,
    table,
    warn,
)
from toolsched.core.calls import Call, Reply, Result, approvals_of, has_failed
from toolsched.core.errors import ConfigError
from toolsched.core.plan import Plan
from toolsched.events.listeners import listening
from toolsched.formats.common import field as member
from toolsched.runtime.work import Work
from toolsched.scheduler import Scheduler, plan_of, work_of
from toolsched.settings import FILE, default_file, load_settings
from toolsched.tools.loading import load_tools
from toolsched.tools.toolbox import CLAIMED
from toolsched.values.diagram import mermaid as flowchart
from toolsched.values.text import label, size_text, tally

File = Annotated[str, Parameter(allow_leading_hyphen=True)]


@Parameter(name="*", negative="")
@dataclass(kw_only=True)
class Choices:
    tools: Annotated[list[str], PLAIN] = field(default_factory=list)
    """A module name or a `.py` file with tools. Repeat it for more."""
    mcp: Path | None = None
    """A desktop client's JSON file of `mcpServers`."""
    code_mode: bool | None = None
    """Offer the tool `run_code`."""
    max_concurrency: int | None = None
    """The most calls that run at once; 10 by default."""
    references: bool | None = None
    """Follow `$from` in a provider message, as in a batch."""

    def scheduler(self, **hooks: Any) -> Scheduler:
        if (file := default_file()) is not FILE:  # a file that is named may start MCP servers
            hooks["settings_file"] = file
        return Scheduler(
            load_tools(self.tools) if self.tools else None,
            mcp=self.mcp,
            code_mode=self.code_mode,
            max_concurrency=self.max_concurrency,
            references=self.references,
            **hooks,
        )


def run(
    file: File,
    /,
    *,
    choices: Choices | None = None,
    scope: str | None = None,
    batch_id: str | None = None,
    approval_wait: float | None = None,
    name: str | None = None,
    tag: Several = (),
    json: Flag = False,
    reply: Flag = False,
) -> int:
    """Run a batch, or the tool calls in a provider's message.

    A batch is a list of calls, bare or under `calls`, in JSON or YAML:

        [{"id": "a", "name": "read", "arguments": {"path": "notes.txt"}},
         {"id": "b", "name": "count", "arguments": {"text": {"$from": "a"}}}]

    With no Prefect server configured, a local one starts. It ends when idle, or on
    `toolsched down`.

    Args:
        file: The batch or message: a path, a URL, or `-` for standard input.
        scope: Share limits with the other batches of this scope; `none` shares nothing.
        batch_id: Keep a record under this id. Run the same again to resume after a crash.
        name: The run's name in the Prefect UI and the log; by default, that of its tools.
        tag: A tag for the run. Repeat it for more.
        approval_wait: Seconds that the batch waits for approvals; 600 by default.
        json: Print only the list of results, as JSON.
        reply: Print only the messages that answer the provider's, as JSON.
    """
    from toolsched.cli.display import Display

    choices = choices or Choices()
    document, calls, work = _read(file)
    if json and reply:
        raise ConfigError("choose one of --json and --reply")
    if calls is not None and reply:
        raise ConfigError("--reply answers a provider's message, and this is a batch; use --json")

    display = Display(len(work.requests))
    where = scope_option(scope)
    with (
        stdout_kept_clean(),
        closing(choices.scheduler(approval_wait=approval_wait)) as scheduler,
    ):
        if all(tool.name == "read_spill" for tool in scheduler.tools):
            raise ConfigError("there are no tools; name some with --tools or --mcp")
        with (
            display.live,
            nullcontext() if display.live.disable else listening(display.hear),
            asking_at_the_terminal(scheduler._config, display.live),
            scheduler.open(name=name, tags=tag, **where) as opened,
        ):
            display.say(opened.url or "running")
            if calls is None:
                answer = scheduler.respond(document, batch_id=batch_id)
                results = answer.results
            else:
                answer, results = None, scheduler.execute(calls, batch_id=batch_id)

    if json:
        emit_json([result.model_dump(mode="json") for result in results])
    elif answer and reply:
        emit_json(answer.model_dump(mode="json", include={"messages"})["messages"])
    else:
        _print_results(results)
    if answer:
        _print_ending(answer)
    where_to_look = f"Prefect UI: {opened.url}" if opened.url else f"Run: {opened.id}"
    (err if json or reply else out).print(where_to_look, soft_wrap=True)
    if pending := approvals_of(results):
        ids = ", ".join(approval.id for approval in pending)
        advice = "Answer with `toolsched approve` or `toolsched deny`, and run the same again."
        err.print(f"Pending: {ids}. {advice}", soft_wrap=True)
        return 3
    return int(bool(answer and answer.fault) or any(map(has_failed, results)))


def plan(
    file: File, /, *, choices: Choices | None = None, json: Flag = False, mermaid: Flag = False
) -> None:
    """Show what would overlap, and why. Runs nothing, and needs no server.

    Args:
        file: A batch or a provider's message, as for `run`.
        json: Print the plan as JSON.
        mermaid: Print the graph of waits as a Mermaid flowchart.
    """
    choices = choices or Choices()
    document, calls, work = _read(file)
    with stdout_kept_clean(), closing(choices.scheduler()) as scheduler:
        planned = plan_of(scheduler, work_of(scheduler, document) if calls is None else work)
        known = {tool.name for tool in scheduler.tools}
        known |= {each["name"] for each in scheduler.definitions("anthropic")}
    if json:
        emit_json(planned.model_dump())
    elif mermaid:
        numbers = {item.id: number for number, item in enumerate(planned.items)}
        if len(numbers) < len(planned.items):
            raise ConfigError("--mermaid cannot draw calls that share an id")
        nodes = {
            number: (f"{label(item.name)} {label(item.id)}", [numbers[i] for i in item.waits_for])
            for number, item in enumerate(planned.items)
        }
        emit(flowchart(nodes))
    else:
        _print_plan(planned, known)


def tools(*, choices: Choices | None = None, json: Flag = False) -> None:
    """List each tool with its hints, and whether it may overlap other calls.

    Args:
        json: Print the list as JSON.
    """
    with stdout_kept_clean(), closing((choices or Choices()).scheduler()) as scheduler:
        found = scheduler.tools
        items = scheduler.schedule([Call(id=tool.name, name=tool.name) for tool in found]).items
    rows: list[dict[str, Any]] = [
        {
            "name": tool.name,
            "hints": tool.hints.model_dump(),
            "can_run_parallel": item.can_run_parallel,
            "reason": item.reason,
            "description": tool.description,
        }
        for tool, item in zip(found, items, strict=True)
    ]
    if json:
        return emit_json(rows)
    listing = table("Tool", "Overlaps", "Why", "Hints")
    for row in rows:
        hints = (f"{k}={str(v).lower()}" for k, v in row["hints"].items() if v is not None)
        overlaps = "yes" if row["can_run_parallel"] else "no"
        listing.add_row(label(row["name"], 100), overlaps, row["reason"], " ".join(hints))
    return out.print(listing)


def _read(file: str) -> tuple[Any, list[Call] | None, Work]:
    """The document, its calls unless it is a message, and the batch as checked without tools."""
    document = read_document(file, load_settings().spill)
    if (calls := calls_in(document)) is None:
        return document, None, Work.of_message(formats.read(document), references=False)
    return document, calls, Work.of_calls(calls)


def _print_results(results: list[Result]) -> None:
    listing = table("Call", "Tool", "Status", "Output")
    for result in results:
        listing.add_row(
            label(result.id), label(result.name), status(result.status), glimpse(result.output)
        )
    out.print(listing)
    say(f"\n{tally([result.status for result in results])}")
    for result in results:
        if spill := result.spill:
            say(f"{label(result.id)} spilled {size_text(spill.size)}: {spill.url or spill.locator}")


def _print_ending(answer: Reply) -> None:
    """Report a message's unanswered items and its fault, on standard error to spoil no JSON."""
    for item in answer.unanswered:
        kind, id_ = member(item, "type") or "function_call", member(item, "call_id", "id", "name")
        warn(f"The message's {label(str(kind))} '{label(str(id_ or ''))}' is left unanswered.")
    if answer.fault:
        complain(f"the message did not end normally ({answer.fault})")


def _print_plan(planned: Plan, known: set[str]) -> None:
    listing = table("Call", "Tool", "Runs", "Why", "Waits for")
    for item in planned.items:
        waits = [
            label(id_)
            + (f" (for {label(item.resources[id_], 200)})" if id_ in item.resources else "")
            for id_ in item.waits_for
        ]
        alone = "by its claims" if item.reason == CLAIMED.reason else "exclusive"
        runs = "parallel" if item.can_run_parallel else alone
        reason = item.reason if item.name in known else f"{item.reason} (no such tool)"
        listing.add_row(label(item.id), label(item.name), runs, reason, ", ".join(waits))
    out.print(listing)
    if all(item.reason != CLAIMED.reason for item in planned.items):  # groups ignore claims
        groups = (f"[{', '.join(map(label, group))}]" for group in planned.groups)
        say("\nGroups: " + " then ".join(groups))

"""The commands that read run logs, and need no server: `show` and `stats`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby, islice
from typing import Annotated, Any

from cyclopts import Parameter, validators
from rich.text import Text

from toolsched.backends import find_log
from toolsched.cli.flags import PLAIN, Flag, Several
from toolsched.cli.terminal import clipped, emit, emit_json, glimpse, lines, out, say, status, warn
from toolsched.core.errors import ConfigError, StoreError
from toolsched.localserver.control import sign_in_link
from toolsched.runlog.labels import name_prefix
from toolsched.runlog.query import Query, as_typed, parse_moment
from toolsched.runlog.replay import LoggedCall, LoggedRun, LoggedStatus, short_id
from toolsched.runlog.stats import by_tool
from toolsched.settings import Settings, load_settings, or_none
from toolsched.values.text import duration, label, printable, size_text, tally, to_json

_NOTABLE_WAIT = 0.05  # seconds
_DOUBT = ": this log is a copy, or too old to tell whether its run goes on"


@Parameter(name="*", negative="")
@dataclass(kw_only=True)
class Filters:
    status: Annotated[Sequence[LoggedStatus], PLAIN] = ()
    """Only calls with this status. Repeat it for more."""
    tool: Several = ()
    """Only calls of this tool. Repeat it for more."""
    scope: Several = ()
    """Only this scope, or with `none` what ran in no scope. Repeat it for more."""
    since: str | None = None
    """Only what started or ended since: an age such as `2h`, or a date or time in ISO 8601."""
    metadata: Several = ()
    """Only runs and turns whose metadata has `KEY=VALUE`. Repeat it to require more."""
    turn: Annotated[Sequence[int], PLAIN] = ()
    """Only calls of the turn that has this number in its run. Repeat it for more."""
    batch_id: Several = ()
    """Only calls of the turn with this `batch_id`. Repeat it for more."""

    def query(self) -> Query:
        metadata: dict[str, str] = {}
        for pair in self.metadata:
            key, equals, value = pair.partition("=")
            if not equals:
                raise ConfigError(f"--metadata takes KEY=VALUE, and '{label(pair)}' has no '='")
            if metadata.setdefault(key, value) != value:
                raise ConfigError(f"--metadata gives '{label(key)}' two values; a run has one")
        scopes = [or_none(each) for each in self.scope]
        since = None if self.since is None else parse_moment(self.since)
        return Query(self.status, self.tool, scopes, since, metadata, self.turn, self.batch_id)


def show(
    run: str | None = None,
    /,
    *,
    filters: Filters | None = None,
    full: Flag = False,
    json: Flag = False,
    last: Annotated[int, Parameter(validator=validators.Number(gt=0))] = 20,
) -> None:
    """List the latest runs, find calls in them, or replay one run from its log.

    Args:
        run: The start of a run's id, `latest`, or the path of a `.jsonl` log.
        full: Show spilled results and arguments whole.
        json: Print JSON.
        last: How many runs to list, or to list the calls of.
    """
    settings, query = load_settings(), (filters or Filters()).query()
    if run is not None:
        whole, narrowed = _find(run, settings, query)
        if full:
            _fetch_spills(narrowed.calls)
        if json:
            emit_json(narrowed.model_dump(mode="json"))
        else:
            _replay(whole, narrowed.calls)
        return

    with _searching(settings, query) as found:
        runs = list(islice(found, last))
    if json:
        if full and query.is_for_calls:
            _fetch_spills(call for each in runs for call in each.calls)
        emit_json([_listed(each, with_calls=query.is_for_calls) for each in runs])
        return
    if not runs:
        say(_nothing("run", settings, query))
    elif query.is_for_calls:
        _list_calls(runs)
    else:
        _list_runs(runs, settings.scope)
    if len(runs) == last > 1:
        warn(f"\nStopped at {last:,} runs; --last sets how many.")


def stats(run: str | None = None, /, *, filters: Filters | None = None, json: Flag = False) -> None:
    """Give each tool's calls, error rate, run time, wait and spilled bytes, from the logs.

    Args:
        run: One run, named as for `show`. By default, every run of this home.
        json: Print JSON.
    """
    settings, query = load_settings(), (filters or Filters()).query()
    with _searching(settings, query) as found:
        runs = found if run is None else [_find(run, settings, query)[1]]
        tools = by_tool(call for each in runs for call in each.calls)
    if json:
        return emit_json([each.model_dump() for each in tools])
    if not tools:
        return say(_nothing("call", settings, query))
    listing = lines(
        "Tool",
        *("Calls", "Errors", "Run\nmedian", "Run\np95", "Wait\nmedian", "Wait\np95", "Spilled"),
        wide="Tool",
    )
    for column in listing.columns[1:]:
        column.justify = "right"
    for each in tools:
        times = each.run_time.median, each.run_time.p95, each.wait.median, each.wait.p95
        listing.add_row(
            label(each.tool, 100),
            f"{each.calls:,}",
            "<0.1%" if 0 < each.error_rate < 0.001 else f"{each.error_rate:.1%}",
            *("-" if seconds is None else duration(seconds) for seconds in times),
            size_text(each.spilled_bytes) if each.spilled_bytes else "-",
        )
    out.print(listing)
    return say(f"\n{tally(sum((Counter(each.counts) for each in tools), Counter()))}")


@contextmanager
def _searching(settings: Settings, query: Query) -> Iterator[Iterator[LoggedRun]]:
    """The runs that match. Afterwards it warns of the logs that could not be read."""
    damage: list[ConfigError] = []
    yield query.search(settings.home, settings.spill, damage.append)
    for error in damage[:3]:
        warn(f"Left out: {error}")
    if more := len(damage[3:]):
        warn(f"Left out: {more:,} more that cannot be read")


def _find(run: str, settings: Settings, query: Query) -> tuple[LoggedRun, LoggedRun]:
    """The run, whole and narrowed. `latest` is the latest that matches."""
    if run == "latest" and query != Filters().query():
        with _searching(settings, query) as found:
            if not (latest := next(found, None)):
                raise ConfigError("no run matches the filters")
        run = latest.id
    whole = find_log(settings, None if run == "latest" else run)
    return whole, query.narrow(whole) or whole.model_copy(update={"calls": []})


def _fetch_spills(calls: Iterable[LoggedCall]) -> None:
    for call in calls:
        try:
            call.content, call.arguments = call.full_content(), call.full_arguments()
        except StoreError as error:
            warn(f"Only a preview of '{label(call.id)}': {error}")


def _nothing(what: str, settings: Settings, query: Query) -> str:
    verb = "has been logged" if query == Filters().query() else "matches"
    return f"No {what} {verb} in {settings.home}."


def _listed(run: LoggedRun, *, with_calls: bool) -> dict[str, Any]:
    fields = run.model_dump(mode="json", exclude=None if with_calls else {"calls"})
    return fields | {"counts": Counter(call.status for call in run.calls)}


def _list_runs(runs: list[LoggedRun], usual_scope: str | None) -> None:
    listing = lines("Run", "Started", "State", "Calls", "Not ok", "Name", wide="Name")
    listing.columns[3].justify = "right"
    for run in runs:
        counts = Counter(_status(run, call) for call in run.calls)
        not_ok = (
            Text.assemble(f"{counts[each]:,} ", status(each))
            for each in sorted(counts)
            if each != "ok"
        )
        tools = ", ".join(dict.fromkeys(call.tool for call in run.calls))
        listing.add_row(
            label(short_id(run.id)),
            _when(run.started),
            _state(run),
            f"{len(run.calls):,}",
            Text("\n").join(not_ok),
            clipped(run.name or name_prefix(run.scope, usual_scope) + tools),
        )
    out.print(listing)


def _list_calls(runs: list[LoggedRun]) -> None:
    listing = lines("Run", "Turn", "When", "Tool", "Status", "Output", wide="Output")
    for run in runs:
        for call in reversed(run.calls):
            listing.add_row(
                label(short_id(run.id)),
                str(call.turn or "-"),
                _when(call.started or call.ended or run.started),
                label(call.tool, out.width // 5),
                status(_status(run, call)),
                clipped(glimpse(call.content or _arguments(call), 300)),
            )
    out.print(listing)


def _replay(run: LoggedRun, calls: list[LoggedCall]) -> None:
    say(f"Run {label(run.id)}")
    _print_facts(
        {
            "Name": run.name,
            "Started": f"{run.started.astimezone():%Y-%m-%d %H:%M:%S}",
            "State": _state(run) + _DOUBT * (run.running is None),
            "Calls": tally(_status(run, call) for call in run.calls),
            "Scope": run.scope,
            "Tags": ", ".join(run.tags),
            "Metadata": _pairs(run.metadata),
            "Process": run.pid and f"{run.pid} on {run.host}",
            "Link": run.url and sign_in_link(load_settings().home, run.url),
        }
    )
    for _, turn in groupby(sorted(calls, key=_turn_number), _turn_number):
        _print_turn(run, list(turn))
    if len(calls) < len(run.calls):
        say(f"\nThe filters leave {len(calls):,} of {len(run.calls):,} calls.")


def _turn_number(call: LoggedCall) -> int:
    return call.turn or 0


def _print_turn(run: LoggedRun, calls: list[LoggedCall]) -> None:
    """A run's only turn gets a heading only if that tells more than the run's own."""
    first = calls[0]
    labels = {
        "Name": first.turn_name != run.name and first.turn_name,
        "Batch": first.batch_id,
        "Tags": first.turn_tags != run.tags and ", ".join(first.turn_tags),
        "Metadata": first.turn_metadata != run.metadata and _pairs(first.turn_metadata),
    }
    if any(labels.values()) or any(call.turn != first.turn for call in run.calls):
        out.print(f"\n── Turn {first.turn} ──", style="bold")
        _print_facts(labels)
    for call in calls:
        _print_call(run, call)


def _print_facts(facts: dict[str, Any]) -> None:
    for name, fact in facts.items():
        if fact:
            say(f"{name:<9}{label(fact, 2000)}")


def _pairs(metadata: dict[str, Any]) -> str:
    return ", ".join(f"{key}={as_typed(value)}" for key, value in metadata.items())


def _print_call(run: LoggedRun, call: LoggedCall) -> None:
    notes = ""
    if call.started and call.ended:
        notes += f" in {duration((call.ended - call.started).total_seconds())}"
    elif call.started:
        notes += f", started {call.started.astimezone():%Y-%m-%d %H:%M:%S}"
    if has_waited := (call.wait or 0) >= _NOTABLE_WAIT:
        notes += f", after waiting {duration(call.wait or 0)}"
    if call.scope != run.scope:
        notes += f", in scope {label(call.scope or 'none', 100)}"
    if call.resumed:
        notes += ", as stored by an earlier run"
    title = f"\n{'↳ ' if call.parent else ''}{label(call.id)} {label(call.tool)} "
    out.print(Text.assemble((title, "bold"), status(_status(run, call)), notes), soft_wrap=True)
    if call.cause and has_waited:
        say(f"Waited: {label(call.cause, 500)}")
        _print_facts({"Held by": call.holder})
    if approval := call.approval:
        answer = approval.get("decision", "not answered")
        answer += f" via {approval['via']}" if "via" in approval else ""
        answer += f", by {approval['by']}" if "by" in approval else ""
        say(label(f"Approval {approval.get('id')}: {answer}", 200))
    emit(printable(f"{_arguments(call)}\n{call.content}"))
    if call.traceback:
        out.print(printable(call.traceback.rstrip()), style="dim", soft_wrap=True)


def _arguments(call: LoggedCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else to_json(call.arguments)


def _state(run: LoggedRun) -> str:
    return label(run.state or {True: "Running", False: "Crashed", None: "Unknown"}[run.running])


def _status(run: LoggedRun, call: LoggedCall) -> str:
    return "unsettled" if run.running is None and not call.ended else call.status


def _when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"

"""The command `limits`."""

from typing import Annotated, Any

from cyclopts import Parameter, validators

from toolsched.cli.flags import Flag, scope_option
from toolsched.cli.terminal import emit_json, lines, out, say, table
from toolsched.core.errors import ConfigError
from toolsched.core.leases import DEFAULT_SIZES, Kind, Usage
from toolsched.settings import load_settings
from toolsched.values.text import label

Count = Annotated[int | None, Parameter(validator=validators.Number(gte=0))]

_LEAKED = "  no lease. If that lasts, its slots have leaked: --free takes them back"


def limits(
    *,
    scope: str | None = None,
    parallel: Count = None,
    exclusive: Count = None,
    free: Flag = False,
    every: Annotated[Flag, Parameter(name="--all")] = False,
    json: Flag = False,
) -> None:
    """Show a scope's limits, set them, or free slots that have leaked.

    Args:
        scope: By default, the scope of the settings.
        parallel: How many parallel calls may run at once, across all processes.
        exclusive: 0 pauses exclusive calls, and 1 lets them go on.
        free: Take back every slot. Calls that are running now could then be overlapped.
        every: List every scope, with the runs that hold its slots.
        json: Print the limits as JSON.
    """
    from toolsched.backends.prefect.limits import limit_name
    from toolsched.backends.prefect.server import connect

    if every:
        if scope or free or (parallel, exclusive) != (None, None):
            raise ConfigError(
                "--all only lists; to see or change one scope, use --scope without it"
            )
        return _list_scopes(json)
    settings = load_settings(**scope_option(scope))
    if settings.scope is None:
        raise ConfigError("batches without a scope have no limits; name one with --scope")
    server, name = connect(settings), settings.scope

    async def edit_and_read() -> dict[Kind, Usage]:
        if parallel is not None:
            await server.limits.resize(name, "parallel", parallel)
        if exclusive is not None:
            await server.limits.resize(name, "exclusive", exclusive)
        for kind in DEFAULT_SIZES if free else ():
            await server.limits.free(name, kind)
        return {kind: await server.limits.read(name, kind) for kind in DEFAULT_SIZES}

    usage = server.start(edit_and_read()).result()
    if json:
        return emit_json(_as_json(usage))
    waiting = usage.pop("waiting").held
    listing = table("Limit", "Slots", "Held")
    for kind, each in usage.items():
        slots = str(each.limit) if each.active else "off"
        listing.add_row(limit_name(name, kind), slots, str(each.held))
    out.print(listing)
    return say(f"\nProcesses waiting: {waiting}")


def _list_scopes(json: bool) -> None:
    from toolsched.backends.prefect.scopes import Holders, all_scopes, holders
    from toolsched.backends.prefect.server import connect

    server = connect(load_settings())
    unmade = {kind: Usage(size, 0) for kind, size in DEFAULT_SIZES.items()}
    scopes = {
        scope: unmade
        | {kind: Usage(each.limit, each.active_slots, each.active) for kind, each in made.items()}
        for scope, made in server.start(all_scopes(server)).result().items()
    }
    asked = {
        scope: server.start(holders(server, scope))
        for scope, usage in scopes.items()
        if usage["parallel"].held or usage["exclusive"].held
    }
    held = {scope: answer.result() for scope, answer in asked.items()}
    if json:
        return emit_json(
            [
                {"scope": scope} | _as_json(usage) | held.get(scope, Holders()).model_dump()
                for scope, usage in scopes.items()
            ]
        )
    if not scopes:
        return say(f"No scope has limits on {server.address}.")

    listing = lines("Scope", "Parallel", "Exclusive", "Waiting", wide="Scope")
    for scope, usage in scopes.items():
        slots = (usage["parallel"], usage["exclusive"])
        cells = (f"{each.held} of {each.limit}" if each.active else "off" for each in slots)
        listing.add_row(label(scope, 100), *cells, str(usage["waiting"].held))
    out.print(listing)
    for scope, each in held.items():  # last, where a long list has not scrolled them away
        say(f"\n{label(scope, 100)} is held by")
        for run in each.runs:
            say(f"  {run.id}  {label(run.name, 39)}")
            say(f"    {label(', '.join(run.calls), 76) or 'no call is running'}")
        if not each.runs:
            say("  a process that has recorded no call" if each.leases else _LEAKED)
    return None


def _as_json(usage: dict[Kind, Usage]) -> dict[str, Any]:
    sized: dict[str, Any] = {
        kind: {"limit": each.limit, "held": each.held, "active": each.active}
        for kind, each in usage.items()
        if kind != "waiting"
    }
    return {**sized, "waiting": usage["waiting"].held}

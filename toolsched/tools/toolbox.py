"""A scheduler's tools by name, and what each call of them may do."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from toolsched.core.calls import Call, Hints
from toolsched.core.claims import EVERYTHING, Access, Reach
from toolsched.core.errors import ConfigError
from toolsched.core.hints import Decision, decide, is_repeatable, override
from toolsched.tools.claims import claimed_keys
from toolsched.tools.existing import options_of
from toolsched.tools.tool import AnyTool, Tool, checked_arguments, hints_function
from toolsched.values.references import resolve
from toolsched.values.text import digest, label

_LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # suits every provider
_UNDECLARED = Hints()
CLAIMED = Decision(False, "writes what it claims")


@dataclass(frozen=True, slots=True)
class Traits:
    """How one call is to be treated, from its tool's declarations and its own."""

    tool: AnyTool | None
    decision: Decision
    stops: bool
    repeatable: bool
    read_only: bool
    has_claims: bool
    reach: Reach
    is_provisional: bool = False  # the tool's hints function has yet to see the arguments

    @property
    def exclusive(self) -> bool:
        """Whether the call must not overlap a call of another batch."""
        return not self.decision.parallel

    @property
    def may_write(self) -> bool:
        return not self.read_only or self.is_provisional

    @property
    def why(self) -> str:
        return f"{'exclusive' if self.exclusive else 'parallel'}: {self.decision.reason}"

    def access(self, arguments: dict[str, Any] | None) -> Access:
        """What the call touches. Pass `None` while its arguments are not known."""
        if self.tool and self.has_claims and arguments is not None:
            try:
                return _claimed_access(self.tool, arguments)
            except (Exception, SystemExit):
                pass  # without claims a call waits for more, which is always safe
        return self.reach.write if self.exclusive else self.reach.read


class Toolbox:
    def __init__(
        self,
        tools: Iterable[AnyTool | Callable[..., Any]],
        read_only_tools: Collection[str],
        missing: Mapping[str, str],
    ) -> None:
        """`missing` says why there are no tools whose names start with a prefix."""
        self._missing = missing
        self._read_only = read_only_tools
        self.by_name: dict[str, AnyTool] = {}
        for item in tools:
            tool = as_tool(item)
            if self.by_name.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"two tools are named '{tool.name}'; rename one with name=")
        self.by_alias = aliases(self.by_name, _LEGAL_NAME, r"[^A-Za-z0-9_-]")

    def traits(self, call: Call, tool: AnyTool | None = None) -> Traits:
        tool = tool or self.by_name.get(call.name) or self.by_alias.get(call.name)
        declared = tool.hints if tool else _UNDECLARED
        return self._traits(call, tool, declared, is_provisional=bool(hints_function(tool)))

    def by_argument(self, call: Call, traits: Traits, checked: dict[str, Any]) -> Traits:
        """Settle provisional traits. If the function gives no hints, the declared ones stand."""
        tool, hints_of = traits.tool, hints_function(traits.tool)
        assert tool and hints_of
        with suppress(Exception, SystemExit):
            if isinstance(hints := hints_of(with_defaults(tool, checked)), Hints):
                found = self._traits(call, tool, hints, is_provisional=False)
                if found.decision is CLAIMED:
                    return found
                reason = f"{found.decision.reason}, by its arguments"
                return replace(found, decision=found.decision._replace(reason=reason))
        return replace(traits, is_provisional=False)

    def foreseen(self, call: Call, *, references: bool) -> Traits:
        """The traits of a call that refers to no other, if no hook changes its arguments."""
        traits = self.traits(call)
        if traits.tool and traits.is_provisional:
            with suppress(Exception, SystemExit):
                arguments = resolve(call.arguments, {} if references else None)
                return self.by_argument(call, traits, checked_arguments(traits.tool, arguments))
        return traits

    def _traits(
        self, call: Call, tool: AnyTool | None, hints: Hints, *, is_provisional: bool
    ) -> Traits:
        hints = override(hints, call.hints)
        stops = call.stop_after or bool(tool and tool.stop_after)
        name = tool.name if tool else call.name
        listed = bool(name) and name in self._read_only
        decision = decide(hints, stop_after=stops, listed=listed)

        writes, reads = (tool.writes, tool.reads) if tool else (None, None)
        has_claims = not (stops or hints.destructive) and bool(writes or reads)
        reach = tool.reach if tool and not stops else EVERYTHING
        if reach.is_confined:  # its resource stands in for any claims
            decision, has_claims = decision if decision.parallel and not writes else CLAIMED, False
        elif has_claims and writes:
            decision = CLAIMED
        elif not decision.parallel and False in (hints.read_only, hints.idempotent):
            has_claims = False  # it says that it writes, and not what
        read_only = decision.parallel and (listed if hints.read_only is None else hints.read_only)
        return Traits(
            tool,
            decision,
            stops,
            is_repeatable(hints),
            read_only,
            has_claims,
            reach,
            is_provisional,
        )

    def unknown(self, name: str) -> str:
        """Tell a model that it named no tool, and which it may have meant."""
        for prefix, why in self._missing.items():
            if name.startswith(prefix):
                return why
        nearest = difflib.get_close_matches(name[:100], self.by_alias, n=5, cutoff=0)
        advice = f"The nearest are: {', '.join(nearest)}" if nearest else "There are no tools"
        return f"there is no tool named '{label(name)}'. {advice}."


def as_tool(item: AnyTool | Callable[..., Any]) -> AnyTool:
    return item if isinstance(item, Tool) else Tool(**options_of(item))


def aliases(
    tools: dict[str, AnyTool], legal: re.Pattern[str], illegal_character: str
) -> dict[str, AnyTool]:
    """The tools under distinct legal names, in order. A legal name is always kept."""
    found = {}
    for name, tool in tools.items():
        alias = name
        if not legal.fullmatch(alias):
            alias = re.sub(illegal_character, "_", name)
            alias = alias if legal.fullmatch(alias[:64]) else f"_{alias}"
            if len(alias) > 64 or alias in tools or alias in found:
                alias = f"{alias[:55]}_{digest(name)[:8]}"
        found[alias] = tool
    return found


def with_defaults(tool: AnyTool, checked: dict[str, Any]) -> dict[str, Any]:
    """A tool with a schema of its own applies that schema's defaults itself."""
    properties = tool.parameters.get("properties", {}).items()
    return {
        k: v["default"] for k, v in properties if isinstance(v, dict) and "default" in v
    } | checked


def _claimed_access(tool: AnyTool, arguments: dict[str, Any]) -> Access:
    """Claims see the arguments as the tool will: decoded, converted, with defaults."""
    known = with_defaults(tool, checked_arguments(tool, arguments))
    names = {*tool.parameters.get("properties", {}), *known}
    reads, writes = (claimed_keys(c, known, names) if c else [] for c in (tool.reads, tool.writes))
    return Access(reads, writes)

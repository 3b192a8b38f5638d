"""Links the calls of a batch by their dependencies and puts them in serial order.

Calls are known here by position, because a model's ids may be empty or repeated.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from toolsched.core.calls import Call
from toolsched.core.errors import PlanError
from toolsched.values.references import BadArguments, sources
from toolsched.values.text import label, problems

MAX_CALLS = 100_000
_MOST_NAMED = 10

Positions = tuple[int, ...]  # no list, which the garbage collector would keep walking


@dataclass
class Graph:
    """A call with a fault has no dependencies, so `order` always holds every call."""

    needs: list[Positions] = field(default_factory=list)
    sources: list[Positions] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)
    order: list[int] = field(default_factory=list)


def check_size(calls: int) -> None:
    if calls > MAX_CALLS:
        raise PlanError(f"a batch holds at most {MAX_CALLS:,} calls; split this one")


def as_calls(items: Iterable[Call | Mapping[str, Any]]) -> list[Call]:
    """Validate a batch whose calls may be plain mappings."""
    if isinstance(items, Mapping | str | Call):
        raise PlanError(f"a batch is a list of calls, not a {type(items).__name__}")
    calls = []
    for number, item in enumerate(items, 1):
        check_size(number)
        try:
            calls.append(Call.model_validate(item))
        except ValidationError as error:
            raise PlanError(f"call {number} is malformed: {problems(error)}") from None
    return calls


def link_strictly(calls: Sequence[Call]) -> Graph:
    """Link a batch that a program wrote, and refuse it whole if its graph is bad."""
    found = []
    for id_, positions in _positions(calls).items():
        numbers = _some([str(position + 1) for position in positions])
        if not id_.strip():
            found.append(f"call {numbers}: the id is empty")
        elif len(positions) > 1:
            found.append(f"calls {numbers} share the id '{label(id_)}'")
    if not found:
        graph = link(calls, references=True)
        found = [f"call '{label(calls[i].id)}': {fault}" for i, fault in graph.faults.items()]
    if found:
        raise PlanError(_some(found, "; "))
    return graph


def link(calls: Sequence[Call], *, references: bool) -> Graph:
    """Link a batch, and note each call's fault instead of raising it."""
    check_size(len(calls))
    positions = _positions(calls)

    def find(ids: list[str]) -> Positions:
        for id_ in ids:
            if len(matches := positions.get(id_, ())) != 1:
                how_many = "more than one call has" if matches else "no call has"
                raise BadArguments(f"it depends on '{label(id_)}', but {how_many} that id")
        return tuple(positions[id_][0] for id_ in ids)

    graph = Graph()
    for position, call in enumerate(calls):
        try:
            referred = find(sources(call.arguments, references=references))
            needs = tuple(dict.fromkeys(find(call.depends_on) + referred))
        except BadArguments as error:
            graph.faults[position] = str(error)
            referred, needs = (), ()
        graph.sources.append(referred)
        graph.needs.append(needs)

    graph.order = _serial_order(graph.needs)
    if stuck := sorted(set(range(len(calls))) - set(graph.order)):
        cycle = [f"'{label(calls[i].id)}'" for i in _find_cycle(graph.needs, stuck)]
        for position in stuck:
            graph.faults[position] = f"it waits on a dependency cycle: {_some(cycle, ' -> ')}"
            graph.needs[position] = graph.sources[position] = ()
        graph.order = _serial_order(graph.needs)
    return graph


def _positions(calls: Sequence[Call]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position, call in enumerate(calls):
        positions[call.id].append(position)
    return positions


def _serial_order(needs: list[Positions]) -> list[int]:
    """Always take the earliest call whose dependencies are placed."""
    unplaced = [len(each) for each in needs]
    dependents = defaultdict(list)
    for position, each in enumerate(needs):
        for need in each:
            dependents[need].append(position)
    ready = [position for position, left in enumerate(unplaced) if not left]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for dependent in dependents.get(order[-1], ()):
            unplaced[dependent] -= 1
            if not unplaced[dependent]:
                heapq.heappush(ready, dependent)
    return order


def _find_cycle(needs: list[Positions], stuck: list[int]) -> list[int]:
    """Every stuck call needs a stuck call, so following those needs must come round."""
    among, seen, at = set(stuck), dict[int, int](), stuck[0]
    while at not in seen:
        seen[at] = len(seen)
        at = next(need for need in needs[at] if need in among)
    return [*list(seen)[seen[at] :], at]


def _some(items: list[str], separator: str = ", ") -> str:
    more = len(items) - _MOST_NAMED
    return separator.join(items[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")

"""`Parcel`: records of one run that the server has yet to take. docs/formats.md has its format."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(eq=False)
class Parcel:
    """It says how to make its flow run, so any process can send a run's parcels, in any order.

    Its records name no flow run, whose id only the server can choose. Without a `key`, it holds
    records of no run of ours, which are complete.
    """

    key: str = ""  # the flow run's idempotency key, or the id of one that others have made
    fields: Json = field(default_factory=dict)  # to make the flow run with
    flow_run: Json | None = None  # its ids and names, once they are known
    run_logs: list[str] = field(default_factory=list)  # the paths of those that lack its id
    name: str | None = None  # a new one for the flow run
    state: Json | None = None  # its last
    times: tuple[float, float] | None = None  # when it began and ended
    lines: dict[str, Json] = field(default_factory=dict)
    events: dict[str, Json] = field(default_factory=dict)  # by task run
    artifacts: list[Json] = field(default_factory=list)
    requests: list[tuple[str, str, Any]] = field(default_factory=list)
    refused_since: float | None = None

    def __len__(self) -> int:
        changes = bool(self.name) + bool(self.state) + bool(self.key and not self.flow_run)
        lists = self.run_logs, self.lines, self.events, self.artifacts, self.requests
        return changes + sum(map(len, lists))

    def add(self, later: "Parcel") -> None:
        self.fields = later.fields
        self.flow_run = later.flow_run or self.flow_run
        self.run_logs = list({*self.run_logs, *later.run_logs})
        self.name = later.name or self.name
        self.state, self.times = later.state or self.state, later.times or self.times
        self.lines |= later.lines
        self.events |= later.events
        self.artifacts += later.artifacts
        self.requests += later.requests


def merged(parcels: Iterable[Parcel]) -> list[Parcel]:
    """One for each flow run. A call that has started and ended within them is then sent once."""
    by_key: dict[str, Parcel] = {}
    for parcel in parcels:
        if (first := by_key.setdefault(parcel.key, parcel)) is not parcel:
            first.add(parcel)
    return list(by_key.values())

"""Picks runs and calls out of a home's logs, reading one log at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from toolsched.core.errors import ConfigError
from toolsched.runlog.log import now
from toolsched.runlog.prune import parse_age
from toolsched.runlog.replay import LoggedCall, LoggedRun, local_logs, read_log
from toolsched.spill.policy import SpillPolicy
from toolsched.values.text import label, to_json


@dataclass(frozen=True)
class Query:
    """All that is given must hold. Of the values in a collection, any one will do."""

    statuses: Collection[str] = ()
    tools: Collection[str] = ()
    scopes: Collection[str | None] = ()
    since: datetime | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    turns: Collection[int] = ()
    batch_ids: Collection[str] = ()

    @property
    def is_for_calls(self) -> bool:
        """Whether a run is of no interest but for its calls."""
        return bool(self.statuses or self.tools or self.turns or self.batch_ids)

    def narrow(self, run: LoggedRun) -> LoggedRun | None:
        """The run with only the calls that match, or `None` if neither it nor they do."""
        calls = [call for call in run.calls if self._wants(run, call)]
        if calls or (not self.is_for_calls and self._covers(run) and self._fits(run.metadata)):
            return run.model_copy(update={"calls": calls})
        return None

    def search(
        self, home: Path, policy: SpillPolicy, on_damage: Callable[[ConfigError], None]
    ) -> Iterator[LoggedRun]:
        """The runs that match, narrowed. The log that was written last comes first."""
        for path in local_logs(home, self.since):
            try:
                run = self.narrow(read_log(path, policy))
            except ConfigError as error:
                if path.exists():  # or it was pruned just now
                    on_damage(error)
            else:
                if run:
                    yield run

    def _wants(self, run: LoggedRun, call: LoggedCall) -> bool:
        return (
            (not self.statuses or call.status in self.statuses)
            and (not self.tools or call.tool in self.tools)
            and (not self.turns or call.turn in self.turns)
            and (not self.batch_ids or call.batch_id in self.batch_ids)
            and self._covers(call)
            and self._fits(call.turn_metadata, run.metadata)
        )

    def _fits(self, *metadata: dict[str, Any]) -> bool:
        return all(
            any(key in each and as_typed(each[key]) == value for each in metadata)
            for key, value in self.metadata.items()
        )

    def _covers(self, logged: LoggedRun | LoggedCall) -> bool:
        latest = logged.ended or logged.started
        if self.since and latest and latest < self.since:
            return False
        # A log that names no scope is not one whose scope is `None`.
        return not self.scopes or (
            "scope" in logged.model_fields_set and logged.scope in self.scopes
        )


def as_typed(value: Any) -> str:
    """A value of metadata as it is written on a command line."""
    return value if isinstance(value, str) else to_json(value)


def parse_moment(text: str) -> datetime:
    """An age, or a date or time in ISO 8601, which is local unless it names its zone."""
    with suppress(ConfigError, OverflowError):
        return now() - parse_age(text)
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).astimezone()
    raise ConfigError(
        f"'{label(text)}' is neither an age nor a time; "
        "write 30m, 2h or 7d, or a date as in 2026-03-01 or 2026-03-01T14:30"
    )

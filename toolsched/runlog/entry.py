"""`LogEntry`: a call as the log and the run's summary know it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from toolsched.runlog.log import now
from toolsched.spill.spiller import Spiller
from toolsched.values.text import label


class Cause(NamedTuple):
    """Why a call waits. `resource` comes from its arguments, so shapers may have a say in it."""

    text: str
    resource: str = ""
    call: "LogEntry | None" = None  # the one that it waits for

    def __str__(self) -> str:
        return f"{self.text} for {self.resource}" if self.resource else self.text


@dataclass(slots=True, eq=False)
class LogEntry:
    """`spill` is the tool's setting: its own cap, or whether the model's copy has one."""

    number: int
    id: str
    tool: str
    parent: "LogEntry | None"
    spill: bool | int
    task_run_id: UUID
    spiller: Spiller  # that of its scope and its turn
    arguments: str = "{}"
    preview: str = ""  # the same, shaped and bounded
    secrets: frozenset[str] = field(default=frozenset(), repr=False)  # no record may quote them
    traceback: str = ""  # shaped and bounded by the time that the publisher hears of it
    waited_for: list[tuple[int, str]] = field(default_factory=list)  # numbers and ids
    cause: Cause | None = None  # of its longest wait
    longest_wait: float = 0
    is_shown: bool = False  # as waiting, so the recorder must show its end too
    is_failure: bool = False
    why: str = ""
    arrived: datetime = field(default_factory=now)
    started: datetime | None = None
    ended: datetime | None = None
    is_resumed: bool = False
    approval: dict[str, Any] | None = None  # its id, and any answer
    future: Any = None  # the recorder's own, by which later calls name it

    def __str__(self) -> str:
        return f"'{label(self.id)}' ({label(self.tool)})"

    @property
    def scope(self) -> str | None:
        return self.spiller.scope

    @property
    def wait(self) -> float:
        """Seconds from its arrival to its start, or else to its end."""
        return max(0.0, ((self.started or self.ended or now()) - self.arrived).total_seconds())

    def note_wait(self, seconds: float, cause: Cause | None) -> None:
        if cause and seconds >= self.longest_wait:
            # Without the other call, or one entry would keep a whole chain alive.
            self.cause, self.longest_wait = Cause(cause.text, cause.resource), seconds

    @property
    def label(self) -> str:
        return "dispatch" if self.parent else "result"

    def cap(self, default: int | None) -> int | None:
        """A policy with no cap turns spill off, whatever the tool says."""
        return default if default is None or isinstance(self.spill, bool) else self.spill

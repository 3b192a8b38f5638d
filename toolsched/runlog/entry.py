"""`LogEntry` and `TurnEntry`: a call and its turn, as the log and the Prefect UI know them."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from toolsched.runlog.labels import RunLabels
from toolsched.runlog.log import now
from toolsched.spill.spiller import Saved, Spiller
from toolsched.values.text import label


class Cause(NamedTuple):
    """Why a call waits. `resource` comes from its arguments, so shapers may have a say in it."""

    text: str
    resource: str = ""
    call: "LogEntry | None" = None  # the one that it waits for
    is_elsewhere: bool = False  # it waits for the scope's leases, which other processes may hold

    def __str__(self) -> str:
        return f"{self.text} for {self.resource}" if self.resource else self.text


@dataclass(slots=True, eq=False)
class TurnEntry:
    """One batch of a run. Batches are numbered from 1, in the order of their first calls."""

    number: int
    batch_id: str | None
    labels: RunLabels
    is_whole_run: bool  # so that its number tells nothing
    run: Callable[[], str]  # names its run to an operator
    is_logged: bool = False  # its labels are in the log
    has_failures: bool = False

    def __str__(self) -> str:
        """As in "turn 7 'checkout', batch_id c-7". Empty if there is nothing to tell."""
        name = f"'{self.labels.name}'" if self.labels.name else ""
        title = name if self.is_whole_run else f"turn {self.number} {name}".rstrip()
        batch = f"batch_id {label(self.batch_id, 100)}" if self.batch_id else ""
        return ", ".join(filter(None, [title, batch]))


@dataclass(slots=True, eq=False)
class LogEntry:
    """One call. `spill` is the tool's setting: its own cap, or whether the model's copy has one."""

    number: int
    turn: TurnEntry
    id: str
    tool: str
    parent: "LogEntry | None"
    spill: bool | int
    task_run_id: UUID
    spiller: Spiller  # that of its scope and its turn
    arguments: str = "{}"
    preview: str = ""  # the same, shaped and bounded
    saved_arguments: Saved | None = None  # the same, shaped and whole, once the store has them
    secrets: frozenset[str] = field(default=frozenset(), repr=False)  # no record may quote them
    traceback: str = ""  # shaped and bounded by the time that the publisher hears of it
    waited_for: list[tuple[int, str]] = field(default_factory=list)  # numbers and ids
    cause: Cause | None = None  # of its longest wait
    holder: str = ""  # the other turn or run behind that cause. No model or customer is told it
    longest_wait: float = 0
    is_shown: bool = False  # as waiting, so the recorder must show its end too
    is_failure: bool = False
    why: str = ""
    arrived: datetime = field(default_factory=now)
    started: datetime | None = None
    ended: datetime | None = None
    code_ended: Future[Any] | None = None  # if a write's code runs on after the call has ended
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
            self.cause, self.longest_wait = cause._replace(call=None), seconds
            self.holder = self.holder_behind(cause)

    def holder_behind(self, cause: Cause) -> str:
        """The turn and run of the call that this one waits for, unless that is in its own turn."""
        if not cause.call or (turn := cause.call.turn) is self.turn:
            return self.holder if cause.is_elsewhere else ""
        return turn.run() if turn.is_whole_run else f"{turn} of {turn.run()}"

    @property
    def label(self) -> str:
        return "dispatch" if self.parent else "result"

    def cap(self, default: int | None) -> int | None:
        """A policy with no cap turns spill off, whatever the tool says."""
        return default if default is None or isinstance(self.spill, bool) else self.spill

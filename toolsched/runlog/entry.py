"""`Entry`: a call as the lane, the log and the run's summary know it."""

from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID


@dataclass(slots=True, eq=False)
class Entry:
    """`spill` is the tool's setting: its own cap, or whether the model's copy has one."""

    number: int
    id: str
    tool: str
    parent: "Entry | None"
    spill: bool | int
    task_run_id: UUID
    arguments: str = "{}"
    waited_for: list[tuple[int, str]] = field(default_factory=list)  # numbers and ids
    slot_wait: float = 0
    why: str = ""
    started: datetime | None = None
    ended: datetime | None = None

    @property
    def label(self) -> str:
        return "dispatch" if self.parent else "result"

    def cap(self, default: int | None) -> int | None:
        """A policy with no cap turns spill off, whatever the tool says."""
        return default if default is None or isinstance(self.spill, bool) else self.spill

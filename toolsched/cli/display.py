"""What `toolsched run` shows on a terminal while its calls run."""

from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn

from toolsched.cli.terminal import err, glimpse
from toolsched.events.event import Event
from toolsched.values.text import label

_MOST_LINES = 8


class Display:
    """A line for the batch, and one for each of the latest calls to report progress."""

    def __init__(self, calls: int) -> None:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False)
        self.live = Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
        self._calls = calls
        self._settled = 0
        self._batch = self.live.add_task("")
        self._lines: dict[str, TaskID] = {}
        self.say("starting")

    def say(self, latest: str) -> None:
        self.live.update(self._batch, description=f"{self._settled}/{self._calls} {latest}")

    def hear(self, event: Event) -> None:
        id_ = event.call_id or ""
        name = f"{label(event.tool or '', 30)} {label(id_, 30)}"
        if event.kind == "start":
            self.say(f"{name}: running")
        elif event.kind == "progress":
            amount = "/".join(f"{n:,.10g}" for n in (event.done, event.total) if n is not None)
            self._show(id_, f"{name}: {amount} {glimpse(event.message or '')}")
        elif event.result:
            self._settled += not event.parent_id
            self.say(f"{name}: {event.result.status}")
            if id_ in self._lines:
                self.live.remove_task(self._lines.pop(id_))

    def _show(self, id_: str, text: str) -> None:
        if id_ not in self._lines:
            if len(self._lines) == _MOST_LINES:
                self.live.remove_task(self._lines.pop(next(iter(self._lines))))
            self._lines[id_] = self.live.add_task(text)
        self.live.update(self._lines[id_], description=text)

"""What `toolsched run` shows on a terminal while its calls run."""

from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn

from toolsched.cli.terminal import err, glimpse
from toolsched.core.calls import Call, Result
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

    @property
    def hooks(self) -> dict[str, object]:
        """For the scheduler."""
        names = () if self.live.disable else ("on_start", "on_progress", "on_result")
        return {name: getattr(self, name) for name in names}

    def say(self, latest: str) -> None:
        self.live.update(self._batch, description=f"{self._settled}/{self._calls} {latest}")

    def on_start(self, call: Call) -> None:
        self.say(f"{_name(call)}: running")

    def on_progress(self, call: Call, done: float, total: float | None, message: str) -> None:
        amount = f"{done:,.10g}" if total is None else f"{done:,.10g}/{total:,.10g}"
        text = f"{_name(call)}: {amount} {glimpse(message)}"
        if call.id not in self._lines:
            if len(self._lines) == _MOST_LINES:
                self.live.remove_task(self._lines.pop(next(iter(self._lines))))
            self._lines[call.id] = self.live.add_task(text)
        self.live.update(self._lines[call.id], description=text)

    def on_result(self, result: Result) -> None:
        self._settled += 1
        self.say(f"{_name(result)}: {result.status}")
        for id_ in list(self._lines):  # a program's sub-calls end with it
            if result.id in (id_, id_.rpartition(".")[0]):
                self.live.remove_task(self._lines.pop(id_))


def _name(call: Call | Result) -> str:
    return f"{label(call.name, 30)} {label(call.id, 30)}"

"""How a running tool says how far it is, to whoever listens in its context."""

from contextvars import ContextVar
from typing import Protocol


class Progress(Protocol):
    """Marks the parameter through which a tool says how far it is, from any thread."""

    def __call__(self, done: float, total: float | None = None, message: str = "") -> None: ...


_report: ContextVar[Progress | None] = ContextVar("toolsched progress", default=None)


def report_to(report: Progress | None) -> None:
    """Send the progress of this context there. It is called on any thread, and must not block."""
    _report.set(report)


def reporter() -> Progress:
    """Where the progress of this context goes."""
    return _report.get() or _ignore


def _ignore(done: float, total: float | None = None, message: str = "") -> None:
    pass

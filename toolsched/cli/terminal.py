"""Output for people. Text from a model or a tool is never read as markup or as an escape."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from toolsched.values.text import label, printable, printable_json, utf8

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_COLOURS = {
    "ok": "green",
    "error": "red",
    "skipped": "yellow",
    "interrupted": "magenta",
    "pending": "cyan",
}


class Notes(logging.Handler):
    """Shows the library's log messages, dimmed, on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        err.print(printable(record.getMessage()), style="dim", soft_wrap=True)


def complain(message: str) -> None:
    err.print(Text.assemble(("error: ", "bold red"), printable(message)), soft_wrap=True)


def warn(message: str) -> None:
    err.print(printable(message), soft_wrap=True)


def say(message: str) -> None:
    out.print(printable(message), soft_wrap=True)


def emit(text: str) -> None:
    """Output for programs: UTF-8 whatever the locale."""
    sys.stdout.buffer.write(utf8(text) + b"\n")
    sys.stdout.flush()


def emit_json(value: object) -> None:
    emit(printable_json(value))


def table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def lines(*headers: str, wide: str) -> Table:
    """A table in which only the column `wide` gives way to a narrow terminal."""
    columns = (Column(each, overflow="fold", no_wrap=each != wide) for each in headers)
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False
    )


def clipped(text: str) -> Text:
    """A cell that is cut short where others would wrap."""
    return Text(label(text, 300), no_wrap=True, overflow="ellipsis")


def status(value: str) -> Text:
    return Text(value, style=_COLOURS.get(value, "cyan"))


def glimpse(text: str, width: int = 90) -> str:
    return label(" ".join(text[: 4 * width].split()), width)


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send what tools and their subprocesses print to stderr, so that stdout holds only ours."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)

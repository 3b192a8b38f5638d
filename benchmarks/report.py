"""What a part of the benchmark is given, and the tables and targets that it gives back."""

import operator
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

_BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Options:
    rounds: int = 3
    conversations: int = 50  # and ten times as many
    calls: int = 1000  # the same
    idle_seconds: float = 60
    thorough: bool = False
    chart: Path | None = None


@dataclass(frozen=True)
class Table:
    """Prints as Markdown. Columns of figures are aligned to the right."""

    header: list[str]
    rows: list[list[str]]

    def __str__(self):
        columns = zip(*self.rows, strict=True)
        rule = ["--:" if all(c[:1] in "0123456789" for c in each) else "---" for each in columns]
        header, *rows = (f"| {' | '.join(cells)} |" for cells in (self.header, *self.rows))
        return "\n".join([header, f"|{'|'.join(rule)}|", *rows])


@dataclass(frozen=True)
class Target:
    what: str
    result: float
    bound: str
    limit: float

    @property
    def is_met(self):
        return _BOUNDS[self.bound](self.result, self.limit)

    @property
    def row(self):
        return [self.what, f"{self.result:.4g}", f"{self.bound} {self.limit:.3g}"]


def findings_of(name, part, options):
    """The tables and targets of a part. One that breaks has none, and the others go on."""
    began = time.monotonic()
    try:
        return list(part(options))
    except Exception:
        traceback.print_exc()
        return []
    finally:
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)

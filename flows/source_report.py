"""An ordinary flow around a batch: one task feeds the calls, and another uses their results."""

from pathlib import Path
from typing import Any

from prefect import flow, task

from examples.file_tools import grep
from toolsched import Call, Scheduler
from toolsched.integrations.prefect import spill_result, submit

SEARCHES = {"classes": r"^\s*class ", "functions": r"^\s*(async )?def "}


@task
def find_package() -> str:
    return min(Path().glob("*/py.typed")).parent.name


@task(on_completion=[spill_result()])
def write_report(found: list[Any]) -> str:
    return "\n\n".join(
        f"# {heading}\n{lines}" for heading, lines in zip(SEARCHES, found, strict=True)
    )


@flow
def source_report() -> None:
    """Lists the classes and functions of this project. The report is large enough to spill."""
    package = find_package.submit()
    calls = [
        Call(id=heading, name="grep", arguments={"folder": package, "pattern": pattern})
        for heading, pattern in SEARCHES.items()
    ]
    with Scheduler([grep]) as scheduler:
        found = submit(scheduler, calls)
        write_report(found)

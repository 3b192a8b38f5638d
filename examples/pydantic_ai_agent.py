"""A Pydantic AI agent that edits one file ten times in one message, and loses no edit.

Needs `pip install '.[pydantic-ai]'`. The model is scripted, so it needs no key.
"""

import tempfile
from pathlib import Path

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from toolsched import Hints, Scheduler
from toolsched.integrations.pydantic_ai import ScheduledTools


def scripted(messages, info):
    if len(messages) > 1:
        return ModelResponse([TextPart(f"The file says: {messages[-1].parts[-1].content}")])
    edits = [ToolCallPart("append", {"text": str(digit)}) for digit in range(10)]
    return ModelResponse([*edits, ToolCallPart("show")])


scheduler = Scheduler([])
scheduled = ScheduledTools(scheduler, hints={"show": Hints(read_only=True)})
agent = Agent(FunctionModel(scripted), deps_type=Path, capabilities=[scheduled])


@agent.tool
def append(ctx: RunContext[Path], text: str) -> None:
    """Add text to the file."""
    ctx.deps.write_text(ctx.deps.read_text() + text)


@agent.tool
def show(ctx: RunContext[Path]) -> str:
    """Read the file."""
    return ctx.deps.read_text()


with tempfile.TemporaryDirectory() as folder, scheduler.open() as run:
    (notes := Path(folder, "notes.txt")).touch()
    print(agent.run_sync("Write the digits.", deps=notes).output)
    print(run.url)

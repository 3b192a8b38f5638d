"""An OpenAI Agents SDK agent that edits one file ten times in one message, and loses no edit.

Needs `pip install '.[openai-agents]'`. The model is scripted, so it needs no key.
"""

import tempfile
from pathlib import Path

from agents import Agent, RunContextWrapper, Runner, function_tool, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from toolsched import Hints, Scheduler
from toolsched.integrations.openai_agents import MessageOrder, scheduled_tools

set_tracing_disabled(True)  # or the SDK sends traces to OpenAI


@function_tool
def append(ctx: RunContextWrapper[Path], text: str) -> None:
    """Add text to the file."""
    ctx.context.write_text(ctx.context.read_text() + text)


@function_tool
def show(ctx: RunContextWrapper[Path]) -> str:
    """Read the file."""
    return ctx.context.read_text()


def report(request):
    return [assistant_message(f"The file says: {request.input[-1]['output']}")]


edits = [function_call("append", {"text": str(n)}, call_id=f"edit-{n}") for n in range(10)]
look = function_call("show", {}, call_id="look")

scheduler = Scheduler([])
agent = Agent(
    "Scribe",
    model=ScriptedModel([[*edits, look], ModelStep.respond(report)]),
    tools=scheduled_tools(scheduler, [append, show], hints={"show": Hints(read_only=True)}),
    hooks=MessageOrder(),
)

with tempfile.TemporaryDirectory() as folder, scheduler.open() as run:
    (notes := Path(folder, "notes.txt")).touch()
    print(Runner.run_sync(agent, "Write the digits.", context=notes).final_output)
    print(run.url)

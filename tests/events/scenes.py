"""What test_tracing.py looks at. Each scene is a span. The metrics are printed at the end."""

import json
import os
import sys
from pathlib import Path

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from tests.support.batches import calls, values
from tests.support.gateways import serve, upstream
from toolsched import Scheduler
from toolsched.integrations.pydantic_ai import ScheduledTools

metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
span = trace.get_tracer("host").start_as_current_span


def add(text: str) -> str:
    with span("its own work"):
        return text


def fail():
    raise KeyError("private")


def own() -> None:
    pass


for backend in ("inprocess", "prefect"):
    with Scheduler([add, fail], backend=backend, scope=None) as scheduler, span(backend):
        scheduler.execute(calls(("add", {"text": "private"}), "fail", "nonsuch"))

os.environ["TOOLSCHED_BACKEND"] = "inprocess"
folder, traced = Path(sys.argv[1]), {name: os.environ[name] for name in ("PYTHONPATH", "SPANS")}
command, *args = serve(folder, {"up": upstream() | {"env": traced}})
gate = {"command": command, "args": args, "cwd": str(folder), "env": dict(os.environ)}
with (
    Scheduler([], mcp={"mcpServers": {"gate": gate}}, code_mode=True) as scheduler,
    span("gateway"),
):
    values(
        scheduler.execute(
            calls(("run_code", {"code": "await gate__up__repeat(word='a', times=1)"}))
        )
    )

Agent.instrument_all()
with span("framework"):
    model = TestModel(call_tools=["add", "own"])
    Agent(model, tools=[own], capabilities=[ScheduledTools(Scheduler([add]))]).run_sync("Go.")

(resource,) = json.loads(reader.get_metrics_data().to_json())["resource_metrics"]
(ours,) = (each for each in resource["scope_metrics"] if each["scope"]["name"] == "toolsched")
print(json.dumps(ours["metrics"]))

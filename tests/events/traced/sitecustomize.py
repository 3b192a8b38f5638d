"""On PYTHONPATH, this has every Python process append its spans to the file that SPANS names."""

import os
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

exporter = ConsoleSpanExporter(
    out=Path(os.environ["SPANS"]).open("a"),  # noqa: SIM115
    formatter=lambda span: span.to_json(indent=None) + "\n",
)
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

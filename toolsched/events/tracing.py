"""A span and a duration for each call, by OpenTelemetry's conventions for generative AI.

Neither holds arguments, results or the text of an error.
"""

from datetime import datetime
from typing import Any

from opentelemetry import context, metrics, trace

from toolsched.core.calls import Outcome
from toolsched.events.event import Event, details_of
from toolsched.runlog.entry import LogEntry
from toolsched.values.text import label

_OPERATION = "execute_tool"
_WAIT = "toolsched.wait"  # every span of ours has it
_BUCKETS = [0.01 * 2**step for step in range(14)]

_tracer = trace.get_tracer("toolsched")
_duration = metrics.get_meter("toolsched").create_histogram(
    "gen_ai.execute_tool.duration",
    unit="s",
    description="The duration of a single tool execution.",
    explicit_bucket_boundaries_advisory=_BUCKETS,
)


def is_wanted() -> bool:
    """Whether an SDK has been set up. The providers of the API package do nothing."""
    providers = trace.get_tracer_provider(), metrics.get_meter_provider()
    api = "opentelemetry.trace", "opentelemetry.metrics"
    return not all(type(each).__module__.startswith(api) for each in providers)


class CallSpan:
    """A listener of one call. It is called in the call's own context, and makes its span current.

    Where a framework has already made a span for the call, it adds to that one instead.
    """

    def __init__(self, *, has_task_run: bool) -> None:
        self._has_task_run = has_task_run
        self._span: trace.Span | None = None
        self._is_ours = True

    def __call__(self, event: Event) -> None:
        details = details_of(event)
        if details.entry and event.kind in ("start", "result"):
            self._span = self._span or self._start(details.entry)
            if details.outcome:
                self._end(self._span, details.entry, details.outcome)

    def _start(self, entry: LogEntry) -> trace.Span:
        tool, current = label(entry.tool, 200), trace.get_current_span()
        own: dict[str, Any] = {_WAIT: entry.wait}
        own |= {"toolsched.wait.cause": entry.cause.text} if entry.cause else {}
        own |= {"toolsched.scope": entry.scope} if entry.scope else {}
        own |= {"prefect.task_run.id": str(entry.task_run_id)} if self._has_task_run else {}
        if _is_about(current, entry):
            self._is_ours = False
            current.set_attributes(own)
            return current
        own |= {"gen_ai.operation.name": _OPERATION, "gen_ai.tool.name": tool}
        own |= {"gen_ai.tool.call.id": label(entry.id, 200)} if entry.id else {}
        span = _tracer.start_span(
            f"{_OPERATION} {tool}",
            attributes=own | {"gen_ai.tool.type": "function"},
            start_time=_nanoseconds(entry.started or entry.ended),
        )
        context.attach(trace.set_span_in_context(span))  # the context ends with the call
        return span

    def _end(self, span: trace.Span, entry: LogEntry, outcome: Outcome) -> None:
        kind = {"error": outcome.kind or "_OTHER", "interrupted": "Interrupted"}.get(outcome.status)
        failure = {"error.type": label(kind)} if kind else {}
        span.set_attributes({"toolsched.status": outcome.status, **failure})
        if entry.is_resumed:
            span.set_attribute("toolsched.resumed", True)
        if failure:
            span.set_status(trace.StatusCode.ERROR)
        if entry.started and entry.ended:
            about = {"gen_ai.tool.name": label(entry.tool, 200), "gen_ai.tool.type": "function"}
            _duration.record((entry.ended - entry.started).total_seconds(), about | failure)
        if self._is_ours:
            span.end(_nanoseconds(entry.ended))


def _is_about(span: trace.Span, entry: LogEntry) -> bool:
    """Whether this is a framework's own span for the call, with the call's id or else its tool."""
    attributes = getattr(span, "attributes", None) or {}
    if _WAIT in attributes or getattr(span, "kind", None) is not trace.SpanKind.INTERNAL:
        return False
    if attributes.get("gen_ai.operation.name") == _OPERATION:
        id_ = attributes.get("gen_ai.tool.call.id")
        return bool(id_ == entry.id if id_ else attributes.get("gen_ai.tool.name") == entry.tool)
    return False


def _nanoseconds(time: datetime | None) -> int | None:
    return round(time.timestamp() * 1e6) * 1000 if time else None

"""Run a language model's tool calls on Prefect, as fast as is safe."""

from toolsched.core.approvals import Approval, Ask
from toolsched.core.calls import Call, Hints, Media, Reply, Result, Spill
from toolsched.core.errors import (
    ApprovalError,
    CallError,
    ConfigError,
    Pending,
    PlanError,
    RunCancelled,
    ServerError,
    StoreError,
    StreamError,
    ToolError,
    ToolschedError,
    TurnError,
)
from toolsched.core.plan import Plan, PlanItem
from toolsched.events.event import Event
from toolsched.run import Run
from toolsched.runlog.replay import LoggedCall, LoggedRun
from toolsched.runlog.shapers import Record, required
from toolsched.scheduler import Scheduler
from toolsched.spill.policy import SpillPolicy
from toolsched.tools.claims import paths
from toolsched.tools.code.program import CodeLimits
from toolsched.tools.progress import Progress
from toolsched.tools.signature import IdempotencyKey, ToolContext
from toolsched.tools.tool import Tool, tool

__all__ = [
    "Approval",
    "ApprovalError",
    "Ask",
    "Call",
    "CallError",
    "CodeLimits",
    "ConfigError",
    "Event",
    "Hints",
    "IdempotencyKey",
    "LoggedCall",
    "LoggedRun",
    "Media",
    "Pending",
    "Plan",
    "PlanError",
    "PlanItem",
    "Progress",
    "Record",
    "Reply",
    "Result",
    "Run",
    "RunCancelled",
    "Scheduler",
    "ServerError",
    "Spill",
    "SpillPolicy",
    "StoreError",
    "StreamError",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolschedError",
    "TurnError",
    "paths",
    "required",
    "tool",
]

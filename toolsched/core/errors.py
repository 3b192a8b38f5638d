"""The errors that toolsched raises, and the ones a tool raises to word its own failure."""

from collections.abc import Sequence
from concurrent.futures import Future

from toolsched.core.calls import Reply, Result, approvals_of
from toolsched.values.text import label


class ToolschedError(Exception):
    """The base of every error that toolsched raises on purpose."""


class PlanError(ToolschedError, ValueError):
    """The batch cannot be run as written. No call has started."""


class ConfigError(ToolschedError, ValueError):
    """A setting, a tool or an input file is wrong."""


class ServerError(ToolschedError):
    """The Prefect server cannot be started or reached."""


class StoreError(ToolschedError):
    """The store refused an operation, or did not answer in time."""


class ApprovalError(ToolschedError):
    """The approval is unknown, or was answered or withdrawn before."""


class TurnError(ToolschedError):
    """Another delivery of the turn is still running it. Send it again to get its results."""


class RunCancelled(ToolschedError):
    """The flow run was cancelled on the Prefect server. Every call has been settled."""


class StreamError(ToolschedError):
    """A provider's stream broke. `reply` answers the calls that had arrived."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message)
        self.reply = reply


class CallError(ToolschedError):
    """Raised by the Prefect future of a call that is not `ok`. `result` is the call's."""

    def __init__(self, result: Result) -> None:
        # Prefect logs an error's repr, so that must not have the result, whose link has a key.
        super().__init__(f"call '{label(result.id)}' ({label(result.name)}): {result.output}")
        self.result = result

    def __reduce__(self) -> tuple[type["CallError"], tuple[Result]]:
        return CallError, (self.result,)


class ToolError(ToolschedError):
    """Raised by a tool to fail with exactly this text, without the name of an exception type."""


class Pending(Exception):
    """Raised by a tool whose own batch waits for approval, so that the tool's call waits too.

    The call comes back `pending`, with those approvals. When its turn is resumed, the tool runs
    again from its start.

    Args:
        reply: The inner `Reply`, or the results of the inner `execute`.
    """

    def __init__(self, reply: Reply | Sequence[Result]) -> None:
        super().__init__("a batch of the tool waits for a person's approval")
        self.approvals = reply.pending if isinstance(reply, Reply) else approvals_of(reply)
        if not self.approvals:
            raise ValueError("nothing in that reply is pending; raise Pending only if something is")


class ToolInterrupted(ToolError):
    """Raised by a tool that lost sight of its work, which may or may not have taken effect."""

    ongoing: Future[None] | None = None
    """Done once that work is taken to have ended. The call keeps its hold until then."""

"""What a scheduler brings to each of its runs. Importing this loads no Prefect."""

import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from toolsched.core.approvals import Approval, Ask
from toolsched.core.calls import Call, Result
from toolsched.runlog.shapers import Shaper
from toolsched.spill.store import Store
from toolsched.tools.offer import Offer
from toolsched.tools.signature import context_parameters
from toolsched.tools.toolbox import Toolbox
from toolsched.turns.questions import Answer

if TYPE_CHECKING:
    from toolsched.settings import Settings

ENDED = "the run has ended; call scheduler.open() for another"

Verdict = Call | Ask | str | bool | None
BeforeCall = Callable[..., Verdict | Awaitable[Verdict]]  # a `Call`, and any `ToolContext`
OnStart = Callable[[Call], object]
OnProgress = Callable[[Call, float, float | None, str], object]
OnResult = Callable[[Result], object]


class Default(Enum):
    """Stands for an argument that was left out, where `None` has a meaning of its own."""

    SETTING = "the setting"


@dataclass(eq=False)
class Config:
    settings: "Settings"
    toolbox: Toolbox
    store: Store
    shapers: Sequence[Shaper]
    before_call: BeforeCall | None
    on_result: OnResult | None
    on_start: OnStart | None
    on_progress: OnProgress | None
    offer: Offer | None
    on_question: Callable[[Approval, Future[Answer]], object] | None = None  # as a wait begins

    def toolbox_for(self, context: Any) -> Toolbox:
        """The tools that exist for this context."""
        return self.offer.toolbox(self.toolbox, context) if self.offer else self.toolbox

    @cached_property
    def context_parameters(self) -> list[str]:
        """Those of `before_call`."""
        return context_parameters(self.before_call) if self.before_call else []


@dataclass(frozen=True)
class Options:
    """What one batch is run with."""

    context: Any
    cancel: threading.Event | None
    batch_id: str | None = None
    scope: str | Default | None = Default.SETTING  # that of its run

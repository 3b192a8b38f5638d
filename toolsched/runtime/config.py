"""What a scheduler brings to each of its runs. Importing this loads no Prefect."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from toolsched.core.approvals import Ask
from toolsched.core.calls import Call
from toolsched.events.listeners import Listener
from toolsched.runlog.shapers import Shaper
from toolsched.runtime.options import Options
from toolsched.spill.store import Store
from toolsched.tools.offer import Offer
from toolsched.tools.signature import context_parameters
from toolsched.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from toolsched.settings import Settings

ENDED = "the run has ended; call scheduler.open() for another"

Verdict = Call | Ask | str | bool | None
BeforeCall = Callable[..., Verdict | Awaitable[Verdict]]  # a `Call`, and any `ToolContext`


@dataclass(eq=False)
class Config:
    settings: "Settings"
    toolbox: Toolbox
    store: Store
    shapers: Sequence[Shaper]
    before_call: BeforeCall | None
    hooks: Sequence[Listener]
    offer: Offer | None

    def toolbox_for(self, context: Any) -> Toolbox:
        """The tools that exist for this context."""
        return self.offer.toolbox(self.toolbox, context) if self.offer else self.toolbox

    def follows_references(self, options: Options) -> bool:
        return self.settings.references if options.references is None else options.references

    @cached_property
    def context_parameters(self) -> list[str]:
        """Those of `before_call`."""
        return context_parameters(self.before_call) if self.before_call else []

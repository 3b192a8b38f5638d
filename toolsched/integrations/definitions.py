"""The scheduler's tools, as an agent's model is told of them."""

from functools import lru_cache
from typing import Any

from toolsched.formats import anthropic
from toolsched.formats.common import Json
from toolsched.formats.limits import STRICTEST
from toolsched.formats.offer import offer
from toolsched.run import current_run
from toolsched.scheduler import Scheduler
from toolsched.tools.code.program import Program
from toolsched.tools.toolbox import Toolbox


class Definitions:
    """Definitions by name. `all` has every tool's, whatever `Scheduler(offer=)` says."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._config = scheduler._config
        self._of = lru_cache(maxsize=256)(portable_definitions)
        self.all = self._of(self._config.toolbox)
        self.vary_by_context = self._config.offer is not None

    def offered_to(self, context: Any) -> dict[str, Json]:
        """The definitions for an agent's context or, if it has none, for the open run's."""
        run = current_run(self._config) if context is None else None
        return self._of(self._config.toolbox_for(run._context if run else context))

    def fixed_description(self, name: str) -> str:
        """A description fit for every context: it names no tool that `offer` may hide."""
        tool = self._config.toolbox.by_alias[name]
        if self.vary_by_context and isinstance(tool, Program):
            return tool.description_without_tools
        return str(self.all[name]["description"])


def portable_definitions(toolbox: Toolbox) -> dict[str, Json]:
    """Definitions by name, in Anthropic's shape and within the limits of every provider."""
    return {each["name"]: each for each in offer(toolbox.by_alias, anthropic, STRICTEST)}

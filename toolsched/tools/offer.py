"""`Scheduler(offer=)`: which tools exist for a context, such as a tenant."""

import logging
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

from toolsched.core.errors import ConfigError
from toolsched.threads import is_async
from toolsched.tools.code.program import CodeLimits, Program
from toolsched.tools.toolbox import Toolbox
from toolsched.values.text import label

logger = logging.getLogger("toolsched")


class Offer:
    """A tool that is not offered is in no definition, program or advice, and cannot be called."""

    def __init__(
        self, rule: Callable[[str, Any], object], read_only: Collection[str], limits: CodeLimits
    ) -> None:
        if not callable(rule) or is_async(rule):
            raise ConfigError("offer takes a plain function of a tool's name and the context")
        self._rule = rule
        self._read_only = read_only
        self._limits = limits
        self._narrowed = lru_cache(maxsize=256)(self._narrow)

    def toolbox(self, whole: Toolbox, context: Any) -> Toolbox:
        return self._narrowed(whole, tuple(n for n in whole.by_name if self._offers(n, context)))

    def _offers(self, name: str, context: Any) -> bool:
        try:
            return bool(self._rule(name, context))
        except Exception as error:  # its message may quote the context
            kind = type(error).__name__
            logger.warning("offer raised %s, so '%s' is not offered.", kind, label(name))
            return False

    def _narrow(self, whole: Toolbox, names: tuple[str, ...]) -> Toolbox:
        offered = [whole.by_name[name] for name in names]
        tools = [tool for tool in offered if not isinstance(tool, Program)]
        program = [Program(tools, self._limits)] if len(tools) < len(offered) else []
        return Toolbox([*tools, *program], self._read_only, {})

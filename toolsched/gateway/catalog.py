"""`Catalog`: keeps the scheduler's tools in step with the upstreams'."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Sequence
from functools import partial

from toolsched.core.errors import ConfigError
from toolsched.gateway.upstream import Upstream
from toolsched.mcp.tool import McpTool, check_names
from toolsched.scheduler import Scheduler, set_tools
from toolsched.threads import supervised
from toolsched.tools.tool import AnyTool
from toolsched.values.text import printable

logger = logging.getLogger("toolsched")


class Catalog:
    """The tools that the gateway offers. `on_change` is called whenever they change."""

    def __init__(
        self,
        scheduler: Scheduler,
        own: Sequence[AnyTool],
        upstreams: Sequence[Upstream],
        on_change: Callable[[], None],
    ) -> None:
        self.by_name = {tool.name: tool for tool in scheduler.tools}
        self._scheduler = scheduler
        self._own = own
        self._on_change = on_change
        self._served: dict[Upstream, list[McpTool]] = {each: [] for each in upstreams}
        self._faults = {each: f"the MCP server '{each.name}' is starting" for each in upstreams}
        self._refreshing: dict[Upstream, asyncio.Task[None]] = {}
        self._stale: set[Upstream] = set()
        self._mistakes: list[ConfigError] | None = []  # gathered for `start` to raise, then `None`

    async def start(self, patience: float) -> None:
        """List the upstreams' tools. Those that take over `patience` seconds join later.

        Raises `ConfigError` for a clash of names or a mistaken override.
        """
        self._publish(self._served)
        self.retry()
        if self._refreshing:
            await asyncio.wait(self._refreshing.values(), timeout=patience)
        mistakes, self._mistakes = self._mistakes, None
        if mistakes:
            raise mistakes[0]

    def retry(self) -> None:
        """Try again, in the background, the upstreams that are down."""
        for upstream in self._faults.keys() - self._refreshing.keys():
            self.refresh(upstream)

    def refresh(self, upstream: Upstream) -> None:
        self._stale.add(upstream)
        if upstream not in self._refreshing:
            work = self._keep_up(upstream)
            self._refreshing[upstream] = asyncio.create_task(work, context=contextvars.Context())

    async def close(self) -> None:
        for task in (tasks := list(self._refreshing.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_up(self, upstream: Upstream) -> None:
        try:
            while upstream in self._stale:
                self._stale.remove(upstream)
                what = f"Listing the tools of the MCP server '{upstream.name}'"
                await supervised(what, partial(self._list, upstream))
        finally:
            del self._refreshing[upstream]

    async def _list(self, upstream: Upstream) -> None:
        """A list that cannot be had or used leaves the upstream with the tools that it had."""
        listed, fault = await upstream.list_tools()
        had = self._served[upstream]
        try:
            if not (fault or had):
                check_names(upstream, listed)
            if (listed or not fault) and listed != [tool.listed for tool in had]:
                tools = [McpTool(upstream, each) for each in listed]
                self._publish(self._served | {upstream: tools})
                self._on_change()
        except ConfigError as error:
            if self._mistakes is not None:
                self._mistakes.append(error)
                return
            fault = str(error)
        if not fault:
            self._faults.pop(upstream, None)
        elif fault != self._faults.get(upstream):
            self._faults[upstream] = fault
            logger.warning("Tools are missing, as %s", printable(fault))
        self._publish(self._served)

    def _publish(self, served: dict[Upstream, list[McpTool]]) -> None:
        tools = [*self._own, *(tool for each in served.values() for tool in each)]
        set_tools(self._scheduler, tools, {each.prefix: why for each, why in self._faults.items()})
        self._served = served
        self.by_name = {tool.name: tool for tool in self._scheduler.tools}

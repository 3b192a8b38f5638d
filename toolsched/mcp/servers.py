"""Starts and stops the configured MCP servers. Their connections live on a loop of their own."""

import asyncio
import atexit
import contextvars
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future

from toolsched.mcp.connection import Connection
from toolsched.mcp.entry import ServerConfig
from toolsched.mcp.overrides import ServerOverride
from toolsched.mcp.tool import McpTool, check_names
from toolsched.threads import after_fork, never_finalize, new_loop, start_thread
from toolsched.tools.tool import AnyTool
from toolsched.values.text import printable

logger = logging.getLogger("toolsched")


class McpServers:
    """A scheduler's running servers, and their `tools`.

    A server that fails to start is left out, with a warning, and `failures` has the reason under
    its prefix. A forked child connects anew, to each server that it calls.
    """

    def __init__(
        self, configs: Mapping[str, ServerConfig | None], overrides: Mapping[str, ServerOverride]
    ) -> None:
        self.tools: list[AnyTool] = []
        self.failures: dict[str, str] = {}
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, Future[None]] | None = None
        self._connections = [
            Connection(name, config, overrides.get(name, ServerOverride()), self._loop)
            for name, config in configs.items()
            if config
        ]
        _open.add(self)
        atexit.register(self.close)
        try:
            listings = {each: each.submit(each.list_tools) for each in self._connections}
            for server, listing in listings.items():
                listed, fault = listing.result()
                if fault:
                    self.failures[server.prefix] = fault
                    logger.warning("Tools are missing, as %s", printable(fault))
                else:
                    check_names(server, listed)
                self.tools += [McpTool(server, tool) for tool in listed]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the servers, if they still run. Calls in progress are interrupted."""
        if self not in _open:
            return
        _open.remove(self)
        atexit.unregister(self.close)
        loop = self._loop()
        asyncio.run_coroutine_threadsafe(self._close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        assert self._running
        self._running[1].result()
        loop.close()

    def start_afresh(self) -> None:
        never_finalize(self._running)
        self._lock, self._running = threading.Lock(), None
        for each in self._connections:
            each.start_afresh()

    def _loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._running:
                loop = new_loop()
                self._running = loop, contextvars.Context().run(start_thread, loop.run_forever)
            return self._running[0]

    async def _close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._connections))
        if callers := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(callers)


_open: set[McpServers] = set()


@after_fork
def _start_afresh() -> None:
    for each in _open:
        each.start_afresh()

"""`Relay`: finds the upstream for a request that is no tool call, and joins the upstreams' lists.

Prompts get their server's prefix, as tools do. Resources keep their URIs, since results cite them.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

from mcp import MCPError, types

from toolsched.core.errors import ToolError
from toolsched.gateway.caller import Json
from toolsched.gateway.shapes import relayed
from toolsched.gateway.upstream import Upstream
from toolsched.values.text import label, printable

logger = logging.getLogger("toolsched")

# By method: the capability, the key of the list, and the key that names an item.
LISTS = {
    "prompts/list": ("prompts", "prompts", "name"),
    "resources/list": ("resources", "resources", "uri"),
    "resources/templates/list": ("resources", "resourceTemplates", "uriTemplate"),
}


class Relay:
    """Serves prompts, resources and completions from the upstreams.

    A list waits `patience` seconds for an upstream, and then makes do with what it last gave.
    """

    def __init__(self, upstreams: Sequence[Upstream], patience: float) -> None:
        self._upstreams = upstreams
        self._patience = patience
        self._lists: dict[tuple[Upstream, str], list[Json]] = {}
        self._watchers: Counter[str] = Counter()

    async def listing(self, method: str) -> Json:
        capability, key, _ = LISTS[method]
        offering = self._offering(capability)
        await asyncio.gather(*(self._fetch(each, method) for each in offering))
        return relayed({key: [i for each in offering for i in self._lists.get((each, method), ())]})

    async def get_prompt(self, params: Json) -> Json:
        upstream, name = await self._prompt(params["name"])
        return await _first([upstream], "prompts/get", params | {"name": name})

    async def read_resource(self, params: Json) -> Json:
        if not (holders := await self._holders(uri := params["uri"])):
            raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": uri})
        return await _first(holders, "resources/read", params)

    async def complete(self, params: Json) -> Json:
        if (ref := params["ref"])["type"] == "ref/prompt":
            upstream, name = await self._prompt(ref["name"])
            owners: Sequence[Upstream] = [upstream]
            params = params | {"ref": ref | {"name": name}}
        else:
            owners = await self._holders(ref["uri"])
        if able := [each for each in owners if each.capabilities.completions is not None]:
            return await _first(able, "completion/complete", params)
        return relayed({"completion": {"values": []}})

    async def watch(self, uri: str) -> None:
        """Subscribe to a resource. Call `unwatch` once for each call, even a cancelled one."""
        self._watchers[uri] += 1
        for upstream in await self._holders(uri):
            resources = upstream.capabilities.resources
            if resources and resources.subscribe and self._watchers[uri]:
                await upstream.watch(uri)

    def unwatch(self, uri: str) -> None:
        self._watchers[uri] -= 1
        if not self._watchers[uri]:
            del self._watchers[uri]
            for upstream in self._upstreams:
                upstream.unwatch(uri)

    def _offering(self, capability: str) -> Sequence[Upstream]:
        return [u for u in self._upstreams if getattr(u.capabilities, capability) is not None]

    async def _prompt(self, name: str) -> tuple[Upstream, str]:
        fitting = [each for each in self._offering("prompts") if name.startswith(each.prefix)]
        if not (owners := await self._owners(fitting, name, ["prompts/list"])):
            raise MCPError(types.INVALID_PARAMS, f"there is no prompt named '{label(name)}'")
        return owners[0], name.removeprefix(owners[0].prefix)

    async def _holders(self, uri: str) -> Sequence[Upstream]:
        methods = ["resources/list", "resources/templates/list"]
        return await self._owners(self._offering("resources"), uri, methods)

    async def _owners(
        self, candidates: Sequence[Upstream], name: str, methods: Sequence[str]
    ) -> Sequence[Upstream]:
        """Those that list it. Failing that, all: a tool's result may link to what is not listed."""

        def listing() -> Sequence[Upstream]:
            found = (u for m in methods for u in candidates if self._is_listed(u, m, name))
            return [*dict.fromkeys(found)]

        if len(candidates) > 1 and not listing():
            await asyncio.gather(*(self._fetch(u, m) for u in candidates for m in methods))
        return listing() or candidates

    def _is_listed(self, upstream: Upstream, method: str, name: str) -> bool:
        key = LISTS[method][2]
        names = (item[key] for item in self._lists.get((upstream, method), ()))
        if key == "uriTemplate":
            return any(name.startswith(each.partition("{")[0]) for each in names)
        return name in names

    async def _fetch(self, upstream: Upstream, method: str) -> None:
        _, key, name = LISTS[method]
        prefix = upstream.prefix if name == "name" else ""
        items, cursors, params = [], set(), Json()
        try:
            async with asyncio.timeout(self._patience):
                while True:
                    page = await upstream.request(method, params)
                    items += [item | {name: prefix + item[name]} for item in page[key]]
                    if (cursor := page.get("nextCursor")) is None or cursor in cursors:
                        break
                    cursors.add(cursor)
                    params = {"cursor": cursor}
            self._lists[upstream, method] = items
        except (MCPError, ToolError, TimeoutError) as error:
            if not (isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND):
                why = printable(str(error)) or "it is slow"
                logger.warning("The MCP server '%s' gave no %s: %s", upstream.name, key, why)


async def _first(upstreams: Sequence[Upstream], method: str, params: Json) -> Json:
    """The first answer that is no error, or else the first error."""
    own = {k: v for k, v in params.items() if k not in ("_meta", "inputResponses", "requestState")}
    errors = []
    for upstream in upstreams:
        try:
            async with asyncio.timeout(upstream.local.timeout):
                return relayed(await upstream.request(method, own))
        except MCPError as error:
            errors.append(error)
        except (ToolError, TimeoutError) as error:
            why = str(error) or f"the MCP server '{upstream.name}' did not answer in time"
            errors.append(MCPError(types.INTERNAL_ERROR, why))
    raise errors[0]

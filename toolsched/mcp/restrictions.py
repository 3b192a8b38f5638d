"""What a config forbids. Clients spell it in many ways, so keys are known by their words."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from toolsched.values.text import label

logger = logging.getLogger("toolsched")

_DENY = (
    "(disabled?|excluded?|block(ed)?|deny|denied|disallow(ed)?|forbid(den)?|hidden|black)(list)?"
)
_ALLOW = "(enabled?|included?|allow(ed)?|only|white)(list)?"
DENIES_TOOLS = re.compile(f"{_DENY}tools?|tools?{_DENY}")
ALLOWS_TOOLS = re.compile(f"{_ALLOW}tools?|tools?{_ALLOW}")
RESTRICTS = re.compile(
    f"(?=.*tool)(?!.*(always|auto|alltools)).*({_DENY}|{_ALLOW}|filter|restrict|config).*"
    "|sandbox(enabled)?"
)
_DENIES_SERVERS = re.compile(f"{_DENY}(mcp(json)?)?servers|mcp{_DENY}")
_ALLOWS_SERVERS = re.compile("allow(ed)?(mcp)?servers|mcpallow(ed)?")


class Rule(NamedTuple):
    """Of the rules whose pattern matches a tool's name after their prefix, the last decides."""

    pattern: str
    allows: bool
    prefix: str = ""

    def matches(self, tool: str) -> bool:
        name = self.prefix + tool
        return name == self.pattern or fnmatchcase(name, self.pattern)


def words(key: Any) -> str:
    """`disabledTools`, `disabled_tools` and `disabled-tools` are one key."""
    return re.sub(r"[^a-z0-9]", "", str(key).lower())


def names(key: str, value: Any) -> list[str]:
    listed = value.split(",") if isinstance(value, str) else value
    if not (isinstance(listed, list | tuple | set) and all(isinstance(n, str) for n in listed)):
        raise ValueError(f"{label(key)} must be a list of names")
    return [name.strip() for name in listed]


def rules_for(server: str, patterns: Sequence[str], *, allows: bool) -> list[Rule]:
    """A tool may be named alone or with its server, and Gemini CLI adds arguments in brackets."""
    prefixes = ["", f"mcp__{_plain(server)}__", f"mcp_{server}_"]
    prefixes += [server + joint for joint in ("__", "/", ".", ":")]
    return [
        Rule(pattern.partition("(")[0], allows, prefix)
        for pattern in patterns
        for prefix in prefixes
        # Or else "git*" would match every tool of the server "git".
        if pattern.startswith("mcp__" if prefix.startswith("mcp__") else prefix)
    ]


class Restrictions:
    """What a config forbids outside the entries of its servers."""

    def __init__(self, layers: Sequence[Mapping[str, Any]], where: str) -> None:
        self._allowed: list[list[str]] = []
        self._denied: list[str] = []
        self._denied_tools: list[str] = []
        self._switches: list[tuple[str, bool]] = []
        ignored = [
            key for layer in layers for key, value in _settings(layer) if not self._take(key, value)
        ]
        if ignored:
            keys = label(", ".join(ignored), 300)
            logger.warning("In %s, these may restrict tools, and are ignored: %s.", where, keys)

    def allows(self, server: str) -> bool:
        is_denied = server in self._denied or f"mcp__{_plain(server)}" in self._denied_tools
        return not is_denied and all(server in each for each in self._allowed)

    def rules(self, server: str) -> list[Rule]:
        prefix = f"{_plain(server)}_"  # as opencode names its tools
        switches = [Rule(pattern, allows, prefix) for pattern, allows in self._switches]
        return switches + rules_for(server, self._denied_tools, allows=False)

    def _take(self, key: str, value: Any) -> bool:
        """Whether the setting is now followed, or restricts no MCP server."""
        spelt, (section, _, member) = words(key), key.partition(".")
        if _DENIES_SERVERS.fullmatch(spelt):
            self._denied += _server_names(key, value)
        elif _ALLOWS_SERVERS.fullmatch(spelt):
            self._allowed.append(_server_names(key, value))
        elif DENIES_TOOLS.fullmatch(spelt.removeprefix("amp")):
            self._denied_tools += names(key, value)
        elif key == "permissions.deny":
            self._denied_tools += [n for n in names(key, value) if n.startswith(("mcp__", "*"))]
        elif key == "permissions.ask":
            return "mcp__" not in str(value)
        elif section == "permission" and isinstance(value, Mapping):  # by the call's arguments
            return self._take(key, value.get("*", True))
        elif section in ("tools", "permission") and isinstance(value, bool | str):
            self._switches.append((member or "*", value not in (False, "deny")))
            return value != "ask"
        elif spelt not in ("allowedtools", "toolsallowed"):  # which only spare a question
            may_restrict = RESTRICTS.fullmatch(spelt) or key in ("permissions", "agent.profiles")
            return not (value and may_restrict)
        return True


def _plain(server: str) -> str:
    return re.sub(r"[^\w-]", "_", server)


def _settings(layer: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in layer.items():
        is_group = key in ("mcp", "tools", "permission", "permissions", "agent")
        if is_group and isinstance(value, Mapping):
            yield from ((f"{key}.{k}", v) for k, v in value.items() if v is not None)
        elif value is not None:
            yield key, value


def _server_names(key: str, value: Any) -> list[str]:
    if isinstance(value, list):  # Claude Code has {"serverName": ...}
        value = [each.get("serverName") if isinstance(each, Mapping) else each for each in value]
    return names(key, value)

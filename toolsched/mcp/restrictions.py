"""What a client's settings forbid outside the entries of its servers."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from toolsched.core.errors import ConfigError
from toolsched.mcp.entry import SECTIONS, ServerConfig, is_entry
from toolsched.mcp.rules import (
    ALLOW,
    DENIES_TOOLS,
    DENY,
    FORBIDS,
    PERMITS,
    Rule,
    has_word,
    may_restrict,
    names,
    plain,
    rules_for,
    words,
)
from toolsched.values.text import label

_GROUPS = ("mcp", "tools", "permission", "permissions", "admin")
_NOT_SETTINGS = (*SECTIONS, "projects")
_DENIES_SERVERS = re.compile(f"{DENY}(mcp(json)?)?servers|mcp{DENY}")
_ALLOWS_SERVERS = re.compile("allow(ed)?(mcp)?servers|mcpallow(ed)?")
# These spare a question, switch a server on, or fence in the client's own shell.
_HARMLESS = re.compile(
    "allowedtools|(tools|permissions)allow(ed)?|enabledmcp(json)?servers|(tools)?sandbox|"
    "approvalpolicy"
)
# An editor's file has many keys that restrict other things. One made only of these words
# names nothing else.
_ABOUT_ALL_SERVERS = re.compile(f"({FORBIDS}|{PERMITS}|admin|chat|mcp|servers?|list|config)+")
_RESTRICTS = f"{FORBIDS}|{ALLOW}"


@dataclass
class _ServerList:
    """Servers by name, in any case, or as Claude Code may list them, by command or URL."""

    names: list[str] = field(default_factory=list)
    commands: list[list[str]] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)

    def extend(self, key: str, value: Any) -> None:
        for item in value if isinstance(value, list) else names(key, value):
            match item:
                case str(name) | {"serverName": str(name)}:
                    self.names.append(name.strip().casefold())
                case {"serverCommand": list(command)}:
                    self.commands.append(command)
                case {"serverUrl": str(url)}:
                    self.urls.append(url.casefold())
                case _:
                    raise ValueError(f"{label(key)} must be a list of names")

    def has_name(self, name: str) -> bool:
        return name.strip().casefold() in self.names

    def has_address(self, server: ServerConfig) -> bool:
        if server.command:
            return [server.command, *server.args] in self.commands
        url = server.url.casefold()
        return any(fnmatchcase(each, pattern) for pattern in self.urls for each in (url, f"{url}/"))

    def admits(self, name: str, server: ServerConfig) -> bool:
        """Anyone can choose a name, so it counts only where no address of that kind is listed."""
        has_addresses = self.commands if server.command else self.urls
        return self.has_address(server) if has_addresses else self.has_name(name)


class Restrictions:
    """Gathers the restrictions of any number of files. None can lift another's."""

    def __init__(self) -> None:
        self._denied = _ServerList()
        self._allowed: list[_ServerList] = []
        self._denied_tools: list[str] = []
        self._asked_tools: list[str] = []
        self._switches: list[tuple[str, Any]] = []  # by `<server>_<tool>`; the last match decides
        self._unknown: list[tuple[str, Any, str]] = []

    def add(self, settings: Mapping[str, Any], where: str) -> None:
        """Take in one file's settings. Raises `ConfigError` for a known key with a bad value."""
        try:
            for key, value in _flattened(settings):
                if not self._take(key, value) and may_restrict(key, value):
                    self._unknown.append((key, value, where))
        except ValueError as error:
            raise ConfigError(f"{where}: {error}") from None

    def excludes(self, name: str) -> bool:
        return self._denied.has_name(name) or f"mcp__{plain(name)}" in self._denied_tools

    def apply(self, name: str, server: ServerConfig) -> ServerConfig | None:
        """The server with these rules too, unless it is forbidden.

        Raises `ValueError` if a setting that is not understood may restrict it.
        """
        if self._denied.has_address(server) or not all(
            a.admits(name, server) for a in self._allowed
        ):
            return None
        for key, value, where in self._unknown:
            if _may_concern(name, key, value):
                raise ValueError(
                    f"toolsched cannot enforce {label(key)}, in {where}. To use the server, put "
                    "it in a config of its own, with includeTools or excludeTools"
                )
        prefix, whole = f"{plain(name)}_", f"mcp__{plain(name)}"
        server.rules[:0] = [
            Rule(p, how not in (False, "deny"), prefix) for p, how in self._switches
        ]
        server.rules += rules_for(name, self._denied_tools, allows=False)
        server.unasked[:0] = [Rule(p, how != "ask", prefix) for p, how in self._switches]
        asked = ["*" if each == whole else each for each in self._asked_tools]
        server.unasked += rules_for(name, asked, allows=False)
        return server

    def _take(self, key: str, value: Any) -> bool:
        """Whether the setting is understood."""
        spelt, (section, _, member) = words(key), key.partition(".")
        if _DENIES_SERVERS.fullmatch(spelt) and not isinstance(value, bool):
            self._denied.extend(key, value)
        elif _ALLOWS_SERVERS.fullmatch(spelt):
            if value or key != "mcp.allowed":  # Gemini CLI takes an empty list for no list
                self._allowed.append(_ServerList())
                self._allowed[-1].extend(key, value)
        elif DENIES_TOOLS.fullmatch(spelt.removeprefix("amp")):
            self._denied_tools += names(key, value)
        elif key in ("permissions.deny", "permissions.ask"):
            listed = self._denied_tools if member == "deny" else self._asked_tools
            listed += [each for each in names(key, value) if each.startswith(("mcp__", "*"))]
        elif section == "permission" and isinstance(value, Mapping):  # by the call's arguments
            return "*" not in value or self._take(key, value["*"])
        elif section in ("tools", "permission") and isinstance(value, bool | str):
            self._switches.append((member or "*", value))
        elif key == "agent" and isinstance(value, Mapping) and "profiles" in value:
            self._switches += _zed_switches(value)
            return not may_restrict(key, {k: v for k, v in value.items() if k != "profiles"})
        else:
            return bool(_HARMLESS.fullmatch(spelt))
        return True


def _flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The settings under dotted keys, without the entries of servers."""
    for key, value in settings.items():
        members = {str(key): value}
        if key in _GROUPS and isinstance(value, Mapping):
            members = {f"{key}.{k}": v for k, v in value.items()}
        for name, each in members.items():
            if not (each is None or is_entry(each) or name.removeprefix("mcp.") in _NOT_SETTINGS):
                yield name, each


def _zed_switches(agent: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """What the profile that Zed starts with switches on and off."""
    try:
        profile = agent["profiles"].get(agent.get("default_profile", "write"), {})
        yield "*", profile.get("enable_all_context_servers", True)
        for server, preset in profile.get("context_servers", {}).items():
            yield from ((f"{plain(server)}_{k}", on) for k, on in preset.get("tools", {}).items())
    except (AttributeError, TypeError):
        raise ValueError("agent.profiles must be an object of objects, as Zed writes it") from None


def _may_concern(server: str, key: str, value: Any) -> bool:
    """Whether a setting that restricts something may mean this server, or all of them."""
    # A dotted key, such as `chat.tools.terminal.denyList`, is about one part of an editor.
    lists_tools = has_word(key, "tools?") and isinstance(value, list | Mapping) and "." not in key
    if _ABOUT_ALL_SERVERS.fullmatch(words(key)) or (lists_tools and has_word(key, _RESTRICTS)):
        return True
    text = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
    name = f"({re.escape(server)}|{re.escape(plain(server))})"
    pattern = f'"{name}"' if "mcp" in words(key) else f"mcp[_:]+{name}(?![a-z0-9])"
    return bool(re.search(pattern, text, re.IGNORECASE))

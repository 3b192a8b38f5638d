"""Rules over a server's tools, and the words by which clients' keys are known to restrict."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from toolsched.values.text import label

DENY = (
    "(disabled?|excluded?|block(ed)?|deny|denied|disallow(ed)?|forbid(den)?|hid(e|den)|black)"
    "(list)?"
)
ALLOW = "(enabled?|included?|allow(ed)?|only|white)(list)?"
DENIES_TOOLS = re.compile(f"{DENY}tools?|tools?{DENY}")
ALLOWS_TOOLS = re.compile(f"{ALLOW}tools?|tools?{ALLOW}")

# A key with one of the first words restricts unless it is off or empty; with one of the second,
# unless it permits everything.
FORBIDS = (
    f"{DENY}|(read)?only|restrict(ed|ions?)?|filters?|polic(y|ies)|ignored?|omit|skip|banned|"
    "approvals?|confirm(ation)?|ask|sandbox(ed)?|safe|roots"
)
PERMITS = f"{ALLOW}|permitted|permissions?|access|acl|writ(e|es|able)|tool(set)?s?"
_ABOUT_SOMETHING_ELSE = re.compile(
    "^(always|auto)(allow|approve)|timeout|prefix|token|tls|ssl|cert"
)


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


def has_word(key: str, pattern: str) -> bool:
    """Whether a whole word of the key, in camel case or snake case, matches."""
    parts = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)
    return any(re.fullmatch(pattern, part.lower()) for part in parts)


def names(key: str, value: Any) -> list[str]:
    listed = value.split(",") if isinstance(value, str) else value
    if not (isinstance(listed, list | tuple | set) and all(isinstance(n, str) for n in listed)):
        raise ValueError(f"{label(key)} must be a list of names")
    return [name.strip() for name in listed]


def rules_for(server: str, patterns: Sequence[str], *, allows: bool) -> list[Rule]:
    """The rules for a list of tools, however a client spells their names.

    A tool may be named alone or with its server, and Gemini CLI adds arguments in brackets.
    """
    prefixes = ["", f"mcp__{plain(server)}__", f"mcp_{server}_"]
    prefixes += [server + joint for joint in ("__", "/", ".", ":")]
    return [
        Rule(pattern.partition("(")[0], allows, prefix)
        for pattern in patterns
        for prefix in prefixes
        # Or else "git*" would match every tool of the server "git".
        if pattern.startswith("mcp__" if prefix.startswith("mcp__") else prefix)
    ]


def verdict(rules: Sequence[Rule], tool: str, *, default: bool) -> bool:
    return next((rule.allows for rule in reversed(rules) if rule.matches(tool)), default)


def plain(server: str) -> str:
    """A server's name as clients put it into the names of its tools."""
    return re.sub(r"[^\w-]", "_", server)


def may_restrict(key: str, value: Any) -> bool:
    """Whether a key that is not understood, or one within it, could forbid anything."""
    if value is None or _ABOUT_SOMETHING_ELSE.search(words(key)):
        return False
    if has_word(key, FORBIDS):
        return bool(value)
    if has_word(key, PERMITS):
        return value not in (True, "*", "all", ["*"], {})
    members = value.items() if isinstance(value, Mapping) else ()
    return any(may_restrict(str(k), v) for k, v in members)

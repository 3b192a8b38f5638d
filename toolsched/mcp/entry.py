"""One server's entry in a config, in the dialect of any client."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    model_validator,
)

from toolsched.mcp.rules import (
    ALLOWS_TOOLS,
    DENIES_TOOLS,
    Rule,
    may_restrict,
    names,
    rules_for,
    verdict,
    words,
)
from toolsched.mcp.variables import Variables
from toolsched.values.text import label

logger = logging.getLogger("toolsched")

SECTIONS = (
    "mcpServers",
    "servers",
    "context_servers",
    "mcp_servers",
    "mcp.servers",
    "amp.mcpServers",
)
"""The keys under which clients list their entries."""

_FIELDS = {
    "command": "command",
    "args": "args",
    "cwd": "cwd",
    "envfile": "env_file",
    **dict.fromkeys(("env", "environment"), "env"),
    **dict.fromkeys(("url", "serverurl", "httpurl"), "url"),
    **dict.fromkeys(("headers", "httpheaders"), "headers"),
    **dict.fromkeys(("type", "transport", "transporttype"), "type"),
}
_OFF_WHEN = {
    "disabled": True,
    "enabled": False,
    "enable": False,
    "active": False,
    "isactive": False,
}
# These describe a server, or spare its user a question. They restrict nothing.
_HARMLESS = re.compile(
    "name|description|comment|note|icon|id|source|version|gallery|dev|required|"
    "autoapprove|alwaysallow|trust|supportsparalleltoolcalls|"
    "title|annotations|(in|out)putschema"
)
_APPROVAL_MODES = ("auto", "approve", "prompt", "writes")  # of Codex
_EMPTY: tuple[object, ...] = ("", [], {})
_Trimmed = Annotated[str, StringConstraints(strip_whitespace=True)]
_Scopes = Annotated[list[str], BeforeValidator(lambda v: v.split() if isinstance(v, str) else v)]


class OAuthConfig(BaseModel):
    """For an authorization server that does not register clients by itself."""

    model_config = ConfigDict(alias_generator=words, hide_input_in_errors=True)

    client_id: str | None = None
    client_secret: str | None = Field(default=None, repr=False)
    issuer: str | None = None
    client_metadata_url: str | None = None
    scopes: _Scopes | None = None
    redirect_uri: str | None = None
    callback_port: int | None = Field(default=None, gt=0, lt=2**16)


class SignIn(NamedTuple):
    """Where a server's tokens are kept, and the command that gets them."""

    home: Path
    command: tuple[str, ...]


class ServerConfig(BaseModel):
    """How to reach one server, and which of its tools may be used."""

    model_config = ConfigDict(hide_input_in_errors=True)

    command: _Trimmed = ""
    args: list[str] = []
    env: dict[str, str] = Field(default={}, repr=False)
    env_file: str | None = None
    cwd: str | None = None
    url: _Trimmed = ""
    headers: dict[str, _Trimmed] = Field(default={}, repr=False)
    type: str | None = None
    oauth: OAuthConfig | None = OAuthConfig()
    sign_in: SignIn | None = None
    rules: list[Rule] = []
    only: list[list[Rule]] = []  # a tool must match a rule of each
    unasked: list[Rule] = []  # which tools run without a person's approval
    asks_for_writes: bool = False  # where none of those rules matches

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        if not (self.command or self.url):
            raise ValueError(
                'it needs a "command" or a "url". If an extension of its editor starts it, '
                'give its command, or set "enabled": false'
            )
        return self

    @property
    def transport(self) -> Literal["stdio", "http", "sse"]:
        if self.command:
            return "stdio"
        is_named = self.type not in (None, "remote")
        is_sse = self.type == "sse" if is_named else re.search(r"/sse/?(\?|$)", self.url)
        return "sse" if is_sse else "http"

    @property
    def has_credentials(self) -> bool:
        in_url = re.match(r"[^/]*//[^/?#]*@", self.url)
        return bool(in_url) or "authorization" in map(str.lower, self.headers)

    def offers(self, tool: str) -> bool:
        is_allowed = verdict(self.rules, tool, default=True)
        return is_allowed and all(any(r.matches(tool) for r in each) for each in self.only)

    def asks(self, tool: str, *, read_only: bool) -> bool:
        """Whether the config's own client would ask a person before it ran the tool."""
        return not verdict(self.unasked, tool, default=read_only or not self.asks_for_writes)

    def environment(self) -> dict[str, str]:
        """`env` over `envFile`. Raises `OSError` if that file cannot be read."""
        from dotenv import dotenv_values

        if not self.env_file:
            return self.env
        with Path(self.env_file).open(encoding="utf-8-sig") as file:
            return {k: v for k, v in dotenv_values(stream=file).items() if v is not None} | self.env


def is_entry(value: Any) -> bool:
    return isinstance(value, Mapping) and any(
        _FIELDS.get(words(key)) in ("command", "url") for key in _flat(value)
    )


def is_off(entry: Any) -> bool:
    """Whether a key such as `disabled` switches it off. Raises `ValueError` if one is unclear."""
    if not isinstance(entry, Mapping):
        return entry is False
    switches = {k: v for k, v in entry.items() if words(k) in _OFF_WHEN and v is not None}
    states = TypeAdapter(dict[str, bool]).validate_python(switches) if switches else {}
    return any(state is _OFF_WHEN[words(key)] for key, state in states.items())


def read_entry(name: str, entry: Any, variables: Variables, where: str) -> ServerConfig:
    """Read one server's entry. A key that is neither followed nor harmless is named in a warning.

    Raises `ValueError` for a bad entry, or a key that is not understood and may restrict.
    """
    if not isinstance(entry, Mapping):
        raise ValueError('it must be an object, with a "command" or a "url"')
    reader = _EntryReader(name, variables)
    for key, value in _flat(entry).items():
        if value is not None:
            reader.take(key, value)
    if reader.ignored:
        keys = label(", ".join(reader.ignored), 300)
        logger.warning("In %s, these keys are ignored: %s.", where, keys)
    config = ServerConfig(
        **reader.fields, rules=reader.denials, only=reader.only, unasked=reader.unasked
    )
    config.env, config.headers = reader.env | config.env, config.headers | reader.headers
    return config


def _flat(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The entry with `command` and `args` at its top. Zed nests them, and opencode joins them."""
    flat = dict(entry)
    for key in ("transport", "command"):
        if isinstance(flat.get(key), Mapping):
            nested = flat.pop(key)
            flat |= {"command" if k == "path" else k: v for k, v in nested.items()}
    match flat.get("command"), flat.get("args") or []:
        case [program, *first], [*rest]:
            flat |= {"command": program, "args": [*first, *rest]}
    return flat


def _is_described(tool: Any) -> bool:
    return isinstance(tool, Mapping) and isinstance(tool.get("name"), str)


class _EntryReader:
    """Sorts the keys of one entry into the fields of a `ServerConfig`."""

    def __init__(self, server: str, variables: Variables) -> None:
        self._server, self._variables = server, variables
        self.fields: dict[str, Any] = {}
        self.env: dict[str, str] = {}
        self.headers: dict[str, str] = {}
        self.denials: list[Rule] = []
        self.only: list[list[Rule]] = []
        self.unasked: list[Rule] = []
        self.ignored: list[str] = []

    def take(self, key: str, value: Any) -> None:
        spelt = words(key)
        if field := _FIELDS.get(spelt):
            filled = self._variables.fill(value, for_a_shell=field in ("command", "args"))
            # PHP and Lua write an empty object as `[]`, so anything empty counts as absent.
            if filled not in _EMPTY and self.fields.setdefault(field, filled) != filled:
                self.ignored.append(key)
        elif spelt == "tools" and isinstance(value, Mapping):
            self._take_tools(key, value)
        elif spelt == "tools" and isinstance(value, list) and any(map(_is_described, value)):
            self._take_tools(key, {each["name"]: each for each in value if _is_described(each)})
        elif DENIES_TOOLS.fullmatch(spelt):
            self.denials += self._rules(key, value, allows=False)
        elif ALLOWS_TOOLS.fullmatch(spelt) or spelt == "tools":
            self.only.append(self._rules(key, value, allows=True))
        elif spelt in ("envvars", "envhttpheaders", "bearertokenenvvar"):
            self._take_variables(spelt, key, value)
        elif spelt in ("oauth", "auth") and isinstance(value, Mapping | bool):
            self._take_oauth(key, value)
        elif spelt == "defaulttoolsapprovalmode" and value in _APPROVAL_MODES:
            self.fields["asks_for_writes"] = value == "writes"
            self.unasked[:0] = self._rules(key, ["*"] if value == "prompt" else [], allows=False)
        else:
            self._pass_over(str(key), value)

    def _rules(self, key: str, value: Any, *, allows: bool) -> list[Rule]:
        return rules_for(self._server, names(key, self._variables.fill(value)), allows=allows)

    def _take_tools(self, key: str, tools: Mapping[str, Any]) -> None:
        """Either `{"exclude": [...]}` and the like, or a switch for each tool."""
        for member, value in tools.items():
            if isinstance(value, list):
                self.take(f"{key}.{member}", value)
            elif is_off(value) or value == "deny":
                self.denials += self._rules(key, [member], allows=False)
            elif value == "ask":
                self.unasked += self._rules(key, [member], allows=False)
            elif isinstance(value, Mapping):
                self._take_tool(f"{key}.{member}", member, value)
            elif value not in (True, "allow"):
                self._pass_over(f"{key}.{member}", value)

    def _take_tool(self, key: str, tool: str, settings: Mapping[str, Any]) -> None:
        for member, value in settings.items():
            if words(member) == "approvalmode" and value in ("auto", "approve", "prompt"):
                self.unasked += self._rules(key, [tool], allows=value != "prompt")
            else:
                self._pass_over(member, value, within=f"{key}.")

    def _pass_over(self, key: str, value: Any, within: str = "") -> None:
        if words(key) in _OFF_WHEN or _HARMLESS.fullmatch(words(key)):
            return
        if may_restrict(key, value):
            raise ValueError(
                f"toolsched cannot enforce {label(within + key)}. Remove it; to restrict the "
                "server's tools, list them in includeTools or excludeTools"
            )
        if value not in _EMPTY:
            self.ignored.append(within + key)

    def _take_variables(self, spelt: str, key: str, value: Any) -> None:
        """Codex names variables of its own environment."""
        match spelt, value:
            case "bearertokenenvvar", str():
                if token := self._variables.get(value):
                    self.headers["Authorization"] = f"Bearer {token.strip()}"
            case "envhttpheaders", Mapping():
                found = {header: self._variables.get(str(each)) for header, each in value.items()}
                self.headers |= {header: text.strip() for header, text in found.items() if text}
            case "envvars", list():
                listed = [each.get("name") if isinstance(each, Mapping) else each for each in value]
                found = {each: self._variables.get(each) for each in names(key, listed)}
                self.env |= {each: text for each, text in found.items() if text is not None}
            case _:
                self.ignored.append(key)

    def _take_oauth(self, key: str, value: Mapping[str, Any] | bool) -> None:
        if is_off(value):
            self.fields["oauth"] = None
        elif isinstance(value, Mapping):
            spelt = {member: re.sub("^scope$", "scopes", words(member)) for member in value}
            known = {*map(words, OAuthConfig.model_fields), *_OFF_WHEN}
            self.ignored += [f"{key}.{each}" for each in value if spelt[each] not in known]
            self.fields["oauth"] = self._variables.fill({spelt[k]: v for k, v in value.items()})

"""Reads the MCP config of desktop clients and editors, as they save it."""

import json
import logging
import os
import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from toolsched.core.errors import ConfigError
from toolsched.mcp.entry import ServerConfig as ServerConfig
from toolsched.mcp.entry import SignIn, is_entry, is_off, read_entry
from toolsched.mcp.restrictions import Restrictions
from toolsched.mcp.variables import Variables
from toolsched.values.text import label, problems, unseen_space

logger = logging.getLogger("toolsched")

McpSource = Mapping[str, Any] | str | os.PathLike[str]

_SECTIONS = (
    "mcpServers",
    "servers",
    "context_servers",
    "mcp_servers",
    "mcp.servers",
    "amp.mcpServers",
)
_FORM = '{"mcpServers": {"name": {"command": "...", "args": [...]}}}'
_STRING = r'("(?:\\.|[^"\\])*")'
_EDITOR_SYNTAX = (rf"{_STRING}|//[^\r\n]*|/\*(?s:.*?)\*/", rf"{_STRING}|,(?=\s*[\]}}])")


def read_config(source: McpSource, home: Path | None = None) -> dict[str, ServerConfig | None]:
    """The servers by name, with `None` for one that is switched off. `home` has their tokens."""
    flags: tuple[str, ...] = ()
    if isinstance(source, Mapping):
        where, document, folder = "the MCP config", source, None
    else:
        path = Path(source).expanduser().absolute()
        where = f"the MCP config {label(os.fspath(source), 200)}"
        document, folder = _load(path, where), path.parent
        flags = "--mcp", str(path)

    place = where
    try:
        if not isinstance(document, Mapping):
            raise ValueError(f"it has no servers; its form is {_FORM}")
        layers = [document, *_project(document, where)]
        entries = _entries(layers)
        restrictions = Restrictions([] if entries is document else layers, where)
        servers: dict[str, ServerConfig | None] = dict.fromkeys(entries)
        for name, entry in entries.items():
            place = f"{where}, server '{label(name)}'"
            if restrictions.allows(name) and not is_off(entry):
                rules = restrictions.rules(name)
                server = read_entry(name, entry, rules, Variables(folder, place), place)
                if home:
                    server.sign_in = SignIn(home, ("toolsched", "login", name, *flags))
                servers[name] = server
    except ValueError as error:
        why = problems(error) if isinstance(error, ValidationError) else error
        raise ConfigError(f"{place}: {why}") from None
    return servers


def _load(path: Path, where: str) -> Any:
    def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                logger.warning("In %s, '%s' is repeated; only the last counts.", where, label(key))
        return dict(pairs)

    language = "TOML" if path.suffix.lower() == ".toml" else "JSON"
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {where}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{where} is not UTF-8; save it in that encoding") from None
    try:
        if language == "TOML":
            return tomllib.loads(text)
        for syntax in _EDITOR_SYNTAX:  # comments, then trailing commas; errors keep their place
            text = re.sub(syntax, lambda found: found[1] or re.sub(".", " ", found[0]), text)
        return json.loads(text, object_pairs_hook=members)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{where} is not valid {language}: {error}{unseen_space(data)}. "
            "A config is JSON, or TOML in a file whose name ends in .toml"
        ) from None


def _project(document: Mapping[str, Any], where: str) -> list[Mapping[str, Any]]:
    """Claude Code keeps settings for each folder. Those of the current one apply, if any."""
    found = document.get("projects")
    if not isinstance(found, Mapping) or is_entry(found):
        return []
    projects = {Path(k).resolve(): v for k, v in found.items() if isinstance(v, Mapping)}
    here = Path.cwd()
    own = [projects[folder] for folder in (here, *here.parents) if folder in projects][:1]
    others = [str(folder) for folder, each in projects.items() if each.get("mcpServers")]
    if others and not any(each.get("mcpServers") for each in own):
        note = (
            f'the servers under "projects" are for other folders ({label(", ".join(others), 300)}).'
            ' To use them, run in that folder, or move them to "mcpServers" at the top'
        )
        if not document.get("mcpServers"):
            raise ValueError(note)
        logger.warning("In %s, %s.", where, note)
    return own


def _entries(layers: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The servers stand under the keys that clients use, or bare."""
    sections: list[Mapping[str, Any]] = []
    for layer in layers:
        nested = layer.get("mcp")  # an editor's settings have them one level down
        if not isinstance(nested, Mapping) or is_entry(nested):
            nested = {}
        for section in (holder.get(key) for holder in (layer, nested) for key in _SECTIONS):
            if isinstance(section, list) and section:
                raise ValueError(f"it has its servers in a list; put each under its name: {_FORM}")
            if isinstance(section, Mapping):
                sections.append(section)
        if named := {k: v for k, v in nested.items() if k not in _SECTIONS and is_entry(v)}:
            sections.append(named)
    if sections:
        return {name: entry for section in sections for name, entry in section.items()}
    if not any(map(is_entry, layers[0].values())):
        raise ValueError(f"it has no servers; its form is {_FORM}")
    return layers[0]

"""Reads the MCP config of desktop clients and editors, as they save it."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from toolsched.core.errors import ConfigError
from toolsched.extras import require_extra
from toolsched.mcp.entry import SECTIONS, ServerConfig, SignIn, is_entry, is_off, read_entry
from toolsched.mcp.files import companions, load, project_of, projects
from toolsched.mcp.restrictions import Restrictions
from toolsched.mcp.variables import Variables
from toolsched.values.text import label, problems

logger = logging.getLogger("toolsched")

McpSource = Mapping[str, Any] | str | os.PathLike[str]

_FORM = '{"mcpServers": {"name": {"command": "...", "args": [...]}}}'


def read_config(source: McpSource, home: Path | None = None) -> dict[str, ServerConfig | None]:
    """The servers by name, with `None` for one that is left out. `home` has their tokens.

    A fault in an entry leaves its server out, with a warning. Any other raises `ConfigError`.
    """
    require_extra("mcp", "an MCP config")
    if isinstance(source, Mapping):
        path, where, document = None, "the MCP config", source
    else:
        path = Path(source).expanduser().absolute()
        where = f"the MCP config {label(os.fspath(source), 200)}"
        document = load(path, where)
    try:
        if not isinstance(document, Mapping):
            raise ValueError(f"it has no servers; its form is {_FORM}")
        layers = [document, _current_project(document, where)]
        entries = _entries(layers)
    except ValueError as error:
        raise ConfigError(f"{where}: {error}") from None

    if entries is document:  # a bare entry may be named as a group of settings is, such as "tools"
        layers = [{key: value for key, value in document.items() if not is_entry(value)}]
    restrictions = Restrictions()
    own = [(where, layer) for layer in layers]
    for file, settings in (*own, *(companions(path) if path else ())):
        restrictions.add(settings, file)

    flags = ("--mcp", str(path)) if path else ()
    servers: dict[str, ServerConfig | None] = dict.fromkeys(entries)
    for name, entry in entries.items():
        place = f"{where}, server '{label(name)}'"
        try:
            if not (is_off(entry) or restrictions.excludes(name)):
                server = read_entry(name, entry, Variables(path and path.parent, place), place)
                if home:
                    server.sign_in = SignIn(home, ("toolsched", "login", name, *flags))
                servers[name] = restrictions.apply(name, server)
        except ValueError as error:
            why = problems(error) if isinstance(error, ValidationError) else error
            logger.warning("In %s is left out: %s", place, why)
    return servers


def _current_project(document: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """Claude Code keeps servers for each folder. Those of the current one apply, if any."""
    own = project_of(document, Path.cwd())
    others = [str(folder) for folder, each in projects(document).items() if each.get("mcpServers")]
    if others and not own.get("mcpServers"):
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
        for section in (holder.get(key) for holder in (layer, nested) for key in SECTIONS):
            if isinstance(section, list) and section:
                raise ValueError(f"it has its servers in a list; put each under its name: {_FORM}")
            if isinstance(section, Mapping | list):
                sections.append(dict(section))
        if named := {k: v for k, v in nested.items() if k not in SECTIONS and is_entry(v)}:
            sections.append(named)
    if sections:
        return {name: entry for section in sections for name, entry in section.items()}
    if not any(map(is_entry, layers[0].values())):
        raise ValueError(f"it has no servers; its form is {_FORM}")
    return layers[0]

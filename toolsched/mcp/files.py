"""Loads a config's file, and the files in which its client keeps what the user has forbidden."""

import json
import logging
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from toolsched.core.errors import ConfigError
from toolsched.mcp.entry import is_entry, is_off
from toolsched.values.text import label, unseen_space

logger = logging.getLogger("toolsched")

# Comments, then trailing commas. No library does this whole job: JSON5 reads "C:\app" as "C:app"
# with no error, and those that cut comments out put an error on the wrong line.
_STRING = r'("(?:\\.|[^"\\])*")'
_EDITOR_SYNTAX = (rf"{_STRING}|//[^\r\n]*|/\*(?s:.*?)\*/", rf"{_STRING}|,(?=\s*[\]}}])")

_CLAUDE_MANAGED = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
_GEMINI_SWITCHES = "mcp-server-enablement.json"


def load(path: Path, where: str) -> Any:
    """Parse TOML, or JSON with comments. Raises `ConfigError`, which calls the file `where`."""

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
        for syntax in _EDITOR_SYNTAX:
            text = re.sub(syntax, lambda found: found[1] or re.sub(".", " ", found[0]), text)
        return json.loads(text, object_pairs_hook=members)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{where} is not valid {language}: {error}{unseen_space(data)}. "
            "A config is JSON, or TOML in a file whose name ends in .toml"
        ) from None


def companions(config: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The client's other settings, each with its file's name. They can only restrict."""
    for path in dict.fromkeys(_companion_paths(config)):
        if path == config or not (path.is_file() and path.stat().st_size):
            continue
        where = label(str(path), 200)
        settings = load(path, f"{where}, which may restrict the MCP config,")
        if not isinstance(settings, Mapping):
            raise ConfigError(f"{where}, which may restrict the MCP config, is not a JSON object")
        if path.name == _GEMINI_SWITCHES:
            off = [name for name, state in settings.items() if is_off(state)]
            settings = {"disabledMcpServers": off}
        elif path.name == ".claude.json":
            settings = project_of(settings, config.parent)
        yield where, settings


def project_of(document: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """Claude Code's settings for this folder, or for the nearest above it that has any."""
    found, folder = projects(document), folder.resolve()
    return next((found[each] for each in (folder, *folder.parents) if each in found), {})


def projects(document: Mapping[str, Any]) -> dict[Path, Mapping[str, Any]]:
    found = document.get("projects")
    if not isinstance(found, Mapping) or is_entry(found):
        return {}
    return {Path(k).resolve(): v for k, v in found.items() if isinstance(v, Mapping)}


def _companion_paths(config: Path) -> Iterator[Path]:
    yield config.with_name(_GEMINI_SWITCHES)
    if config.parent.name == ".gemini":
        user = Path(os.environ.get("GEMINI_CLI_HOME") or Path.home(), ".gemini")
        yield from (user / "settings.json", user / _GEMINI_SWITCHES)
    if config.name in (".mcp.json", ".claude.json"):
        project = config.parent if config.name == ".mcp.json" else Path.cwd()
        moved = os.environ.get("CLAUDE_CONFIG_DIR")
        for folder in (config.parent / ".claude", project / ".claude"):
            yield from (folder / "settings.json", folder / "settings.local.json")
        yield Path(moved or Path.home() / ".claude", "settings.json")
        yield from (folder / "managed-settings.json" for folder in _CLAUDE_MANAGED)
        if config.name == ".mcp.json":
            yield Path(moved or Path.home(), ".claude.json")

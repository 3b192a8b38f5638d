"""The `mcpServers` JSON of desktop clients, and local overrides of what servers declare."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from toolsched.core.calls import Hints
from toolsched.core.errors import ConfigError
from toolsched.core.hints import override
from toolsched.core.text import label, problems

McpSource = Mapping[str, Any] | str | os.PathLike[str]


class ServerConfig(BaseModel):
    """One entry. Each client adds keys of its own, which are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = Field(default=None, validation_alias=AliasChoices("url", "serverUrl"))
    headers: dict[str, str] = {}
    type: str | None = None
    disabled: bool = False

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        if not (self.command or self.url):
            raise ValueError('it needs a "command" or a "url"')
        return self


class ToolOverride(Hints):
    """`reads` and `writes` name the arguments that hold paths, relative to the server's `root`."""

    reads: list[str] = []
    writes: list[str] = []
    stop_after: bool = False
    timeout: float | None = None
    retries: int = 0
    tags: list[str] = []
    spill: bool | int | None = None


class ServerOverride(BaseModel):
    model_config = ConfigDict(extra="forbid")

    trust_hints: bool = True
    timeout: float = Field(default=120, gt=0)
    start_timeout: float = Field(default=30, gt=0)
    root: str | None = None
    tools: dict[str, ToolOverride] = {}


def read_config(source: McpSource) -> dict[str, ServerConfig]:
    """The servers that are not disabled."""
    where, document = "the MCP config", source
    if not isinstance(source, Mapping):
        where = f"the MCP config {os.fspath(source)}"
        try:
            document = json.loads(Path(source).expanduser().read_bytes())
        except OSError as error:
            raise ConfigError(f"cannot read {where}: {error.strerror}") from None
        except ValueError as error:
            raise ConfigError(f"{where} is not valid JSON: {error}") from None
    if isinstance(document, Mapping):
        document = document.get("mcpServers", document.get("servers", document))
    if not isinstance(document, Mapping):
        raise ConfigError(f'{where} must have the form {{"mcpServers": {{"name": {{...}}}}}}')
    servers = {}
    for name, entry in document.items():
        try:
            servers[name] = ServerConfig.model_validate(_expand(entry))
        except ValidationError as error:
            raise ConfigError(f"{where}, server '{label(name)}': {problems(error)}") from None
    return {name: server for name, server in servers.items() if not server.disabled}


def _expand(value: Any) -> Any:
    """Fill in `${NAME}` and `${env:NAME}` from the environment, as desktop clients do."""
    if isinstance(value, str):
        return re.sub(r"\$\{(?:env:)?(\w+)\}", lambda m: os.environ.get(m[1], m[0]), value)
    if isinstance(value, Mapping):
        return {key: _expand(item) for key, item in value.items()}
    return [_expand(item) for item in value] if isinstance(value, list) else value


def hints_from(annotations: Mapping[str, Any], local: ToolOverride) -> Hints:
    """MCP's `idempotentHint` means safe to repeat. It says nothing of overlapping."""
    declared = Hints(
        read_only=annotations.get("readOnlyHint"),
        destructive=annotations.get("destructiveHint"),
        repeatable=annotations.get("idempotentHint"),
    )
    if declared.read_only and (declared.destructive or local.read_only is False):
        # It is not the reader that it claims to be, so it may not be safe to repeat either.
        declared = Hints(read_only=False, destructive=declared.destructive)
    return override(declared, Hints(**local.model_dump(include=set(Hints.model_fields))))

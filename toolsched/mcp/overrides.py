"""The setting `mcp_overrides`, and how it combines with what a server declares."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from toolsched.core.calls import Hints
from toolsched.core.claims import ALL_BUT_NAMED, Reach
from toolsched.core.errors import ConfigError
from toolsched.core.hints import override
from toolsched.tools.claims import Claim, paths
from toolsched.tools.rates import per_second

_Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def _checked_rate(rate: str) -> str:
    per_second(rate)
    return rate


class ToolOverride(Hints):
    """What a user says of one MCP tool. `reads` and `writes` name the arguments that hold paths."""

    reads: _Names = []
    writes: _Names = []
    stop_after: bool = False
    needs_approval: bool | str | Callable[[dict[str, Any]], Any] | None = None
    timeout: float | None = Field(default=None, gt=0)
    retries: int = 0
    rate: Annotated[str, AfterValidator(_checked_rate)] | None = None
    by_argument: SkipJsonSchema[Callable[..., Any] | None] = Field(default=None, alias="hints")
    tags: _Names = []
    spill: bool | int | None = None

    def hints(self, annotations: Mapping[str, Any]) -> Hints:
        """The hints in a server's annotations, with this override applied.

        MCP's `idempotentHint` means safe to repeat. It says nothing of overlapping.
        """
        declared = Hints(
            read_only=annotations.get("readOnlyHint"),
            destructive=annotations.get("destructiveHint"),
            repeatable=annotations.get("idempotentHint"),
        )
        writes = self.destructive or self.writes or self.read_only is False
        if writes and declared.read_only:
            # It is not the reader that it claims to be, so it may not be safe to repeat either.
            declared = Hints(read_only=False, destructive=declared.destructive)
        elif not writes and (declared.read_only or self.read_only):
            # `destructiveHint` has a meaning only for writes, and some SDKs set it by default.
            declared = Hints(read_only=declared.read_only, repeatable=declared.repeatable)
        return override(declared, Hints(**self.model_dump(include=set(Hints.model_fields))))


class ServerOverride(BaseModel):
    """What a user says of one MCP server. docs/mcp.md explains each field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prefix: str | None = None
    prefer_modern: bool = False
    trust_hints: bool = True
    timeout: float = Field(default=120, gt=0)
    overtime: float = Field(default=10, ge=0)
    start_timeout: float = Field(default=30, gt=0)
    root: Path | None = None
    resource: str | None = Field(default=None, min_length=1)
    tools: dict[str, ToolOverride] = {}

    @property
    def reach(self) -> Reach:
        return Reach.only(self.resource) if self.resource else ALL_BUT_NAMED

    def claim(self, names: list[str]) -> Claim | None:
        """A claim on the paths in these arguments."""
        if not names:
            return None
        if self.root:
            return paths(*names, root=self.root.expanduser().absolute())

        def absolute_paths(arguments: dict[str, Any], /) -> list[Path]:
            found: list[Path] = paths(*names)(arguments)
            if not all(path.is_absolute() for path in found):
                raise ValueError("only the server knows where a relative path starts")
            return found

        return absolute_paths


def check_servers(overrides: Mapping[str, ServerOverride], configs: Mapping[str, object]) -> None:
    if unknown := ", ".join(overrides.keys() - configs.keys()):
        raise ConfigError(f"mcp_overrides names {unknown}, which the MCP config does not have")

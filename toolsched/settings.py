"""Settings: arguments first, then `TOOLSCHED_*` variables, then `toolsched.toml`."""

import os
import tomllib
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from toolsched.core.errors import ConfigError
from toolsched.mcp.overrides import ServerOverride
from toolsched.spill.policy import SpillPolicy
from toolsched.tools.code.program import CodeLimits
from toolsched.values.text import problems, unseen_space

FILE = Path("toolsched.toml")
FILE_VARIABLE = "TOOLSCHED_SETTINGS_FILE"
DEFAULT_CONCURRENCY = 10


def or_none(text: Any) -> Any:
    """TOML, variables and flags have no `None`, so there a word stands for it. Not so in Python."""
    return None if text in ("none", "None") else text


def _with_nones(found: dict[str, Any]) -> dict[str, Any]:
    """What a file or the variables give, with `None` where a setting takes it."""
    spill = found.get("spill")
    for table, key in [(found, "scope"), (spill, "max_inline_bytes"), (spill, "max_batch_bytes")]:
        if isinstance(table, dict) and key in table:
            table[key] = or_none(table[key])
    return found


def _split(value: Any) -> Any:
    """In a variable, a list is `a,b` or `["a", "b"]`."""
    if not isinstance(value, str):
        return value
    return [name for part in value.strip("[]").split(",") if (name := part.strip(" \"'"))]


def _fits_in_a_tag(scope: str | None) -> str | None:
    if scope is not None and not (
        0 < len(scope) <= 100 and all(c.isalnum() or c in "_-.:@" for c in scope)
    ):
        raise ValueError("a scope is 1 to 100 letters, digits and _ - . : @")
    return scope


Scope = Annotated[str | None, AfterValidator(_fits_in_a_tag)]
_SCOPE: TypeAdapter[str | None] = TypeAdapter(Scope)
_Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]


class GatewaySettings(BaseModel):
    """docs/gateway.md explains each field."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    token: SecretStr | None = None
    list_wait: float = Field(default=5, gt=0)
    idle_seconds: float = Field(default=60, gt=0)


class Settings(BaseSettings):
    """docs/settings.md explains each field."""

    model_config = SettingsConfigDict(
        env_prefix="TOOLSCHED_", env_nested_delimiter="__", env_ignore_empty=True, frozen=True
    )

    version: Annotated[int, Field(ge=1, le=1)] = 1
    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("toolsched"))

    tools: _Names = []
    read_only_tools: _Names = []
    mcp: Annotated[Path | dict[str, Any] | None, NoDecode] = None
    mcp_overrides: dict[str, ServerOverride] = {}
    code_mode: bool = False
    code_limits: CodeLimits = CodeLimits()
    references: bool = False
    gateway: GatewaySettings = GatewaySettings()

    max_concurrency: int = DEFAULT_CONCURRENCY
    scope: Scope = "default"
    backend: Literal["prefect", "inprocess"] = "prefect"
    leases: bool = True
    wait_timeout: float = Field(default=600, ge=0)
    approval_wait: float = Field(default=600, ge=0)
    grace_period: float = Field(default=30, ge=0)
    spill: SpillPolicy = SpillPolicy()
    ui_preview_bytes: int = Field(default=2000, ge=0, le=100_000)

    autostart: bool = True
    server_port: int | None = Field(default=None, gt=0, lt=2**16)
    server_idle_minutes: float = Field(default=30, gt=0)
    server_ends_with_process: bool = False

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @field_validator("max_concurrency")
    @classmethod
    def _positive_or_default(cls, cap: int) -> int:
        return cap if cap > 0 else DEFAULT_CONCURRENCY

    @model_validator(mode="after")
    def _spills_live_at_home(self) -> Self:
        if not self.spill.url:
            policy = SpillPolicy.model_validate(dict(self.spill) | {"url": self.home / "spills"})
            object.__setattr__(self, "spill", policy)
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        written = env_settings(), _from_file.get()
        return init_settings, *(InitSettingsSource(settings_cls, _with_nones(w)) for w in written)


_from_file: ContextVar[dict[str, Any]] = ContextVar("toolsched settings file")


def read_file(file: Path) -> dict[str, Any]:
    """Only the file of the current folder may be missing."""
    data = b""
    try:
        data = file.read_bytes() if file is not FILE or file.exists() else data
        found = tomllib.loads(data.decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        why = f"{error}{unseen_space(data)}"
        raise ConfigError(f"cannot read {file}, which must be TOML in UTF-8: {why}") from None
    return found if file is FILE else _anchored(found, file.absolute().parent)


def _anchored(found: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A file means the same from wherever it is named, so its paths start at its own folder."""

    def anchor(table: Any, key: str) -> None:
        if isinstance(table, dict) and isinstance(path := table.get(key), str) and path:
            table[key] = path if "://" in path else str(folder / Path(path).expanduser())

    anchor(found, "home")
    anchor(found, "mcp")
    anchor(found.get("spill"), "url")
    if isinstance(modules := _split(found.get("tools")), list):
        found["tools"] = [str(folder / m) if str(m).endswith(".py") else m for m in modules]
    return found


def default_file() -> Path | None:
    """The file that `--settings` or its variable names, or else `FILE`, of the current folder."""
    if not (named := os.environ.get(FILE_VARIABLE)):
        return FILE
    return Path(named).expanduser() if or_none(named) else None


def load_settings(file: Path | None = FILE, /, **arguments: Any) -> Settings:
    file = default_file() if file is FILE else file
    token = _from_file.set(read_file(file) if file else {})
    try:
        return Settings(**arguments)
    except (ValidationError, SettingsError) as error:
        what = problems(error) if isinstance(error, ValidationError) else error
        where = f"the arguments, the TOOLSCHED_* variables and {file or 'no file'}"
        raise ConfigError(f"bad setting: {what} (settings come from {where})") from None
    finally:
        _from_file.reset(token)


def checked_scope(scope: str | None) -> str | None:
    try:
        return _SCOPE.validate_python(scope)
    except ValidationError as error:
        raise ConfigError(f"bad scope: {problems(error)}") from None

"""Derives a tool's description, JSON Schema and validation from a Python function."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, TypeAlias, get_args

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from typing_extensions import TypeVar

from toolsched.core.errors import ConfigError
from toolsched.core.references import BadArguments
from toolsched.core.text import problems

_CONTEXT_MARK = "toolsched.ToolContext"
_T = TypeVar("_T", default=Any)

ToolContext: TypeAlias = Annotated[_T, _CONTEXT_MARK]
"""Marks the parameter that receives `context=`. Write `ToolContext[MyType]` to give it a type."""


def name_of(fn: Callable[..., Any]) -> str:
    inner = _unwrap(fn)
    return getattr(inner, "__name__", type(inner).__name__)


def context_parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # some built-ins have no signature
        return []
    return [p.name for p in parameters if _is_context(_evaluate(p.annotation, fn))]


class Signature:
    def __init__(self, fn: Callable[..., Any]) -> None:
        signature = inspect.signature(fn)
        doc = docstring_parser.parse(inspect.getdoc(_unwrap(fn)) or "")
        notes = {parameter.arg_name: parameter.description for parameter in doc.params}
        self.description = (doc.description or "").strip()
        self.returns = _evaluate(signature.return_annotation, fn)

        # What a partial has bound is the author's choice, and not the model's to change.
        hidden = {*context_parameters(fn), *getattr(fn, "keywords", ())}
        fields: dict[str, Any] = {}
        takes_any_keyword = False
        for parameter in signature.parameters.values():
            if parameter.kind is Parameter.VAR_KEYWORD:
                takes_any_keyword = True
            elif parameter.kind is Parameter.POSITIONAL_ONLY:
                raise ConfigError(
                    f"tool '{name_of(fn)}': '{parameter.name}' is positional-only, "
                    "but a tool takes its arguments by name"
                )
            elif parameter.kind is not Parameter.VAR_POSITIONAL and parameter.name not in hidden:
                # Fields go by aliases, as a parameter may have a name that pydantic reserves.
                fields[f"field {len(fields)}"] = _field(parameter, fn, notes.get(parameter.name))
        self._hidden = hidden
        config = ConfigDict(
            extra="allow" if takes_any_keyword else "forbid", arbitrary_types_allowed=True
        )
        try:
            self._model: type[BaseModel] = create_model("Arguments", __config__=config, **fields)
            self.schema = self._model.model_json_schema(schema_generator=_Schema)
        except PydanticUserError as error:
            raise ConfigError(
                f"tool '{name_of(fn)}' has a parameter that a model cannot fill. Annotate it "
                "ToolContext or, if it is an agent's context, leave the tool with the agent"
            ) from error
        del self.schema["title"]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The keywords to call the function with, converted to its types."""
        try:
            model = self._model.model_validate(arguments)
        except ValidationError as error:
            raise BadArguments(problems(error)) from None
        extra = {k: v for k, v in (model.model_extra or {}).items() if k not in self._hidden}
        fields = self._model.model_fields.items()
        return extra | {str(field.alias): getattr(model, name) for name, field in fields}


def _field(parameter: Parameter, fn: Callable[..., Any], note: str | None) -> tuple[Any, Any]:
    annotation = _evaluate(parameter.annotation, fn)
    notes = [Field(description=note)] if note else []
    default = parameter.default
    if isinstance(default, FieldInfo):
        return Annotated[annotation, *notes, default], Field(alias=parameter.name)
    if default is Parameter.empty:
        return Annotated[annotation, None, *notes], Field(alias=parameter.name)
    # A factory hands over the default itself, as Python would; pydantic would copy it.
    shown: Any = {"default": default} if isinstance(default, str | int | float | None) else None
    field = Field(default_factory=lambda: default, alias=parameter.name, json_schema_extra=shown)
    return Annotated[annotation, None, *notes], field


def _evaluate(annotation: Any, fn: Callable[..., Any]) -> Any:
    """Resolve a postponed annotation. One that names a type-checking import checks nothing."""
    if annotation is Parameter.empty:
        return Any
    if not isinstance(annotation, str):
        return annotation
    inner = inspect.unwrap(_unwrap(fn))
    names = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
    try:
        return _evaluate(eval(annotation, names), fn)
    except NameError:
        return ToolContext if "ToolContext" in annotation else Any


def _is_context(annotation: Any) -> bool:
    options = (annotation, *get_args(annotation))
    return any(_CONTEXT_MARK in getattr(option, "__metadata__", ()) for option in options)


def _unwrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn.func if isinstance(fn, functools.partial) else fn


class _Schema(GenerateJsonSchema):
    """No titles, which only spend tokens; and any JSON for a type that has no schema."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}

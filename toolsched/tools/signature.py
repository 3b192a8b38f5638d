"""Derives a tool's description, JSON Schema and validation from a Python function."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, TypeAlias, get_args

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from typing_extensions import TypeVar

from toolsched.core.errors import ConfigError
from toolsched.tools.annotations import Namespace
from toolsched.tools.conversion import Conversion
from toolsched.tools.progress import Progress
from toolsched.tools.schemas import Schema
from toolsched.values.text import label

_CONTEXT_MARK = "toolsched.ToolContext"
_KEY_MARK = "toolsched.IdempotencyKey"
_T = TypeVar("_T", default=Any)

ToolContext: TypeAlias = Annotated[_T, _CONTEXT_MARK]
"""Marks the parameter that receives `context=`. Write `ToolContext[MyType]` to give it a type."""

IdempotencyKey: TypeAlias = Annotated[str, _KEY_MARK]
"""Marks a parameter that gets a key for this call, to hand to an API that takes one.

The key is a UUID. It is the same for every attempt of the call, through retries and, under a
`batch_id`, through resumes on any machine. It differs for any other call.
"""


def name_of(fn: Callable[..., Any]) -> str:
    inner = _unwrap(fn)
    return getattr(inner, "__name__", type(inner).__name__)


def context_parameters(fn: Callable[..., Any]) -> list[str]:
    return _annotated(fn, functools.partial(_is_marked, _CONTEXT_MARK))


def key_parameters(fn: Callable[..., Any]) -> list[str]:
    return _annotated(fn, functools.partial(_is_marked, _KEY_MARK))


def progress_parameters(fn: Callable[..., Any]) -> list[str]:
    return _annotated(fn, _is_progress)


def _annotated(fn: Callable[..., Any], fits: Callable[[Any, Namespace], bool]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # some built-ins have no signature
        return []
    names = Namespace(_unwrap(fn))
    return [p.name for p in parameters if fits(p.annotation, names)]


class Signature:
    def __init__(self, fn: Callable[..., Any], supplied: list[str]) -> None:
        self._name = name_of(fn)
        signature = inspect.signature(fn)
        doc = docstring_parser.parse(inspect.getdoc(_unwrap(fn)) or "")
        self._notes = {parameter.arg_name: parameter.description for parameter in doc.params}
        self.description = (doc.description or "").strip()

        # What a partial has bound is the author's choice, and not the model's to change.
        self._hidden = {*supplied, *getattr(fn, "keywords", ())}
        self._parameters = signature.parameters.values()
        names = Namespace(_unwrap(fn))
        self._built = self._build(names)  # now, so that a wrong signature is refused at once
        self._unresolved = names if names.missing else None
        self.returns = names.adapt(names.evaluate(signature.return_annotation))

    @property
    def schema(self) -> Schema:
        return self._arguments.schema

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The keywords to call the function with, converted to its types."""
        model = self._arguments.convert(arguments)
        extra = {k: v for k, v in (model.model_extra or {}).items() if k not in self._hidden}
        fields = type(model).model_fields.items()
        return extra | {str(field.alias): getattr(model, name) for name, field in fields}

    @functools.cached_property
    def _arguments(self) -> Conversion:
        """By the first use, a class that the module defines below the function exists."""
        return self._build(self._unresolved) if self._unresolved else self._built

    def _build(self, names: Namespace) -> Conversion:
        fields: dict[str, Any] = {}
        takes_any_keyword = False
        for each in self._parameters:
            if each.kind is Parameter.VAR_KEYWORD:
                takes_any_keyword = True
            elif each.kind is Parameter.POSITIONAL_ONLY:
                raise ConfigError(
                    f"tool '{self._name}': '{each.name}' is positional-only, "
                    "but a tool takes its arguments by name"
                )
            elif each.kind is not Parameter.VAR_POSITIONAL and each.name not in self._hidden:
                # Fields go by aliases, as a parameter may have a name that pydantic reserves.
                fields[f"field {len(fields)}"] = _field(each, names, self._notes.get(each.name))
        config = ConfigDict(
            extra="allow" if takes_any_keyword else "forbid", arbitrary_types_allowed=True
        )
        try:
            model = create_model("Arguments", __config__=config, **fields)
            model.model_rebuild(raise_errors=False, _types_namespace=names.locals)
            return Conversion(model)
        except PydanticUserError as error:
            raise ConfigError(self._unfillable(error)) from error

    def _unfillable(self, error: PydanticUserError) -> str:
        start = f"tool '{self._name}' has a parameter"
        if error.code == "typed-dict-version":
            return f"{start} whose type pydantic refuses: {error.message}"
        return (
            f"{start} that a model cannot fill: {label(error.message, 300)} Mend its type. If it "
            "is no argument, annotate it ToolContext; if it is an agent's context, leave the tool "
            "with the agent"
        )


def _field(parameter: Parameter, names: Namespace, note: str | None) -> tuple[Any, Any]:
    annotation = names.adapt(names.evaluate(parameter.annotation))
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


def _is_marked(mark: str, written: Any, names: Namespace) -> bool:
    names.missing.clear()
    annotation = names.evaluate(written)
    if names.missing and mark.rpartition(".")[2] in str(written):  # imported for type checkers only
        return True
    options = (annotation, *get_args(annotation))
    return any(mark in getattr(option, "__metadata__", ()) for option in options)


def _is_progress(written: Any, names: Namespace) -> bool:
    names.missing.clear()
    annotation = names.evaluate(written)
    is_for_type_checkers = "Progress" in names.missing
    return is_for_type_checkers or any(o is Progress for o in (annotation, *get_args(annotation)))


def _unwrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn.func if isinstance(fn, functools.partial) else fn

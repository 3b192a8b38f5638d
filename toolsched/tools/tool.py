"""`Tool` and `@tool`: a function, with what the scheduler and the model need to know of it."""

import functools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from toolsched.core.calls import Hints
from toolsched.core.claims import EVERYTHING, Reach
from toolsched.core.errors import ConfigError
from toolsched.core.hints import override
from toolsched.threads import is_async
from toolsched.tools.arguments import Validator, as_declared, schema_validator, without_nulls
from toolsched.tools.claims import Claim
from toolsched.tools.existing import options_of
from toolsched.tools.keys import key_aliases
from toolsched.tools.progress import reporter
from toolsched.tools.rates import per_second
from toolsched.tools.schemas import Schema
from toolsched.tools.secrets import Secrets, has_secrets
from toolsched.tools.signature import (
    Signature,
    context_parameters,
    key_parameters,
    name_of,
    progress_parameters,
)

P = ParamSpec("P")
R = TypeVar("R")
NeedsApproval = bool | str | Callable[[dict[str, Any]], Any]

HintsOf = Callable[[dict[str, Any]], Hints | None]


class Hinting(NamedTuple):
    """The hints that a tool declares, and the function that finds those of one call."""

    declared: Hints
    by_argument: HintsOf | None

    @classmethod
    def of(cls, hints: "Hints | HintsOf | Hinting | None") -> "Hinting":
        if isinstance(hints, Hinting):
            return hints
        if callable(hints):
            return cls(Hints(), hints)
        return cls(Hints.model_validate(hints or {}), None)


class Tool(Generic[P, R]):
    """A function that a model may call. Calling the `Tool` calls the function directly.

    Args:
        fn: Sync or async. It gets the arguments as keywords.
        name: The function's name by default.
        description: The function's docstring by default.
        parameters: A JSON Schema for the arguments. By default the signature gives one.
        hints: What the tool says about its effects, or a function from a call's checked
            arguments to its hints.
        stop_after: When a call succeeds, skip the calls of its batch that have not started.
        timeout: Seconds that one attempt may take.
        retries: Further attempts after a failure. Only a repeatable call is retried.
        rate: How often attempts may start, such as `"5/s"`, `"100/min"` or `"1000/h"`.
        tags: Ordinary Prefect tags for the tool's task runs.
        spill: A cap in bytes for this tool, or `False` to give the model the whole output.
        reads: A claim function for what a call reads.
        writes: A claim function for what a call writes.
        needs_approval: Whether a person must approve each call, or why; or a function that says
            so from the checked arguments.
    """

    reach: Reach = EVERYTHING  # what a call touches, if it claims nothing

    def __init__(
        self,
        *,
        fn: Callable[P, R],
        name: str | None = None,
        description: str | None = None,
        parameters: Schema | None = None,
        hints: Hints | HintsOf | Hinting | None = None,
        stop_after: bool = False,
        timeout: float | None = None,
        retries: int = 0,
        rate: str | None = None,
        tags: Iterable[str] = (),
        spill: bool | int | None = None,
        reads: Claim | None = None,
        writes: Claim | None = None,
        needs_approval: NeedsApproval = False,
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"a tool is a function or a Tool, not a {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.name = name_of(fn) if name is None else name
        self.hints, self._hints_of = Hinting.of(hints)
        self.stop_after = stop_after
        self.timeout = timeout
        self.retries = retries
        self.rate = rate
        self.tags = (tags,) if isinstance(tags, str) else tuple(tags)
        self.spill = self.name != "read" if spill is None else spill
        self.reads = reads
        self.writes = writes
        self.needs_approval = needs_approval
        self._check()

        self._context_parameters = context_parameters(fn)
        self._progress_parameters = progress_parameters(fn)
        self._key_parameters = key_parameters(fn)
        self._given_parameters = parameters
        self._validate: Validator
        if parameters is None:
            supplied = self._context_parameters + self._progress_parameters + self._key_parameters
            self._signature = signature = Signature(fn, supplied)
            self._validate = signature.validate
            self.description = signature.description if description is None else description
            self._returns = signature.returns
        else:
            self.parameters, self._validate = parameters, schema_validator(self.name, parameters)
            self.description = description or ""
            self._returns = Any

    @functools.cached_property
    def parameters(self) -> Schema:
        """The JSON Schema of the arguments."""
        return self._signature.schema

    @functools.cached_property
    def _key_aliases(self) -> dict[str, str]:
        return key_aliases(self.parameters)

    @functools.cached_property
    def _secrets(self) -> Secrets | None:
        schema = self.parameters
        return Secrets(schema, self._key_aliases) if has_secrets([schema], schema) else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        """On a method, bind `self` as Python would."""
        if instance is None:
            return self
        options = self._options()
        options["fn"] = MethodType(self.fn, instance)
        return Tool(**options)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in (*_ToolOptions.__annotations__, "fn")}
        hints = Hinting(self.hints, self._hints_of)
        return options | {"hints": hints, "parameters": self._given_parameters}

    def _check(self) -> None:
        claims = [claim for claim in (self.reads, self.writes) if claim is not None]
        faults = {
            "its name is empty": not self.name,
            "timeout must be above 0 seconds": self.timeout is not None and not self.timeout > 0,
            "retries must be a whole number, 0 or more": (
                not isinstance(self.retries, int) or self.retries < 0
            ),
            "spill must be True, False or a whole number of bytes": not isinstance(self.spill, int),
            "reads and writes take a function, such as paths('path')": (
                not all(map(callable, claims))
            ),
            "claims never relax destructive or stop_after, which always run alone; drop one": (
                claims and (self.hints.destructive or self.stop_after)
            ),
            "its hints function must not be async": self._hints_of and is_async(self._hints_of),
            "needs_approval takes True, False, a reason or a function": not (
                isinstance(self.needs_approval, bool | str) or callable(self.needs_approval)
            ),
            "it is read-only, yet claims to write": self.writes and self.hints.read_only,
        }
        for fault, applies in faults.items():
            if applies:
                raise ConfigError(f"tool '{self.name}': {fault}")
        try:
            if self.rate is not None:
                per_second(self.rate)
        except ValueError as error:
            raise ConfigError(f"tool '{self.name}': {error}") from None


AnyTool = Tool[..., Any]


def checked_arguments(tool: AnyTool, arguments: dict[str, Any]) -> dict[str, Any]:
    """The keywords for a tool's function. Raises `BadArguments`."""
    return tool._validate(declared_arguments(tool, arguments))


def declared_arguments(tool: AnyTool, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments under the names, and in the shapes, that the tool's check reads."""
    schema = tool.parameters
    return without_nulls(as_declared(arguments, schema, tool._key_aliases), schema)


def take_secrets_from(tool: AnyTool, schema: Schema) -> None:
    """For a tool whose own schema is a mere outline of this one."""
    tool._secrets = Secrets(schema, {}) if has_secrets([schema], schema) else None


def secrets_of(tool: AnyTool | None) -> Secrets | None:
    return tool._secrets if tool else None


def supplied_arguments(tool: AnyTool, context: Any, key: Callable[[], str]) -> dict[str, Any]:
    """The keywords that come from the scheduler, and not from the call."""
    supplied = dict.fromkeys(tool._context_parameters, context)
    supplied |= {name: key() for name in tool._key_parameters}
    return supplied | {name: reporter() for name in tool._progress_parameters}


def hints_function(tool: AnyTool | None) -> HintsOf | None:
    return tool._hints_of if tool else None


def return_type(tool: AnyTool) -> Any:
    return tool._returns


class _ToolOptions(TypedDict, total=False):
    name: str
    description: str
    stop_after: bool
    timeout: float | None
    retries: int
    rate: str | None
    tags: Iterable[str]
    spill: bool | int | None
    reads: Claim | None
    writes: Claim | None
    needs_approval: NeedsApproval


class _Declaration(_ToolOptions, total=False):
    hints: Hints | HintsOf | None
    read_only: bool | None
    idempotent: bool | None
    destructive: bool | None
    repeatable: bool | None


@overload
def tool(fn: Callable[P, R], /, **options: Unpack[_Declaration]) -> Tool[P, R]: ...
@overload
def tool(fn: Any, /, **options: Unpack[_Declaration]) -> AnyTool: ...
@overload
def tool(**options: Unpack[_Declaration]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: object = None, /, **options: Any) -> Any:
    """Make a `Tool` from a function's signature and docstring.

    Takes the fields of `Hints` and the options of `Tool` as keywords. Given a `Tool`, or a tool of
    Pydantic AI or LangChain, it keeps all that the keywords do not change.
    """
    if fn is None:
        return functools.partial(tool, **options)
    hints = Hints(**{name: options.pop(name, None) for name in Hints.model_fields})
    kept = fn._options() if isinstance(fn, Tool) else options_of(fn)
    old, new = Hinting.of(kept.get("hints")), Hinting.of(options.get("hints"))
    declared = override(override(old.declared, new.declared), hints)
    # Whoever declares hints anew means them to hold, so an older function must not replace them.
    is_redeclared = override(new.declared, hints) != Hints()
    options["hints"] = Hinting(
        declared, new.by_argument or (None if is_redeclared else old.by_argument)
    )
    return Tool(**kept | options)

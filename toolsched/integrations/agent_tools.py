"""The agent's own tools, whose calls the scheduler runs through the framework's handler."""

from collections.abc import Awaitable, Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from toolsched.core.calls import Call, Hints, Request, Result
from toolsched.core.errors import ConfigError
from toolsched.formats.common import output
from toolsched.threads import is_async
from toolsched.tools.render import Rendered
from toolsched.tools.schemas import Schema
from toolsched.tools.tool import AnyTool, take_secrets_from, tool

HintsByName = Mapping[str, Hints | Mapping[str, Any]]
Arguments = dict[str, Any]

_DECIDERS = "hints", "needs_approval"


def with_blocks(result: Result, blocks: list[Any]) -> str | list[Any]:
    """A result's text, or a list of content blocks that starts with it if there are others."""
    return [{"type": "text", "text": output(result)}, *blocks] if blocks else output(result)


class Declarations:
    """What the user says of the agent's own tools: by name, `Hints` or the keywords of `@tool`."""

    def __init__(self, hints: HintsByName | None, scheduled: Container[str]) -> None:
        self._outlines: dict[str, AnyTool] = {}
        self._options: dict[str, dict[str, Any]] = {}
        for name, declared in (hints or {}).items():
            if name in scheduled:
                raise ConfigError(f"hints names '{name}', the scheduler's tool; use @tool on it")
            try:
                self._options[name] = dict(declared)
                self._outlines[name] = self.tool(name, lambda: None, {}, checked={})
            except (TypeError, ValueError) as error:
                raise ConfigError(f"the hints of '{name}' are wrong: {error}") from None

    def outline(self, call: Call) -> Request:
        """A call that has not been handed over, with enough of its tool to say what it touches."""
        return Request(call, tool=self._outlines.get(call.name))

    def tool(
        self, name: str, fn: Callable[..., Any], schema: Schema, checked: Arguments | None
    ) -> AnyTool:
        """A `Tool` that runs `fn`, with whatever the user has declared under this name.

        `checked` has the arguments, if the framework has checked and converted them already.
        """
        options: Any = self._options.get(name, {})
        # A function that decides by the arguments must not see "yes" where the tool will get True.
        is_strict = checked is None and any(callable(options.get(key)) for key in _DECIDERS)
        parameters = (
            schema | {"required": []} if is_strict else _names_and_defaults(schema, checked or {})
        )
        identity: Any = {"name": name or "unnamed", "parameters": parameters}
        made: AnyTool = tool(fn, **identity, **options)
        take_secrets_from(made, schema)
        return made


def _names_and_defaults(schema: Schema, checked: Arguments) -> Schema:
    """All that claims need of a schema. The check is left to the framework.

    Checked arguments go by other names if a parameter has an alias, or if the only one is a model
    whose fields the schema lists. A default would then stand for a field that is set, so none
    is kept.
    """
    declared = schema.get("properties", {})
    if not checked.keys() <= declared.keys():
        return {"properties": {key: {} for key in declared}}
    properties = {
        key: {"default": each["default"]} if each is not True and "default" in each else {}
        for key, each in declared.items()
    }
    return {"properties": properties}


class AgentToolCall:
    """One call of one of the agent's own tools.

    Args:
        signals: The exceptions by which a tool steers its framework, which has to get them back.
            The one that the tool raised is kept in `signal`.
        on_signal: Called with it at once, before any call that must follow this one can start.
    """

    def __init__(
        self,
        signals: tuple[type[BaseException], ...],
        on_signal: Callable[[BaseException], None] = lambda _: None,
    ) -> None:
        self.signal: BaseException | None = None
        self._signals = signals
        self._on_signal = on_signal

    def request(
        self,
        call: Call,
        schema: Schema,
        declarations: Declarations,
        handler: Callable[[Arguments], Rendered | Awaitable[Rendered]],
        *,
        is_checked: bool = False,
    ) -> Request:
        """The call as the scheduler takes it, with a tool that passes it on to `handler`."""

        def run(**arguments: Any) -> Any:
            with self._attempt():
                return handler(arguments)

        async def arun(**arguments: Any) -> Any:
            with self._attempt():
                answer: Any = handler(arguments)
                return await answer

        fn = arun if is_async(handler) else run
        checked = call.arguments if is_checked else None
        return Request(call, tool=declarations.tool(call.name, fn, schema, checked))

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        self.signal = None
        try:
            yield
        except self._signals as signal:
            self.signal = signal
            self._on_signal(signal)
            raise

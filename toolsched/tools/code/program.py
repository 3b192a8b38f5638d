"""The built-in tool `run_code`, which runs a model's Python in the Monty sandbox."""

import math
from collections.abc import Awaitable, Callable
from enum import Enum
from functools import cached_property
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, Field

from toolsched.core.calls import Media, Result
from toolsched.core.errors import ToolError
from toolsched.extras import require_extra
from toolsched.tools.code.sandbox import claim_sandbox
from toolsched.tools.code.source import SourceSecrets
from toolsched.tools.code.stubs import LEGAL_NAME, PRELOADED, parameter_order, stub
from toolsched.tools.code.weight import weight
from toolsched.tools.render import Rendered, returned
from toolsched.tools.tool import AnyTool, Tool, secrets_of
from toolsched.tools.toolbox import aliases
from toolsched.values.text import jsonable, size_text, strict, utf8


class SubCalls(Protocol):
    """Where a program's calls go."""

    def add(self, name: str, arguments: dict[str, Any]) -> Awaitable[Result]:
        """Queue a call at once, and give its whole result later."""

    def if_cut_short(self, last_words: Callable[[], str]) -> None:
        """Have `last_words()` added to the program's text, should it time out or be cancelled."""

    def end(self) -> bool:
        """Start no further call, and say whether any has no outcome yet."""


class CodeLimits(BaseModel):
    """What one `run_code` program may use.

    Attributes:
        timeout: Seconds from start to end, waiting for tools included.
        compute_seconds: Seconds of the program's own execution.
        max_memory_bytes: The sandbox's heap. What the program hands out may weigh a quarter.
        max_printed_bytes: Printed output beyond this is dropped, with a note.
        max_calls: Sub-calls.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    timeout: float = Field(default=600, gt=0)
    compute_seconds: float = Field(default=10, gt=0)
    max_memory_bytes: int = Field(default=512 * 2**20, gt=0)
    max_printed_bytes: int = Field(default=10 * 2**20, gt=0)
    max_calls: int = Field(default=1000, gt=0)


_PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "The Python program."},
        "description": {"type": "string", "description": "What it does, in a line."},
    },
    "required": ["code"],
    "additionalProperties": False,
}

_GUIDE = """\
Run a Python program that calls the tools below as async functions. Use it to loop over, filter \
or combine results that you need not read yourself: you get only what it prints, and the value \
of its last expression or of a `return`.

- Use `await` at the top level. `await asyncio.gather(...)` overlaps calls where that is safe, \
and keeps the others in order. Await every call: one that has not started at the end is skipped.
- A call that fails raises RuntimeError. One that returns `Any` may give text, such as JSON.
- You may import asyncio, collections, csv, datetime, itertools, json, math and re. There are no \
files, sockets or environment variables, and no `yield`, `del`, `async with`, exception \
subclasses or `gather(return_exceptions=True)`.
- A program may compute for {limits.compute_seconds:g} s and make {limits.max_calls} calls. \
Nothing is kept from one program to the next.

```python
{stubs}
```"""

_PIECE = 2**20
_LONGEST_TRACE = 1_000_000
_UNAWAITED = "[The program ended without awaiting all its calls. Those may or may not have run.]"


class Program(Tool[..., Any]):
    """A tool that calls tools. Its batch passes it `SubCalls`, and gives it no slot.

    It holds no sandbox and is cheap to make, so there may be one for each set of tools.
    """

    def __init__(self, tools: list[AnyTool], limits: CodeLimits) -> None:
        require_extra("code", "code mode")
        self._limits = limits
        self._tools = aliases({tool.name: tool for tool in tools}, LEGAL_NAME, r"[^A-Za-z0-9_]")
        stubs = "\n\n".join(stub(name, tool) for name, tool in self._tools.items())
        super().__init__(
            fn=self._run,
            name="run_code",
            description=_GUIDE.format(limits=limits, stubs=stubs),
            parameters=_PARAMETERS,
            timeout=limits.timeout,
        )

    @property
    def description_without_tools(self) -> str:
        """For where one description has to serve contexts that are offered different tools."""
        stubs = "# Your other tools, with keyword arguments. One that is not here raises NameError."
        return _GUIDE.format(limits=self._limits, stubs=stubs)

    @cached_property
    def _secrets(self) -> SourceSecrets | None:
        takers = {name: tool for name, tool in self._tools.items() if secrets_of(tool)}
        return SourceSecrets(takers) if takers else None

    async def _run(self, sub_calls: SubCalls, code: str, description: str = "") -> Rendered:
        from pydantic_monty import AsyncMonty, MontyError, ResourceLimits

        claim_sandbox()
        host = _Host(sub_calls, self._limits)
        sub_calls.if_cut_short(host.last_words)
        functions = {name: host.function(tool) for name, tool in self._tools.items()}
        limits = ResourceLimits(
            max_feed_duration_secs=self._limits.compute_seconds,
            max_memory=self._limits.max_memory_bytes,
            # A call suspends the program several times; `_Host` keeps the real count.
            max_suspensions=1000 + 10 * self._limits.max_calls,
        )
        try:
            # A worker of its own, since a waiting program would keep a shared one from others.
            async with AsyncMonty(max_processes=1) as pool, pool.checkout(limits=limits) as session:
                await session.feed_run(f"import {', '.join(PRELOADED)}")
                try:
                    value = await session.feed_run(
                        strict(code), external_lookup=functions, print_callback=host.print
                    )
                finally:
                    left_calls = sub_calls.end()  # now, not once the worker has shut down
        except MontyError as error:
            raise ToolError(f"the program failed.\n{_trace(error)}{host.last_words()}") from None
        if weight(value, host.allowance) == math.inf:
            raise ToolError(
                f"the program ran to its end, but its value is {host.too_heavy}. "
                f"Return less.{host.last_words()}"
            )
        outcome = returned(value)
        is_dropped = left_calls or outcome.text.startswith("<coroutine ")
        lines = [host.printed.removesuffix("\n"), outcome.text, _UNAWAITED if is_dropped else ""]
        return Rendered(value, "\n".join(filter(None, lines)), outcome.media)


class _Host:
    """The world outside one program."""

    def __init__(self, sub_calls: SubCalls, limits: CodeLimits) -> None:
        # The host holds a value several times over: copied, as pieces of JSON, joined and encoded.
        self.allowance = limits.max_memory_bytes / 4
        self.too_heavy = f"over {size_text(self.allowance)} when written out, or nested too deep"
        self._unsettled = 0.0  # the weight of the arguments of calls that have no outcome yet
        self._sub_calls = sub_calls
        self._limits = limits
        self._calls = 0
        self._printed = bytearray()
        self._dropped = 0

    @property
    def printed(self) -> str:
        note = f"\n[{self._dropped} more bytes were printed, and dropped]" if self._dropped else ""
        return self._printed.decode(errors="ignore") + note

    def last_words(self) -> str:
        return f"\n\nIt had printed:\n{self.printed}" if self.printed else ""

    def print(self, stream: str, text: str) -> None:
        for at in range(0, len(text), _PIECE):
            data = utf8(text[at : at + _PIECE])
            room = self._limits.max_printed_bytes - len(self._printed)
            self._printed += data[:room]
            self._dropped += max(0, len(data) - room)

    def function(self, tool: AnyTool) -> Callable[..., Awaitable[Any]]:
        names = parameter_order(tool)

        def call(*values: Any, **keywords: Any) -> Awaitable[Any]:
            if len(values) > len(names) or keywords.keys() & names[: len(values)]:
                raise TypeError(f"{tool.name} takes ({', '.join(names)}), each once")
            self._calls += 1
            if self._calls > self._limits.max_calls:
                raise RuntimeError(f"a program may make at most {self._limits.max_calls} calls")
            arguments = dict(zip(names, values, strict=False)) | keywords
            load = weight(arguments, self.allowance)
            if load == math.inf:
                raise RuntimeError(f"{tool.name}: the arguments are {self.too_heavy}")
            if self._unsettled + load > 2 * self.allowance:  # a call that waits holds one copy
                raise RuntimeError(
                    f"{tool.name}: the arguments of the unfinished calls would be over "
                    f"{size_text(2 * self.allowance)}; await some before you make more"
                )
            settled = self._sub_calls.add(tool.name, _plain(arguments))
            self._unsettled += load
            return self._value(tool, settled, load)

        return call

    async def _value(self, tool: AnyTool, settled: Awaitable[Result], load: float) -> Any:
        result = await settled
        self._unsettled -= load
        if result.status != "ok":
            raise RuntimeError(strict(f"{tool.name}: {result.output.removeprefix('Error: ')}"))
        return _plain(result.value)


def _trace(error: Exception) -> str:
    trace = error.display() if hasattr(error, "display") else str(error)
    if (extra := len(trace) - _LONGEST_TRACE) > 0:
        trace = f"{trace[:_LONGEST_TRACE]}\n[{extra} more characters of the error were dropped]"
    return trace.replace('File "<python-input-1>"', 'File "program.py"')


def _plain(value: Any) -> Any:
    """A value in the types that both the sandbox and a JSON Schema know."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str):
        return strict(value)
    if isinstance(value, dict):
        return {
            key if isinstance(key, tuple) else _plain(key): _plain(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, Media):
        return value.data
    return value if isinstance(value, int | float | bytes | None) else jsonable(value)

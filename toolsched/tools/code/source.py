"""Finds the secrets that a program's source holds for the tools that it calls."""

import ast
from collections.abc import Iterator
from typing import Any

from toolsched.tools.code.stubs import parameter_order
from toolsched.tools.secrets import Secrets, has_secrets
from toolsched.tools.tool import AnyTool
from toolsched.values.masking import MASK, masked

_SHORTEST = 4  # of a text that only may be a secret: masking "," would leave little to read


class SourceSecrets(Secrets):
    """Those of `run_code`'s arguments. `takers` are the tools that take a secret, by name.

    A secret that is written out in its call is masked alone. If one gets there in any other way,
    each text of the program may be that secret, and is masked.
    """

    def __init__(self, takers: dict[str, AnyTool]) -> None:
        self._takers = takers

    def mask(self, arguments: dict[str, Any], found: set[str]) -> Any:
        if not any(name in str(arguments) for name in self._takers):
            return arguments
        try:
            code = arguments["code"]
            program, lines = ast.parse(code), code.encode().splitlines(keepends=True)
            for literal in self._secret_literals(program):
                found.update(_spellings(literal, lines))
        except (KeyError, TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
            found.update(line for each in arguments.values() for line in _long_lines(str(each)))
            return dict.fromkeys(arguments, MASK)
        return {
            key: masked(each, found) if isinstance(each, str) else MASK
            for key, each in arguments.items()
        }

    def _secret_literals(self, program: ast.AST) -> Iterator[ast.Constant]:
        nodes = list(ast.walk(program))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        given: list[ast.AST] = []
        for node in nodes:
            if isinstance(node, ast.Name) and (tool := self._takers.get(node.id)):
                given += _secret_arguments(calls[node], tool) if node in calls else [node]
        parts = [part for each in given for part in ast.walk(each)]
        keys = {key for part in parts if isinstance(part, ast.Dict) for key in part.keys}
        yield from (part for part in parts if isinstance(part, ast.Constant) and part not in keys)
        if any(isinstance(part, ast.Name) for part in parts):
            yield from (n for n in nodes if isinstance(n, ast.Constant) and _is_long(n.value))


def _secret_arguments(call: ast.Call, tool: AnyTool) -> list[ast.expr]:
    """The arguments of a call, but for those that are known to hold no secret."""
    root, order = tool.parameters, parameter_order(tool)
    harmless = {name for name in order if not has_secrets([root["properties"][name]], root)}
    if any(isinstance(each, ast.Starred) for each in call.args):
        order = []
    named = [(order[at] if at < len(order) else None, each) for at, each in enumerate(call.args)]
    named += [(each.arg, each.value) for each in call.keywords]
    return [value for name, value in named if name not in harmless]


def _spellings(literal: ast.Constant, lines: list[bytes]) -> set[str]:
    """Its value, and how the source writes it, if that is not the same."""
    value = literal.value
    if value is None or isinstance(value, bool):
        return set()
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    start, end = literal.col_offset, literal.end_col_offset  # in bytes
    spanned = lines[literal.lineno - 1 : literal.end_lineno]
    written = b"".join([*spanned[:-1], spanned[-1][:end]])[start:].decode()
    return {text} if text in written else {text, *_long_lines(written)}


def _is_long(value: object) -> bool:
    return isinstance(value, str | bytes) and len(value.strip()) >= _SHORTEST


def _long_lines(text: str) -> list[str]:
    """A traceback quotes a program line by line."""
    return [line for line in text.splitlines() if _is_long(line)]

"""Finds the tools in a module that the user names."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from toolsched.core.errors import ConfigError
from toolsched.tools.tool import AnyTool, Tool
from toolsched.tools.toolbox import as_tool
from toolsched.values.text import describe


def load_tools(sources: Iterable[str], folder: Path | None = Path()) -> list[AnyTool]:
    """Gather the tools of each `.py` path, or name of a module that is installed or in `folder`."""
    tools = []
    for source in sources:
        try:
            module = _import(source, folder)
        except (Exception, SystemExit) as error:
            raise ConfigError(f"cannot import tools from '{source}': {describe(error)}") from error
        if not (found := _tools_in(module)):
            raise ConfigError(f"'{source}' has no tools; mark its functions with @tool")
        tools += found
    return tools


def _import(source: str, folder: Path | None) -> ModuleType:
    if not source.endswith(".py"):
        if folder:
            _search_in(folder.absolute())
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve(strict=True)
    _search_in(path.parent)
    # Under a name of its own, so that a `types.py` or a second `tools.py` hides nothing.
    name = f"toolsched_tools:{path.with_suffix('')}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _tools_in(module: ModuleType) -> list[AnyTool]:
    """The module's `TOOLS` list, or else its `Tool` objects, or else its own public functions."""
    if hasattr(module, "TOOLS"):
        return [as_tool(item) for item in module.TOOLS]
    members = vars(module).items()
    return [item for _, item in members if isinstance(item, Tool)] or [
        as_tool(item)
        for name, item in members
        if inspect.isfunction(item) and item.__module__ == module.__name__ and name[0] != "_"
    ]

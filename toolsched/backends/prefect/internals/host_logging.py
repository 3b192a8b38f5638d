"""Imports Prefect without letting it take over the host's logging.

On import it would close every handler of the process, and replace the root logger's and uvicorn's.
"""

import importlib
import logging.config
import sys
from types import SimpleNamespace
from typing import Any


def import_prefect() -> None:
    if "prefect.main" in sys.modules:
        return
    # Only Prefect's own view of the logging module changes, so other threads are not affected.
    theirs = vars(importlib.import_module("prefect.logging.configuration"))
    config = SimpleNamespace(dictConfig=_configure_its_own)
    theirs["logging"] = SimpleNamespace(**vars(logging) | {"config": config})
    try:
        importlib.import_module("prefect.main")
    finally:
        theirs["logging"] = logging


def _configure_its_own(config: dict[str, Any]) -> None:
    """Of all that Prefect asks for, set up only the loggers that bear its name."""
    loggers = {name: dict(each) for name, each in config["loggers"].items() if _is_prefects(name)}
    if not logging.getLogger().handlers:  # or nobody would show what a flow or a tool logs
        loggers["prefect"] |= {"handlers": config.get("root", {}).get("handlers", [])}
    builder: Any = logging.config.DictConfigurator(config)
    formatters, handlers = builder.config["formatters"], builder.config["handlers"]
    for name in list(formatters):
        formatters[name] = builder.configure_formatter(formatters[name])
    for name in {name for each in loggers.values() for name in each.get("handlers", ())}:
        handlers[name] = builder.configure_handler(handlers[name])
    for name, each in loggers.items():
        builder.configure_logger(name, each)


def _is_prefects(name: str) -> bool:
    return name.partition(".")[0] == "prefect"

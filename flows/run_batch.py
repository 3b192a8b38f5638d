"""Runs a batch with the tools of the worker's settings, or else with the example tools."""

import os

from toolsched.deploy import run_batch
from toolsched.settings import load_settings

__all__ = ["run_batch"]

if not ((settings := load_settings()).tools or settings.mcp):
    os.environ["TOOLSCHED_TOOLS"] = "examples/file_tools.py"

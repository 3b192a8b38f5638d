"""Prefect servers and processes for one benchmark each."""

import asyncio
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from tests.support.postgres import prefect_on_postgres, stock_prefect
from toolsched.localserver import control, credentials
from toolsched.settings import load_settings

SPAWN = multiprocessing.get_context("spawn")


@contextmanager
def fresh_home():
    with tempfile.TemporaryDirectory() as folder:
        for name in [name for name in os.environ if name.startswith(("PREFECT_", "TOOLSCHED_"))]:
            del os.environ[name]
        os.environ.update(
            TOOLSCHED_HOME=folder,
            PREFECT_HOME=f"{folder}/client",
            PREFECT_LOGGING_LEVEL="CRITICAL",
            DO_NOT_TRACK="1",
            LANGSMITH_TRACING="false",
            PYDANTIC_AI_NO_BANNER="1",
            PYDANTIC_AI_NO_VERSION_CHECK="1",
        )
        yield Path(folder)


@contextmanager
def fresh_server():
    """The process of toolsched's local server. Processes that are started meanwhile use it."""
    with fresh_home() as home:
        try:
            server = control.ensure(load_settings())
            os.environ["PREFECT_API_URL"] = server.api_url
            os.environ["PREFECT_API_AUTH_STRING"] = credentials.auth_string(credentials.read(home))
            yield server.process()
        finally:
            control.stop(home)


@contextmanager
def stock_server(*, on_postgres=False):
    """The same for `prefect server start`, on SQLite as it comes or on PostgreSQL."""
    with fresh_home(), prefect_on_postgres() if on_postgres else stock_prefect() as api_url:
        os.environ["PREFECT_API_URL"] = api_url
        flag = f"--port={httpx.URL(api_url).port}"
        yield next(each for each in psutil.Process().children() if flag in each.cmdline())


def until_idle(process, pause=1):
    """The server records a run for seconds after it ends, which would slow the next one."""
    time.sleep(pause)  # its recorder writes once a second
    while process.cpu_percent(interval=0.3) > 15:
        pass


def in_a_fresh_process(work, *arguments):
    """The value of an async function."""
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(_run, work, *arguments).result()


def _run(work, *arguments):
    return asyncio.run(work(*arguments))

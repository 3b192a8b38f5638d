"""Stock Prefect servers on loopback: on SQLite, and on a real PostgreSQL."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import httpx

from tests.support.programs import free_port, require
from tests.support.waiting import eventually


@contextmanager
def prefect_on_postgres():
    """The address of the server's API. It is set up as docs/production.md says."""
    with _postgres() as database:
        settings = {
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": database,
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
                "prefect.server.concurrency.lease_storage.filesystem"
            ),
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
        }
        with stock_prefect(settings) as api_url:
            yield api_url


@contextmanager
def stock_prefect(settings=(), ui=False, home=None, port=None):
    """The address of the API of `prefect server start`. A `home` keeps its database."""
    with nullcontext(home) if home else tempfile.TemporaryDirectory() as home:
        port = port or free_port()
        api_url = f"http://127.0.0.1:{port}/api"
        env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        env |= dict(settings) | {
            "PREFECT_HOME": home,
            "PREFECT_UI_STATIC_DIRECTORY": f"{home}/ui",
            "PREFECT_API_URL": api_url,
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
            "DO_NOT_TRACK": "1",
        }
        command = [sys.executable, "-m", "prefect", "--no-prompt", "server", "start"]
        command += ["--ui" if ui else "--no-ui", "--host=127.0.0.1", f"--port={port}"]

        def answers():
            with suppress(httpx.TransportError):
                return httpx.get(f"{api_url}/health").is_success

        with _serving(command, answers, Path(home), env=env):
            yield api_url


@contextmanager
def _postgres():
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = require(str(debians[-1]) if debians else "initdb", "the system package postgresql")
    programs, port = Path(initdb).resolve().parent, free_port()
    with tempfile.TemporaryDirectory() as folder:
        user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            user = {"user": "nobody"}
            shutil.chown(folder, "nobody")
        data = f"--pgdata={folder}/data"
        create = [initdb, data, "--username=prefect", "--auth=trust", "--no-sync", "-E", "UTF8"]
        subprocess.run(
            [*create, "--no-locale"], check=True, capture_output=True, cwd=folder, **user
        )
        command = [
            programs / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
        ]
        probe = [programs / "pg_isready", "--quiet", "--host=127.0.0.1", f"--port={port}"]
        with _serving(command, lambda: not subprocess.call(probe), Path(folder), **user):
            yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"


@contextmanager
def _serving(command, answers, folder, **options):
    log = folder / "server.log"
    with ExitStack() as stack:
        output = stack.enter_context(log.open("wb"))
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, **options)
        stack.callback(_stop, process)

        def is_ready():
            assert process.poll() is None, log.read_text(errors="replace")[-2000:]
            return answers()

        eventually(is_ready, timeout=180, pause=0.3)
        yield


def _stop(process):
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()

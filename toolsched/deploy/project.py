"""Brings the deployments of a folder's `prefect.yaml` to a server, through Prefect's commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from toolsched.backends.prefect.deployments import ensure_pool, expand
from toolsched.backends.prefect.server import Server
from toolsched.batchfile import read_document
from toolsched.core.errors import ConfigError
from toolsched.settings import Settings
from toolsched.values.text import problems

FILE = Path("prefect.yaml")
_PREFECT = [sys.executable, "-P", "-m", "prefect"]
_TRACEBACK = re.compile(r"^Traceback .*\n(?: .*\n)*", re.MULTILINE)


class _Pool(BaseModel):
    name: str = Field(pattern=r"^[^/%&><]+$")


class _Deployment(BaseModel):
    name: str
    entrypoint: str
    work_pool: _Pool


class Project(BaseModel):
    """As much of the file as it takes to find its work pools. Prefect reads the rest."""

    deployments: list[_Deployment] = Field(min_length=1)

    @classmethod
    def read(cls, settings: Settings) -> "Project":
        document = read_document(str(FILE), settings.spill) if FILE.stat().st_size else {}
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise ConfigError(f"{FILE} cannot be deployed: {problems(error)}") from None

    def deploy(self, server: Server, environment: dict[str, str]) -> dict[str, list[str]]:
        """Deploy everything, and return the command of a worker for each process pool."""
        names = sorted({expand(each.work_pool.name) for each in self.deployments})
        pools = [name for name in names if ensure_pool(server, name) == "process"]
        deployed = subprocess.run(
            [*_PREFECT, "--no-prompt", "deploy", "--all"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        said = os.fsdecode(deployed.stdout)
        if deployed.returncode or "Skipping" in said:  # it skips a wrong file, and exits with 0
            why = _TRACEBACK.sub("", said).strip()[-1500:]
            raise ConfigError(f"`prefect deploy --all` failed on {FILE}:\n{why}")
        return {name: [*_PREFECT, "worker", "start", f"--pool={name}"] for name in pools}

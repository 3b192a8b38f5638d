"""Runs the official MCP conformance suite, which `.ci/system-packages` installs into .tools."""

import json
import subprocess
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from tests.support.machine import quiet
from tests.support.programs import require

LEGACY, MODERN = ERAS = "2025-11-25", "2026-07-28"

# These allow a server 0.8 to 2 s for some answer, whatever `--timeout` says, and a busy machine
# can take longer. So they are scored by a run of their own, while no other test runs.
_HURRIED = {"server-stateless", "server-sse-multiple-streams"}


def conformance(side, era, *options):
    """Each scenario that `era` scores, with why it failed: an empty list is a pass.

    `side` is "server", with the options `--url URL`, or "client", with `--command COMMAND`.
    """
    program = Path(require("conformance", "npm's @modelcontextprotocol/conformance"))
    node = require(program.parents[2] / "node/bin/node", "conda-forge's nodejs 22")
    requirements = program.resolve().parents[1] / "requirements" / f"{era}.yaml"
    scored = YAML(typ="safe").load(requirements)[side]
    prefix = "server-" if side == "server" else ""

    def run(names, *choice):
        with tempfile.TemporaryDirectory() as folder:
            command = [node, program, side, *choice, "--output-dir", folder, *options]
            suite = subprocess.run(command, capture_output=True, encoding="utf-8")
            return {name: _failures(Path(folder), prefix + name, suite) for name in names}

    outcomes = run(set(scored) - _HURRIED, "--requirements", era)
    for name in _HURRIED.intersection(scored):
        with quiet():
            outcomes |= run([name], "--scenario", name, "--spec-version", era)
    return outcomes


def misses(outcomes):
    return {name: failures for name, failures in outcomes.items() if failures}


def _failures(folder, scenario, suite):
    reports = list(folder.glob(f"{scenario}-????-??-??T*/checks.json"))
    checks = json.loads(reports[0].read_bytes()) if reports else []
    failures = [
        f"{check['id']}: {check.get('errorMessage') or check['description']}"
        for check in checks
        if check["status"] == "FAILURE"
    ]
    if not failures and not any(check["status"] == "SUCCESS" for check in checks):
        return [f"no check ran: {suite.stderr[-2000:]}"]
    return failures

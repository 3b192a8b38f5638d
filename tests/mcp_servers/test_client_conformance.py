"""The official conformance suite, on the client that `Scheduler(mcp=...)` and `login` use."""

import asyncio
import json
import re
import shlex
import sys
import threading
from contextlib import suppress

import pytest

from tests.support.batches import calls
from tests.support.conformance import LEGACY, MODERN, conformance, misses
from tests.support.mcp_oauth import browse
from tests.support.mcp_proxied import Proxied, Server, running
from tests.support.mcp_servers import HERE
from tests.support.programs import ROOT
from toolsched import ConfigError, Scheduler
from toolsched.mcp import oauth
from toolsched.mcp.config import read_config

MISSES = {
    LEGACY: {"elicitation-sep1034-client-defaults"},
    MODERN: {"request-metadata", "sep-2322-client-request-state"},
}
SAMPLES = {"number": 2, "integer": 2, "boolean": True, "array": [], "object": {}}
MOST_SIGN_INS = 3
UNSCORED = re.compile("client-credentials|enterprise|dpop|wif-jwt|preservation")
DOCUMENT = {
    "clientMetadataUrl": "https://conformance-test.local/client-metadata.json",  # never fetched
    "redirectUri": "http://127.0.0.1:0/callback",
}

# The suite starts all its clients at once. Each hands its scenario to this warm process.
HAND_OVER = """
import json, os, socket, sys
job = {k[16:].lower(): v for k, v in os.environ.items() if k.startswith("MCP_CONFORMANCE_")}
body = json.dumps(job | {"url": sys.argv[2]}).encode()
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as driver:
    driver.sendall(b"POST / HTTP/1.0\\r\\nContent-Length: %d\\r\\n\\r\\n%b" % (len(body), body))
    driver.recv(1)
"""


class User(Proxied):
    """Calls every tool of a scenario's server, and signs in whenever an error says to."""

    def do_POST(self):
        job = json.loads(self.body)
        if not UNSCORED.search(job["scenario"]):
            with self.server.turns, suppress(ConfigError):  # some scenarios want a sign-in refused
                self.play(job["scenario"], job["url"], json.loads(job.get("context", "{}")))
        self.respond(200)

    def play(self, scenario, url, context):
        client = {k: v for k, v in context.items() if k in ("client_id", "client_secret", "issuer")}
        config = {"s": {"url": url, "oauth": DOCUMENT if scenario == "auth/basic-cimd" else client}}
        for _ in range(MOST_SIGN_INS):
            errors = call_all(config, context.get("toolCalls", ()))
            if not (advice := re.search("`toolsched login s(.*)`", errors)):
                break
            scopes = [flag.partition("=")[2] for flag in shlex.split(advice[1])]
            server = read_config(config, self.server.home)["s"]
            asyncio.run(oauth.sign_in("s", server, scopes, browse))


def call_all(config, wanted):
    """The errors of the calls. A server that failed to list its tools says why at any call."""
    with Scheduler([], mcp=config, scope=None) as scheduler:
        tools = [tool for tool in scheduler.tools if tool.name.startswith("s__")]
        given = [(f"s__{each['name']}", each["arguments"]) for each in wanted]
        batch = given or [(tool.name, sample(tool.parameters)) for tool in tools] or ["s__any"]
        return "\n".join(result.error or "" for result in scheduler.execute(calls(*batch)))


def sample(schema):
    properties = schema.get("properties", {})
    return {name: SAMPLES.get(each.get("type"), "text") for name, each in properties.items()}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("era", [LEGACY, MODERN])
def test_the_client_passes_all_but_the_documented_scenarios(era, home, tmp_path, monkeypatch):
    (script := tmp_path / "client.py").write_text(HAND_OVER)
    monkeypatch.setattr(oauth, "FOLDER", tmp_path / "tokens")  # another run may have had a port
    monkeypatch.setenv("NODE_OPTIONS", f'--require "{HERE / "loopback.cjs"}"')
    with running(Server(User)) as driver:
        driver.home, driver.turns = home, threading.Semaphore(3)
        command = shlex.join([sys.executable, "-S", str(script), str(driver.server_port)])
        outcomes = conformance("client", era, "--command", command, "--timeout", "240000")
    assert misses(outcomes).keys() == MISSES[era], json.dumps(misses(outcomes), indent=1)
    score = f"{len(outcomes) - len(MISSES[era])} of {len(outcomes)}"
    assert all(each in (ROOT / "docs/mcp.md").read_text() for each in (score, *MISSES[era]))

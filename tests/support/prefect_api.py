"""Reads a Prefect server as the UI does. A `run_id` is a `Run.id` or a flow run's id.

What is read of a run includes all that this process has recorded, but for `task_runs_now`.
"""

import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import httpx

from tests.support.waiting import eventually
from toolsched import backends
from toolsched.localserver import credentials

FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")


class Api(httpx.Client):
    def __init__(self, api_url, home=None):
        """A local server other than the one that the tests share needs its `home`."""
        secret = os.environ.get("PREFECT_API_AUTH_STRING", ":")
        if home:
            secret = credentials.auth_string(credentials.read(home))
        super().__init__(
            base_url=api_url,
            auth=tuple(secret.split(":")),
            timeout=30,
            # The server closes a connection after a 503, which would break the next request on it.
            headers={"Connection": "close"},
        )
        self.api_url = api_url

    def ask(self, method, path, body=None):
        """SQLite answers 503 while it is busy."""
        answers = (self.request(method, path, json=body) for _ in range(100))
        answer = next(each for each in answers if each.status_code != 503).raise_for_status()
        return answer.json() if answer.content else None

    def flow_run(self, run_id):
        backends.flush()
        return self.ask("GET", f"/flow_runs/{self.flow_run_id(run_id)}")

    def flow_run_id(self, run_id):
        """A run that began before its flow run is that flow run's idempotency key."""
        own = str(run_id)[:36]
        either = {"operator": "or_", "id": {"any_": [own]}, "idempotency_key": {"any_": [own]}}
        return eventually(lambda: self.ask("POST", "/flow_runs/filter", {"flow_runs": either}))[0][
            "id"
        ]

    def task_runs_now(self, run_id):
        return {run["name"]: run for run in self._of_flow_run("task_runs", run_id)}

    def task_runs(self, run_id, count):
        """By name, once `count` of them have been recorded as ended."""

        def ended():
            runs = self.task_runs_now(run_id)
            # A run's state is read apart from the run, and may lag it.
            states = [run["state"]["type"] for run in runs.values() if run["state"]]
            return sum(state in FINAL for state in states) >= count and runs

        backends.flush()
        return eventually(ended)

    def artifacts(self, run_id):
        backends.flush()
        return self._of_flow_run("artifacts", run_id)

    def logs(self, run_id):
        backends.flush()
        body = {"logs": {"flow_run_id": {"any_": [self.flow_run_id(run_id)]}}}
        return self.ask("POST", "/logs/filter", body)

    def limit(self, scope, kind):
        return self.ask("GET", f"/v2/concurrency_limits/tag:toolsched.{scope}.{kind}")

    def held(self, scope):
        """The slots in use, parallel and exclusive."""
        return tuple(self.limit(scope, kind)["active_slots"] for kind in ("parallel", "exclusive"))

    def is_given_back(self, scope):
        """Waits for the moment that a lease lingers after its last call."""
        return eventually(lambda: self.held(scope) == (0, 0), timeout=15)

    def _of_flow_run(self, kind, run_id):
        body = {"flow_runs": {"id": {"any_": [self.flow_run_id(run_id)]}}}
        return self.ask("POST", f"/{kind}/filter", body)


def holding(secret, folder):
    """The names of the files under a folder, Prefect's database included, that hold a secret."""
    found = []
    for file in Path(folder).rglob("*"):
        with suppress(OSError):
            found += [file.name] * (secret.encode() in file.read_bytes())
    return found


class Backend:
    """What a server should show of a test, as far as its back end tells one. `api` may be None."""

    def __init__(self, api, scope, is_leased):
        self.api, self.scope, self.is_leased = api, scope, is_leased

    def holds(self, parallel, exclusive):
        if self.is_leased:
            return self.api.held(self.scope) == (parallel, exclusive)
        path = f"/v2/concurrency_limits/tag:toolsched.{self.scope}.exclusive"
        return not self.api or self.api.get(path).status_code == 404

    def shows(self, run_id, **fields):
        """Records may trail, and the message of a late run ends with its true times."""

        def is_shown():
            run = self.api.flow_run(run_id)
            message = (run["state"]["message"] or "").partition(". Began at ")[0]
            return fields.items() <= (run["state"] | run | {"message": message}).items()

        return not self.api or eventually(is_shown)


class Limits:
    """A scope's limits, as an operator or another process sees and takes them."""

    def __init__(self, api, scope):
        self._api, self._scope = api, scope
        for kind, limit in {"parallel": 100, "exclusive": 1, "waiting": 1_000_000}.items():
            api.ask("POST", "/v2/concurrency_limits/", {"name": self.name(kind), "limit": limit})

    def name(self, kind):
        return f"{'tag:' * (kind != 'waiting')}toolsched.{self._scope}.{kind}"

    def held(self, kind):
        return self._api.ask("GET", f"/v2/concurrency_limits/{self.name(kind)}")["active_slots"]

    def resize(self, kind, limit):
        self._api.ask("PATCH", f"/v2/concurrency_limits/{self.name(kind)}", {"limit": limit})

    def lease(self, kind, slots=1):
        """Returns what gives the slots back."""
        path, body = "/v2/concurrency_limits", {"names": [self.name(kind)], "slots": slots}
        body["holder"] = {"type": "task_run", "id": str(uuid4())}
        lease = {
            "lease_id": self._api.ask("POST", f"{path}/increment-with-lease", body)["lease_id"]
        }
        return lambda: self._api.ask("POST", f"{path}/decrement-with-lease", lease)

    def revoke(self, kind):
        """Take the leases from their holders, as their expiry does."""
        self._api.ask("POST", f"/concurrency_limits/tag/toolsched.{self._scope}.{kind}/reset", {})
        self._api.ask("PATCH", f"/v2/concurrency_limits/{self.name(kind)}", {"active_slots": 0})

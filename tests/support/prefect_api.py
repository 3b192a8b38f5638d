"""Reads a Prefect server as the UI does. A `run_id` is a `Run.id` or a flow run's id."""

import httpx

from tests.support.waiting import eventually

FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")


class Api(httpx.Client):
    def __init__(self, api_url):
        # The server closes a connection after a 503, which would break the next request on it.
        super().__init__(base_url=api_url, timeout=30, headers={"Connection": "close"})
        self.api_url = api_url

    def ask(self, method, path, body=None):
        """SQLite answers 503 while it is busy."""
        answers = (self.request(method, path, json=body) for _ in range(100))
        answer = next(each for each in answers if each.status_code != 503).raise_for_status()
        return answer.json() if answer.content else None

    def flow_run(self, run_id):
        return self.ask("GET", f"/flow_runs/{str(run_id)[:36]}")

    def task_runs_now(self, run_id):
        return {run["name"]: run for run in self._of_flow_run("task_runs", run_id)}

    def task_runs(self, run_id, count):
        """By name, once `count` of them have been recorded as ended."""

        def ended():
            runs = self.task_runs_now(run_id)
            # A run's state is read apart from the run, and may lag it.
            states = [run["state"]["type"] for run in runs.values() if run["state"]]
            return sum(state in FINAL for state in states) >= count and runs

        return eventually(ended)

    def artifacts(self, run_id):
        return self._of_flow_run("artifacts", run_id)

    def logs(self, run_id):
        body = {"logs": {"flow_run_id": {"any_": [str(run_id)[:36]]}}}
        return self.ask("POST", "/logs/filter", body)

    def limit(self, scope, kind):
        return self.ask("GET", f"/v2/concurrency_limits/tag:toolsched.{scope}.{kind}")

    def held(self, scope):
        """The slots in use, parallel and exclusive."""
        return tuple(self.limit(scope, kind)["active_slots"] for kind in ("parallel", "exclusive"))

    def _of_flow_run(self, kind, run_id):
        body = {"flow_runs": {"id": {"any_": [str(run_id)[:36]]}}}
        return self.ask("POST", f"/{kind}/filter", body)

"""Does to deployments what an operator does in the UI."""

from tests.support.prefect_api import FINAL
from tests.support.waiting import eventually


def deployment(api, name):
    return api.ask("GET", f"/deployments/name/{name}")


def launch(api, name, env=None, **parameters):
    """The id of a new run."""
    path = f"/deployments/{deployment(api, name)['id']}/create_flow_run"
    body = {"parameters": parameters, "job_variables": {"env": env or {}}}
    return api.ask("POST", path, body)["id"]


def set_state(api, run_id, kind, name=None):
    api.ask("POST", f"/flow_runs/{run_id}/set_state", {"state": {"type": kind, "name": name}})


def ending(api, run_id):
    """The name and message of the state that a run ends in."""

    def ended():
        state = api.flow_run(run_id)["state"]
        return state["type"] in FINAL and (state["name"], state["message"])

    return eventually(ended, timeout=200, pause=0.3)

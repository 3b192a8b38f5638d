"""The commands that start and stop everything: `up` and `down`."""

import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from toolsched.cli.terminal import say
from toolsched.core.errors import ServerError
from toolsched.settings import Settings, load_settings
from toolsched.spill.store import Store

if TYPE_CHECKING:
    from toolsched.cli.services import Services

Port = Annotated[int, Parameter(validator=validators.Number(gt=0, lt=2**16))]

_CHECK_SECONDS = 2


def up(*, viewer_port: Port = 4210) -> None:
    """Run the server, its UI, the spill viewer and the schedules of `prefect.yaml`.

    If Prefect is configured for a server, that one is used. It runs until Ctrl-C or
    `toolsched down`, and then stops what it started.

    Args:
        viewer_port: Where the viewer listens, beside a server that has none of its own.
    """
    from toolsched.cli.services import Services
    from toolsched.localserver import control

    settings = load_settings(autostart=True, server_ends_with_process=True)
    _interrupt_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(control.stop_if_ours, settings.home)
        _run(settings, stack.enter_context(Services(settings.home)), viewer_port)
    say("Stopped.")


def down() -> None:
    """Stop `toolsched up` and the local Prefect server. Its runs show again when it next starts."""
    from toolsched.cli.services import stop_all
    from toolsched.localserver import control

    home = load_settings().home
    had_server = (server := control.last_known(home)) and server.process()
    if stop_all(home):
        say("Stopped `toolsched up`.")
    control.stop(home)
    say(
        "Stopped the local Prefect server." if had_server else "No local Prefect server is running."
    )


def _run(settings: Settings, services: "Services", viewer_port: int) -> None:
    from toolsched.backends.prefect.server import connect
    from toolsched.deploy.project import FILE, Project
    from toolsched.localserver import control

    project = Project.read(settings) if FILE.exists() else None
    server, store = connect(settings), Store(settings.spill)
    environment = os.environ | server.environment
    viewer = settings.spill.viewer_url or control.viewer_url(settings.home, server.api_url, store)
    if not (viewer or store.is_s3):  # a signed link opens anywhere, and a loopback one only here
        viewer = environment["TOOLSCHED_SPILL__VIEWER_URL"] = f"http://127.0.0.1:{viewer_port}"
        serve = [sys.executable, "-P", "-m", "toolsched", "spill", "serve", f"--port={viewer_port}"]
        services.start("the viewer", serve, environment)
    for pool, command in project.deploy(server, environment).items() if project else ():
        services.start(f"the worker of pool '{pool}'", command, environment)

    deployed = ", ".join(each.name for each in project.deployments) if project else None
    say(f"Prefect UI:   {control.sign_in_link(settings.home, server.ui_url)}")
    say(f"Prefect API:  {server.address}")
    say(f"Spills:       {store.root}")
    say(f"Deployments:  {deployed or f'none, as this folder has no {FILE}'}")
    if auth_string := server.environment.get("PREFECT_API_AUTH_STRING"):
        say("For Prefect's own command line:")
        say(f"  export PREFECT_API_URL={server.address}")
        say(f"  export PREFECT_API_AUTH_STRING={auth_string}")
    say("Ctrl-C or `toolsched down` stops it.")
    current = server
    while True:
        services.restart_ended()
        with suppress(ServerError):  # workers outlast an outage
            # This keeps a local server from idling, or starts it again.
            current = connect(settings)
            current.ask("GET", "/health")
        if current is not server:  # the workers still have the old address and token
            raise ServerError("the local server has a new port or token; run `toolsched up` again")
        time.sleep(_CHECK_SECONDS)


def _interrupt_on_signals() -> None:
    """The first signal begins an orderly stop, which no later one cuts short."""
    names = ["SIGINT", "SIGTERM"]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        names.append("SIGHUP")

    def interrupt(*_: object) -> None:
        for name in names:
            signal.signal(signal.Signals[name], signal.SIG_IGN)
        raise KeyboardInterrupt

    for name in names:
        signal.signal(signal.Signals[name], interrupt)

"""The commands `spill cat`, `spill prune` and `spill serve`."""

import codecs
import sys

from toolsched.cli.flags import Flag
from toolsched.cli.terminal import say
from toolsched.core.errors import ConfigError
from toolsched.runlog import prune as pruning
from toolsched.settings import load_settings
from toolsched.spill.store import Store, open_spill
from toolsched.values.text import printable


def cat(locator: str, /) -> None:
    """Print a spilled result whole. In a terminal, control characters are spelled out.

    Args:
        locator: As the result's notice, its artifact or the run log gives it, or a viewer's link.
    """
    chunks = open_spill(locator, load_settings().spill)
    if sys.stdout.isatty():
        texts = codecs.iterdecode(chunks, "utf-8", "backslashreplace")
        chunks = (printable(text).encode() for text in texts)
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.flush()


def prune(*, older_than: str, dry_run: Flag = False) -> None:
    """Remove old spills, turns' records and run logs, and the unedited limits of idle scopes.

    Args:
        older_than: A number and a unit of s, m, h, d or w, such as `7d`.
        dry_run: List what would go, and remove nothing.
    """
    settings, age = load_settings(), pruning.parse_age(older_than)
    files, limits = pruning.prune(settings.home, settings.spill, age, dry_run=dry_run), []
    if settings.backend == "prefect":
        from toolsched.backends.prefect.pruning import forget_turns, prune_limits

        forget_turns(settings, [] if dry_run else files)
        limits = prune_limits(settings, age, dry_run=dry_run)
    for each in [*files, *limits] if dry_run else ():
        say(each)
    say(f"{'Would remove' if dry_run else 'Removed'} {pruning.amount(files, limits)}.")


def serve(*, host: str = "127.0.0.1", port: int = 4210) -> None:
    """Run the read-only viewer alone, for the store of the settings.

    Set `spill.viewer_url` to its address, so that artifacts link to it. It asks for no password:
    whoever has a spill's link or locator can read it.

    Args:
        host: The address to listen on.
        port: The port to listen on.
    """
    import socket

    import uvicorn

    from toolsched.spill.viewer import viewer

    store = Store(load_settings().spill)
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
    say(f"Serving the spills of {store.root} at http://{host}:{listener.getsockname()[1]}")
    uvicorn.Server(uvicorn.Config(viewer(lambda: [store]), log_level="warning")).run([listener])

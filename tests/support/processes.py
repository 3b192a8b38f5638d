"""Which processes still run. One that is dead but not yet reaped by its parent does not."""

from contextlib import suppress

import psutil


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def living_children(name):
    pids = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.name() == name and is_alive(child.pid):
                pids.append(child.pid)
    return pids

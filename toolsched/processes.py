"""Names a process, so that another on the same machine can tell whether it still runs."""

import hashlib
import os
import platform
import secrets
import time
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from uuid import UUID

import psutil
from pydantic import BaseModel


@cache
def this_machine() -> str:
    """Equal for processes that see the same process ids. A container is a machine of its own."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{platform.node()}/{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return f"{platform.node()}/{psutil.boot_time():.0f}"


_serials = count(secrets.randbits(47))


def signed_id() -> UUID:
    """A new id that names this machine and this process, for where only a UUID can be stored."""
    machine = hashlib.sha256(this_machine().encode()).digest()[:6]
    return UUID(bytes=next(_serials).to_bytes(6) + machine + os.getpid().to_bytes(4), version=4)


def signer(id_: UUID) -> int | None:
    """The process that made a `signed_id`, if the id is one and was made on this machine."""
    is_from_here = id_.bytes[6:12] == signed_id().bytes[6:12]
    return int.from_bytes(id_.bytes[12:]) if is_from_here else None


def has_ended(pid: int) -> bool:
    """False if in doubt, as when the id has since gone to another program."""
    try:
        if os.name == "posix":
            os.kill(pid, 0)  # which also finds another user's process, where /proc hides those
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except (ProcessLookupError, psutil.NoSuchProcess):
        return True
    except (OSError, OverflowError, psutil.Error):
        return False


class ProcessIdentity(BaseModel):
    """Names one process for good. Its id alone may since have gone to another program."""

    pid: int
    born: float

    @staticmethod
    def of(pid: int) -> "ProcessIdentity":
        # Counted from boot, so that setting the clock does not move it.
        return ProcessIdentity(pid=pid, born=psutil.Process(pid).create_time() - psutil.boot_time())

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = abs(self.of(self.pid).born - self.born) < 0.1
            if is_same and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def stop(self, patience: float) -> bool:
        """Ask the process to end, kill it if it does not, and say whether it was running."""
        if not (process := self.process()):
            return False
        deadline = time.monotonic() + patience
        with suppress(psutil.NoSuchProcess):
            process.terminate()
            while self.process():
                if time.monotonic() > deadline:
                    process.kill()
                time.sleep(0.05)
        return True

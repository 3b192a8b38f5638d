"""Names a process, so that another on the same machine can tell whether it still runs."""

import platform
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from pydantic import BaseModel


@cache
def this_machine() -> str:
    """Equal for processes that see the same process ids. A container is a machine of its own."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{platform.node()}/{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return f"{platform.node()}/{psutil.boot_time():.0f}"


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

"""What the Monty sandbox asks of the process that uses it.

Monty talks to its workers from native threads, which start with the first program, and which
nothing can stop or start again.
"""

import atexit
import os
import sys
import time
import traceback
from types import FrameType

from toolsched.core.errors import ToolError

_EXIT_PATIENCE = 5  # seconds

_first_user: dict[None, int] = {}  # a process id; `setdefault` settles a race


def claim_sandbox() -> None:
    """Call before each program. It refuses one that would hang this process and its parent."""
    if _first_user.setdefault(None, os.getpid()) != os.getpid():
        raise ToolError(
            "programs cannot run in this process, which was forked after its parent had run "
            "one. Call the tools directly"
        )


@atexit.register
def _wait_for_native_threads() -> None:
    """Let Monty's threads leave Python, as one that is still there at the end aborts the process.

    Such a thread hands over a result through `loop.call_soon_threadsafe`, where it gives up the
    GIL to wake the loop. The loop may finish the whole script before the thread gets the GIL back.
    """
    deadline = time.monotonic() + _EXIT_PATIENCE
    while _first_user and time.monotonic() < deadline:
        if not any(map(_is_waking_a_loop, sys._current_frames().values())):
            return
        time.sleep(0.001)


def _is_waking_a_loop(innermost: FrameType) -> bool:
    """Only a native thread has that call at the bottom of its stack."""
    *_, (outermost, _) = traceback.walk_stack(innermost)
    return outermost.f_code.co_name == "call_soon_threadsafe"

import time


def eventually(probe, timeout=60, pause=0.1):
    """The first truthy value of `probe()`. For what another process does in its own time."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(pause)
    return value

"""Finds a test's own run in the home that all tests share, whose latest may be another's."""

import os
from pathlib import Path

from toolsched import Scheduler
from toolsched.runlog.replay import local_logs


def latest_run(scope):
    logs = local_logs(Path(os.environ["TOOLSCHED_HOME"]))
    ours = next(log for log in logs if f'"{scope}"'.encode() in log.read_bytes())
    return Scheduler([]).replay(ours.stem)

"""Finds a test's own run in the home that all tests share, whose latest may be another's."""

import os
import time
from pathlib import Path
from uuid import uuid4

from toolsched import Scheduler
from toolsched.runlog.log import LogWriter, log_name
from toolsched.runlog.replay import local_logs


def latest_run(scope):
    logs = local_logs(Path(os.environ["TOOLSCHED_HOME"]))
    ours = next(log for log in logs if f'"{scope}"'.encode() in log.read_bytes())
    return Scheduler([]).replay(ours.stem)


def add_decoy(home):
    """Log a run that stays the latest. A test that takes it for its own then fails every time."""
    run_id, tomorrow = str(uuid4()), time.time() + 24 * 3600
    log = LogWriter(home, run_id, print)
    log.begin(id=run_id, scope="decoy", flow_run_id=None, url=None, name="not this test's run")
    log.close()
    os.utime(home / log_name(run_id), (tomorrow, tomorrow))

"""Commands that run until they are stopped, such as `toolsched up` and a worker."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.waiting import eventually


class Background(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as output:
            super().__init__(command, stdout=output, stderr=output, **options)

    @property
    def said(self):
        return self._log.read_text(errors="replace")

    def until_it_says(self, text):
        def says():
            has_ended = self.poll() is not None
            assert text in self.said or not has_ended, self.said
            return text in self.said

        eventually(says, timeout=200)


@contextmanager
def in_background(command, cwd, env):
    env = os.environ | {"PYTHONUNBUFFERED": "1", "COLUMNS": "200"} | env
    with tempfile.TemporaryDirectory() as folder:
        process = Background(command, Path(folder, "log"), cwd=cwd, env=env)
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(90)
            finally:
                process.kill()

"""Commits to a scratch repository through the reference git server: pip install mcp-server-git.

The server marks its readers, so they overlap. The writes run alone and in order.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from toolsched import Call, Scheduler

with tempfile.TemporaryDirectory() as repository:
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    Path(repository, "notes.txt").write_text("Remember the milk.\n")

    def git(name, **arguments):
        return Call(
            id=name, name=f"git__git_{name}", arguments={"repo_path": repository, **arguments}
        )

    calls = [
        git("add", files=["notes.txt"]),
        git("commit", message="Add notes"),
        git("status"),
        git("log"),
    ]
    server = {"command": sys.executable, "args": ["-m", "mcp_server_git", "-r", repository]}
    with Scheduler(mcp={"mcpServers": {"git": server}}) as scheduler:
        print("Groups:", scheduler.schedule(calls).groups)
        for result in scheduler.execute(calls):
            print(f"\n{result.id} ({result.status}):\n{result.output}")

"""An MCP server over stdio, written without the SDK so that it can break the protocol.

Its arguments name its quirks. It starts in a few milliseconds, so each test has its own.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

QUIRKS = set(sys.argv[1:])
READER = {"readOnlyHint": True}
events = []
cancelled = set()
writing = threading.Lock()


def say(line):
    with writing:
        print(line, flush=True)


def send(**message):
    say(json.dumps({"jsonrpc": "2.0", **message}))


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


def count():
    events.append("count")
    return text(events.count("count"))


def history():
    return text(" ".join(events))


def about():
    known = {"pid": os.getpid(), "cwd": str(Path.cwd()), "argv": sys.argv[1:]}
    return {"content": [], "structuredContent": known | {"env": dict(os.environ)}}


def answer(result):
    return result


def write(path):
    """Makes the file, and goes on until it is removed, cancelled or not."""
    Path(path).touch()
    while Path(path).exists():
        time.sleep(0.01)
    events.append("written")
    return text("written")


def die(path):
    with Path(path).open("a") as file:
        file.write("once")
    print("out of memory", file=sys.stderr, flush=True)
    os._exit(3)


def helper():
    """Starts a process that shares the server's pipes, and would outlive it."""
    return text(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid)


TOOLS = {each.__name__: each for each in (count, history, about, answer, write, die, helper)}
TOOLS |= {"watch": write, "block": write}


def listing(cursor):
    page = 1 if cursor == "" else int(cursor or 0)
    if page and "stalls" in QUIRKS:
        return None
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [
        {"name": name, "inputSchema": schema}
        | ({"annotations": READER} if name in ("about", "answer", "watch") else {})
        for name in list(TOOLS)[page % 3 * 3 :][:3]
    ]
    if "malformed" in QUIRKS:
        tools[0]["inputSchema"] = {"properties": {"path": {"type": "text", "required": True}}}
        tools[1] = {"name": tools[1]["name"], "description": 7, "outputSchema": {"type": "array"}}
        tools += [None, {"description": "nameless"}]
    if "halves" in QUIRKS:
        tools[0]["description"] = "half \ud83d"
    if "tasks" in QUIRKS:
        tools[0]["execution"] = {"taskSupport": "required"}
        tools[1]["execution"] = {"taskSupport": "optional"}
    following = (page + 1) % 3 if "loops" in QUIRKS else page + 1
    following = "" if following == 1 and "blank" in QUIRKS else following
    is_last = page == 2 and not QUIRKS & {"loops", "endless"}
    return {"tools": tools} | ({} if is_last else {"nextCursor": str(following)})


def call(id_, params):
    if "halves" in QUIRKS:
        send(method="notifications/message", params={"level": "error", "data": "half \ud83d"})
    result = TOOLS[params["name"]](**params.get("arguments", {}))
    if id_ not in cancelled:
        send(id=id_, result=result)


def chatter():
    for line in ("Listening...", "", "{", "[1, 2]", '{"id": 1, "level": "info"}'):
        say(line)
    for _ in range(20):
        send(method="notifications/message", params={"level": "loud"})
    print("x" * 200_000, file=sys.stderr, flush=True)


def serve():
    for line in sys.stdin:
        message = json.loads(line)
        id_, params = message.get("id"), message.get("params", {})
        if "noisy" in QUIRKS:
            chatter()
        match message["method"]:
            case "initialize" if "mute" not in QUIRKS:
                version = "2025-11-25" if "tasks" in QUIRKS else "2025-06-18"
                known = {"protocolVersion": version, "capabilities": {"tools": {}}}
                send(id=id_, result=known | {"serverInfo": {"name": "unruly", "version": "1"}})
            case "tools/list" if result := listing(params.get("cursor")):
                send(id=id_, result=result)
            case "tools/call" if params["name"] == "block":
                call(id_, params)
            case "tools/call" if params["name"] not in TOOLS or "refuses" in QUIRKS:
                send(id=id_, error={"code": -32603, "message": "the disk is full"})
            case "tools/call":
                threading.Thread(target=call, args=(id_, params), daemon=True).start()
            case "notifications/cancelled":
                cancelled.add(params["requestId"])
                events.append("cancelled")
    if "stays" in QUIRKS:
        time.sleep(300)


if __name__ == "__main__":
    serve()

"""An MCP server on loopback, on a thread, whose calls are answered as a faulty proxy would.

A call's arguments give the `status`, `body` and content `kind` of its response. Status 0 drops
the connection, and QUOTE in a body stands for the Authorization header.
`/sse` and `/older` are the older transport, and any other path streamable HTTP.
"""

import json
import queue
import threading
import uuid
from contextlib import contextmanager
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOLS = [
    {"name": "write", "inputSchema": {"type": "object"}},
    {"name": "read", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
]


class Proxied(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    @cached_property
    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def respond(self, status, body="", kind="application/json", headers=None):
        self.send_response(status)
        for header in ({"Content-Type": kind} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        text = body if isinstance(body, str) else json.dumps(body)
        self.wfile.write(text.replace("QUOTE", self.headers.get("Authorization", "")).encode())

    def do_DELETE(self):
        self.respond(200)

    def do_GET(self):
        if not self.path.startswith(("/sse", "/older")):
            return self.respond(405)
        self.respond(200, "event: endpoint\ndata: /sse\n\n", "text/event-stream")
        for event in iter(self.server.events.get, None):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        return None

    def do_POST(self):
        message = json.loads(self.body)
        method, params = message["method"], message.get("params", {})
        self.server.seen.append(method)
        if self.path == "/older":
            self.respond(405)
        elif self.headers.get("Mcp-Session-Id", self.server.session) != self.server.session:
            error = {"code": -32000, "message": "who are you?"}
            body = {"jsonrpc": "2.0", "id": message.get("id"), "error": error}
            self.respond(self.server.forgets_with, body)
        elif "id" not in message:
            self.respond(202)
        elif "status" not in (scripted := params.get("arguments", {})):
            self.answer({"jsonrpc": "2.0", "id": message["id"], "result": self.result(method)})
        elif scripted.pop("is_slow", False) and not self.server.go_on.wait(60):
            raise TimeoutError
        elif scripted["status"]:
            self.respond(**scripted)

    def answer(self, message):
        if self.path == "/sse":
            self.server.events.put(message)
            self.respond(202)
        else:
            self.respond(200, message, headers={"Mcp-Session-Id": self.server.session})

    def result(self, method):
        known = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        return {
            "initialize": known | {"serverInfo": {"name": "proxied", "version": "1"}},
            "tools/list": {"tools": TOOLS},
            "tools/call": {"content": [{"type": "text", "text": "done"}]},
        }.get(method, {})


class Server(ThreadingHTTPServer):
    request_queue_size = 100
    forgets_with = 400  # as the reference servers do

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.events, self.go_on = [], queue.SimpleQueue(), threading.Event()
        self.restart()

    def restart(self):
        self.session = uuid.uuid4().hex


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.events.put(None)
            server.shutdown()

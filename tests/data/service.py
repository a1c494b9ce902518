"""A service for tests. Usage: service.py PORT FILE [SETUP].

It runs the Python source SETUP, then answers every request with a report that names its
instance: as a chat completion, as an MCP tool result or as plain JSON.
"""

import json
import os
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

report = {"instance": os.urandom(8).hex(), "file": Path(sys.argv[2]).read_text()}
probe_count = 0


def succeeds(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True


def can_connect(port):
    return succeeds(socket.create_connection, ("127.0.0.1", port))


def build_mcp_reply(request):
    results = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
        "tools/list": {
            "tools": [{"name": "report", "inputSchema": {"type": "object"}}]
        },
        "tools/call": {"content": [{"type": "text", "text": json.dumps(report)}]},
    }
    reply = {"jsonrpc": "2.0", "id": request.get("id")}
    if request.get("method") in results:
        return {**reply, "result": results[request["method"]]}
    return {**reply, "error": {"code": -32601, "message": "unknown method"}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        global probe_count
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = report
        if self.path == "/health":
            probe_count += 1
        elif self.path == "/crash":
            os.write(2, b"out of memory\n")
            os._exit(3)
        elif self.path == "/mcp":
            reply = build_mcp_reply(json.loads(body or "{}"))
        elif self.path == "/v1/chat/completions":
            message = {"role": "assistant", "content": json.dumps(report)}
            reply = {"choices": [{"message": message, "finish_reason": "stop"}]}
        content = json.dumps(reply).encode()
        # The first two readiness probes fail, as they do while a model loads.
        self.send_response(200 if probe_count > 2 or "NO_PROBE" in os.environ else 503)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET


exec("".join(sys.argv[3:]))  # noqa: S102
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()

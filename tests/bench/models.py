"""Rows for an agent whose conversation grows with every round."""

import json
import socketserver
import sys
import threading

from model_server import Handler, encode_event

RESULT_BYTES = 20_000
# The least that a client can do: run the tool, append its result and send the buffer.
APPENDING_CLIENT = r"""
import json, os, socket, sys
port, tool = int(sys.argv[1]), sys.argv[2]
connection = socket.create_connection(("127.0.0.1", port))
connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
body = bytearray(b'{"messages":[')
while True:
    connection.sendall(b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (sys.argv[3].encode(), len(body)))
    connection.sendall(body)
    reply = b""
    while not reply.endswith(b"0\r\n\r\n"):
        reply += connection.recv(65536)
    if b"tool_calls" not in reply:
        break
    reader, writer = os.pipe()
    pid = os.posix_spawn(tool, [tool], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1)])
    os.close(writer)
    with open(reader) as output:
        body += json.dumps({"role": "tool", "content": output.read()}).encode() + b","
    os.waitpid(pid, 0)
"""


class ToolCallHandler(Handler):
    """Calls the tool `read` until the body holds the number of results that the URL gives."""

    def handle(self):
        for request in self.read_requests():
            round_count = int(request.split(b"/")[1])
            self.server.request_count += 1
            index = self.server.request_count = self.server.request_count % (
                round_count + 1
            )
            call = {"index": 0, "id": f"call_{index}", "function": {"name": "read"}}
            event = encode_event(
                {"tool_calls": [call]} if index else {"content": "done"}, "stop"
            )
            head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
            self.wfile.write(head + event + b"0\r\n\r\n")


def bench_rounds(bench):
    """An agent whose every round adds a 20 KB tool result to the request."""
    server = socketserver.TCPServer(("127.0.0.1", 0), ToolCallHandler)
    server.request_count = 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    port = server.server_address[1]
    line = '127.0.0.1 "GET /health" 200 in 3 ms\n'
    result = bench.write_file(
        "result.json", json.dumps({"log": line * (RESULT_BYTES // (len(line) + 3))})
    )
    tool = bench.write_file(
        "round-tools/read", f"#!/bin/sh\nexec cat {bench.directory / result}\n"
    )
    agent = {
        "component_type": "Agent",
        "name": "reader",
        "system_prompt": "Read the log.",
        "llm_config": {
            "component_type": "OpenAiConfig",
            "name": "llm",
            "model_id": "bench",
        },
        "tools": [{"component_type": "ServerTool", "name": "read"}],
    }
    spec = bench.write_file("reader.json", agent)
    for round_count in [200, 400]:
        path = f"/{round_count}/v1"
        flags = f"--tools-dir round-tools --max-tool-rounds unlimited --model-url 127.0.0.1:{port}{path}"
        peer = [sys.executable, "-IS", "-c", APPENDING_CLIENT, str(port), tool, path]
        bench.compare_with_peer(
            f"agent, {round_count} rounds of 20 KB results",
            f"run {spec} -q {flags}",
            ("an append-only buffer", peer),
            1.5,
            metric="cpu",
        )
    server.shutdown()


ROWS = [bench_rounds]

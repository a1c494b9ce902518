"""Checks `heddle serve` with the MCP Inspector, the MCP conformance suite and an OTLP collector.

Usage: check_mcp_programs.py HEDDLE, in the directory where `run` has installed them.
"""

import contextlib
import http.client
import http.server
import importlib.util
import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from fixture import ANSWER, TOKEN, start_server
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
)

HEDDLE = sys.argv[1]
PROGRAM_DIRECTORY = Path("node_modules/.bin").resolve()
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
# The other scenarios need resources, prompts, sampling, or tools with fixed names and results.
SCENARIOS = [
    "server-initialize",
    "ping",
    "tools-list",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
]


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    """Forwards a request with the bearer token, which the conformance suite cannot send."""

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        connection = http.client.HTTPConnection(self.server.target)
        headers = dict(self.headers) | {"Authorization": f"Bearer {TOKEN}"}
        connection.request(self.command, self.path, body, headers)
        response = connection.getresponse()
        self.server.exchanges.append((body, response.status))
        self.send_response(response.status)
        for name, value in response.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.read())

    do_GET = do_POST = do_DELETE = forward_request

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def start_proxy(target):
    proxy = http.server.ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler)
    proxy.target, proxy.exchanges = target, []
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{proxy.server_port}", proxy.exchanges
    proxy.shutdown()


def run_program(name, *arguments):
    command = [PROGRAM_DIRECTORY / name, *arguments]
    process = subprocess.run(
        command, capture_output=True, text=True, timeout=300, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def call_with_inspector(url, *arguments):
    target = [f"{url}/mcp", "--header", f"Authorization: Bearer {TOKEN}"]
    return json.loads(run_program("mcp-inspector", "--cli", *target, *arguments))


def check_inspector(server):
    for era in ["legacy", "modern"]:
        listing = call_with_inspector(
            server.url, "--protocol-era", era, "--method", "tools/list", "--strict"
        )
        assert [tool["name"] for tool in listing["tools"]] == ["clerk", "writer"], (
            listing
        )
        call = [
            "--method",
            "tools/call",
            "--tool-name",
            "clerk",
            "--tool-arg",
            "query=where",
        ]
        result = call_with_inspector(server.url, "--protocol-era", era, *call)
        assert result["content"][0]["text"] == ANSWER, result
        print(f"ok: MCP Inspector, {era}", flush=True)


def check_conformance(server):
    with start_proxy(server.url.removeprefix("http://")) as (url, _):
        for scenario in SCENARIOS:
            output = run_program(
                "conformance", "server", "--url", f"{url}/mcp", "--scenario", scenario
            )
            summary = [
                line for line in output.splitlines() if line.startswith("Passed")
            ]
            print(f"ok: conformance scenario {scenario}", *summary, flush=True)


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0


def check_collector():
    agent = Path(importlib.util.find_spec("rotel").origin).with_name("rotel-agent")
    address, log_path = find_free_address(), Path("collector.log")
    command = [
        agent,
        "start",
        "--exporter=blackhole",
        "--debug-log=traces",
        "--debug-log-verbosity=detailed",
    ]
    command += [
        f"--otlp-http-endpoint={address}",
        f"--otlp-grpc-endpoint={find_free_address()}",
    ]
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as collector,
    ):
        try:
            wait_until(lambda: is_listening(address))
            with start_proxy(address) as (url, exchanges):
                variables = {
                    "OTEL_EXPORTER_OTLP_ENDPOINT": url,
                    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true",
                }
                with start_server(HEDDLE, variables=variables) as server:
                    headers = {
                        "Authorization": f"Bearer {TOKEN}",
                        "traceparent": f"00-{TRACE_ID}-{'1' * 16}-01",
                    }
                    for query in ["where", "fail"]:
                        connection = http.client.HTTPConnection(
                            server.url.removeprefix("http://")
                        )
                        body = json.dumps(
                            {"bundle": "clerk", "inputs": {"query": query}}
                        )
                        connection.request("POST", "/v1/runs", body, headers)
                        connection.getresponse().read()
                    wait_until(
                        lambda: log_path.read_text().count("invoke_workflow clerk") == 2
                    )
        finally:
            collector.terminate()
    for expected in [TRACE_ID, "invoke_agent clerk", "chat m", "execute_tool lookup"]:
        assert expected in log_path.read_text(), expected
    # The collector ignores an unknown key, and the official schema rejects one.
    for body, status in exchanges:
        assert (
            status == 200
            and json_format.Parse(body, ExportTraceServiceRequest()).resource_spans
        )
    print("ok: OTLP collector", flush=True)


with start_server(HEDDLE) as fixture:
    check_inspector(fixture)
    check_conformance(fixture)
check_collector()

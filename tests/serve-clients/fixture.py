"""Starts `heddle serve` with two agents and a mock model.

`clerk` calls the tool `lookup`, then answers. `writer` has no tools. The model fails if the
input contains "fail", and stalls if it contains "stall"; `clerk` calls its tool first.
"""

import contextlib
import http.server
import json
import os
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

TOKEN = "client-check-0123456789"
ANSWER = 'Order 7 has "shipped" ✓'


class ModelHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        messages = request["messages"]
        self.server.requests.append(request)
        user_text = json.dumps([m for m in messages if m["role"] == "user"][-1])
        if request.get("tools") and messages[-1]["role"] != "tool":
            function = {"name": "lookup", "arguments": "{}"}
            call = {"index": 0, "id": "call_1", "function": function}
            deltas = [{"content": "Let me check."}, {"tool_calls": [call]}]
            return self.send_stream(deltas, "tool_calls")
        if "stall" in user_text:
            return self.rfile.read(1)
        if "fail" in user_text:
            return self.send_error(500)
        return self.send_stream([{"content": c} for c in ANSWER], "stop")

    def send_stream(self, deltas, finish_reason):
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks.append(
            {
                "choices": [{"delta": {}, "finish_reason": finish_reason}],
                "usage": {"prompt_tokens": 10, "completion_tokens": 2},
            }
        )
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for data in [*map(json.dumps, chunks), "[DONE]"]:
            self.wfile.write(f"data: {data}\n\n".encode())

    def log_message(self, *_):
        pass


@dataclass
class Fixture:
    url: str
    directory: Path
    model_requests: list
    env: dict

    def count_tool_calls(self):
        return len((self.directory / "calls").read_text())


def write_agent(directory, name, tools):
    spec = {
        "component_type": "Agent",
        "name": name,
        "system_prompt": "You track orders.",
        "llm_config": {"component_type": "OpenAiConfig", "name": "m", "model_id": "m"},
        "tools": [{"component_type": "ServerTool", "name": tool} for tool in tools],
    }
    (directory / f"{name}.json").write_text(json.dumps(spec))
    return f"{name}.json"


@contextlib.contextmanager
def start_server(heddle, *flags, variables=None):
    model = http.server.ThreadingHTTPServer(("127.0.0.1", 0), ModelHandler)
    model.requests = []
    threading.Thread(target=model.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "calls").touch()
        (directory / "tools").mkdir()
        tool = directory / "tools/lookup"
        tool.write_text(f"#!/bin/sh\necho >>{directory}/calls; echo '{{}}'\n")
        tool.chmod(0o755)
        command = [heddle, "serve", "--listen=127.0.0.1:0", "--tools-dir=tools"]
        command += ["--retries=0", *flags, write_agent(directory, "clerk", ["lookup"])]
        command += [write_agent(directory, "writer", [])]
        env = {
            "PATH": os.environ["PATH"],
            "HOME": directory_name,
            "HEDDLE_LIBRARY": directory_name,
            "HEDDLE_AUTH_TOKEN": TOKEN,
            "HEDDLE_MODEL_URL": f"http://127.0.0.1:{model.server_port}/v1",
            **(variables or {}),
        }
        options = {"cwd": directory, "env": env, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **options) as process:
            try:
                lines = (line for line in process.stderr if "Listening on" in line)
                yield Fixture(next(lines).split()[-1], directory, model.requests, env)
            finally:
                process.terminate()
            assert process.wait() == 0, process.stderr.read()

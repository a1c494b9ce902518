"""Checks heddle's MCP client on loopback against the official SDKs and the conformance suite.

Usage: check_client.py HEDDLE SDK_DIRECTORY. The suite calls it back with a URL as third argument.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).resolve()
HEDDLE, SDK_DIRECTORY = (Path(argument).resolve() for argument in sys.argv[1:3])
SERVER_COMMANDS = {
    "python": [sys.executable, str(SCRIPT.with_name("server.py"))],
    "node": ["node", str(SCRIPT.with_name("server.cjs"))],
}
# "json" is streamable HTTP with JSON responses and no sessions.
TRANSPORTS = {
    "handshake": ["stdio", "stream", "json", "sse", "stream tls", "sse tls"],
    "stateless": ["stdio", "stream", "stream tls"],
}
# The client scenarios that need no OAuth, with the calls that each expects.
SCENARIO_CALLS = {
    "initialize": [],
    "tools_call": [("add_numbers", {"a": 5, "b": 3})],
    "elicitation-sep1034-client-defaults": [("test_client_elicitation_defaults", {})],
    "sse-retry": [("test_reconnection", {})],
}
CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
    "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
)
LONG_TEXT = 'é "終"\r\n' * 50_000


@contextlib.contextmanager
def start_server(command):
    """Yield the fields of a transport to the server."""
    if "stdio" in command:
        script = shlex.join(command)
        if command[0] == sys.executable and "handshake" in command:
            # The SDK serves both generations, so this hides the newer one.
            script = f"grep --line-buffered -v server/discover | {script}"
        yield {
            "component_type": "StdioTransport",
            "command": "sh",
            "args": ["-c", script],
        }
        return
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            location = f"127.0.0.1:{int(server.stdout.readline())}/mcp"
            kind = "SSE" if "sse" in command else "StreamableHTTP"
            if "tls" in command:
                yield {
                    "component_type": f"{kind}mTLSTransport",
                    "url": f"https://{location}",
                    "key_file": "key.pem",
                    "cert_file": "cert.pem",
                    "ca_file": "cert.pem",
                }
            else:
                yield {
                    "component_type": f"{kind}Transport",
                    "url": f"http://{location}",
                }
        finally:
            server.kill()


def run_agent(transport, calls, reply):
    """Run an agent whose replayed model makes `calls`, and whose user replies `reply`."""
    toolbox = {
        "component_type": "MCPToolBox",
        "name": "box",
        "client_transport": {"name": "t"} | transport,
    }
    model = {
        "component_type": "VllmConfig",
        "name": "m",
        "model_id": "m",
        "url": "127.0.0.1:1",
    }
    agent = {
        "component_type": "Agent",
        "name": "a",
        "system_prompt": "",
        "llm_config": model,
    }
    Path("agent.json").write_text(json.dumps(agent | {"toolboxes": [toolbox]}))
    tool_calls = [
        {"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls
    ]
    responses = [{"content": "", "tool_calls": tool_calls}] * bool(calls) + [
        {"content": "done"}
    ]
    lines = (json.dumps({"nodeName": "a", "response": it}) + "\n" for it in responses)
    Path("replay.jsonl").write_text("".join(lines))
    arguments = (
        "run agent.json --start-servers --replay replay.jsonl --protocol heddle --reply"
    )
    return subprocess.run(
        [HEDDLE, *arguments.split(), reply],
        capture_output=True,
        timeout=120,
        check=False,
    )


def check_server(command, generation):
    calls = [
        ("math_add", {"a": 2, "b": 3}, 5),
        ("echo_text", {"text": LONG_TEXT}, LONG_TEXT),
        ("get_image", {}, "[image image/png]"),
        ("get_generation", {}, generation),
        # Without a session, the response to a server's request could not be matched to it.
        *([] if "json" in command else [("place_order", {}, 7)]),
        ("raise_error", {}, None),
    ]
    with start_server(command) as transport:
        process = run_agent(transport, [call[:2] for call in calls], "7")
        assert process.returncode == 0, process.stderr
        events = [json.loads(line)["data"] for line in process.stdout.splitlines()]
        results = [event for event in events if event["type"] == "tool_result"]
        for (_, _, expected), result in zip(calls, results, strict=True):
            assert result.get("toolResult") == expected, str(result)[:500]
        assert "out of stock" in results[-1]["error"]["message"], results[-1]
        if "tls" in command:
            process = run_agent(
                transport | {"key_file": None, "cert_file": None}, [], ""
            )
            assert process.returncode == 1 and b"curl" in process.stderr, process.stderr


def run_all_checks():
    subprocess.run(CERTIFICATE_COMMAND.split(), capture_output=True, check=True)
    for sdk, command in SERVER_COMMANDS.items():
        for generation, transports in TRANSPORTS.items():
            for transport in transports:
                check_server([*command, generation, *transport.split()], generation)
                print(f"ok: {sdk} SDK, {generation}, {transport}", flush=True)
    suite = SDK_DIRECTORY / "node_modules/.bin/conformance"
    callback = shlex.join(map(str, [sys.executable, SCRIPT, HEDDLE, SDK_DIRECTORY]))
    for scenario in SCENARIO_CALLS:
        command = [suite, "client", "--scenario", scenario, "--command", callback]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stdout + process.stderr
        summary = [
            line for line in process.stderr.splitlines() if line.startswith("Passed")
        ]
        print(f"ok: conformance scenario {scenario}", *summary, flush=True)


with tempfile.TemporaryDirectory() as directory:
    os.chdir(directory)
    os.environ.update(
        HEDDLE_LIBRARY=directory, NODE_PATH=str(SDK_DIRECTORY / "node_modules")
    )
    if len(sys.argv) == 3:
        run_all_checks()
    else:
        fields = {"component_type": "StreamableHTTPTransport", "url": sys.argv[3]}
        result = run_agent(
            fields, SCENARIO_CALLS[os.environ["MCP_CONFORMANCE_SCENARIO"]], "{}"
        )
        sys.stderr.buffer.write(result.stderr)
        sys.exit(result.returncode)

"""Rows for a bundle that carries a model and its server."""

import os
import sys

import flows
from bench import MIB

MAX_ADDED_SECONDS = 0.05
# It maps its model and answers one way. With the port 0, it answers itself once and exits.
SERVER = f"""#!{sys.executable} -S
import json, mmap, socket, sys
model = open(sys.argv[1], "rb")
weights = mmap.mmap(model.fileno(), 0, prot=mmap.PROT_READ)
listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
message = {{"role": "assistant", "content": "Done."}}
body = json.dumps({{"choices": [{{"message": message, "finish_reason": "stop"}}]}})
reply = f"HTTP/1.1 200 OK\\r\\ncontent-length: {{len(body)}}\\r\\n\\r\\n{{body}}".encode()
if sys.argv[2] == "0":
    client = socket.create_connection(listener.getsockname())
    client.sendall(b"GET / HTTP/1.1\\r\\n\\r\\n")
while True:
    with listener.accept()[0] as connection:
        if connection.recv(1 << 16):
            connection.sendall(reply)
    if sys.argv[2] == "0":
        break
"""


def pack_model_bundle(bench, size_mib):
    config = {
        **flows.MODEL,
        "component_type": "OpenAiCompatibleConfig",
        "url": "service://llm/v1",
    }
    node = {**flows.build_llm_node(), "llm_config": config}
    command = ["tools/llm/server", "tools/model.gguf", "{{port}}"]
    service = {"name": "llm", "command": command, "readyPath": "/health"}
    project = {"flow": "flow.json", "toolsDir": "tools", "services": [service]}
    bench.write_file("site/flow.json", flows.build_chain([node]))
    bench.write_file("site/bundle.json", project)
    bench.write_file("site/tools/llm/server", SERVER)
    with open(bench.directory / "site/tools/model.gguf", "wb") as model:
        model.writelines([os.urandom(MIB)] * size_mib)
    bench.run_command(bench.heddle_command("bundle site -o site.heddle"))


def bench_services(bench):
    """A second run of a bundle with a model, against the server's own start."""
    peer = ["site/tools/llm/server", "site/tools/model.gguf", "0"]
    # The interpreter may be outside the system directories.
    safe_flags = (
        f"--safe --deny-net --allow-read {sys.base_prefix} --allow-read {sys.prefix}"
    )
    for size_mib in [64, 1024]:
        pack_model_bundle(bench, size_mib)
        for name, flags in [("", ""), (", --safe --deny-net", safe_flags)]:
            command = bench.heddle_command(f"run site.heddle {flags}")
            result = bench.time_commands([command, peer], env={"HEDDLE_MODEL_URL": ""})
            added_seconds = result["wall"][0] - result["wall"][1]
            cells = [
                *(f"{seconds * 1000:.0f} ms" for seconds in result["wall"]),
                "the server alone",
                *(f"{result[key][0] / result[key][1]:.2f}x" for key in ["wall", "cpu"]),
                f"+{MAX_ADDED_SECONDS * 1000:.0f} ms",
                "",
            ]
            missed = ["time"] if added_seconds > MAX_ADDED_SECONDS else []
            work = f"service, {size_mib} MiB model{name}"
            bench.print_row(work, cells, missed=missed)


ROWS = [bench_services]

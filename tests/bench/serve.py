"""Rows on `heddle serve`, which wrk drives, and on streams of events."""

import contextlib
import json
import re
import statistics
import subprocess
import time
from pathlib import Path

import flows
from bench import MIB, CommandError, find_program

TOKEN = "bench-0123456789"
RUN_BODY = {"inputs": {"query": "Where is order 7?"}}
WRK_SCRIPT = """
wrk.headers["Authorization"] = "Bearer %s"
if body ~= "" then wrk.method, wrk.body = "POST", body end
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("RESULT %%d %%d %%d %%d\\n", summary.requests, summary.duration,
    latency:percentile(50), e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@contextlib.contextmanager
def start_server(bench, flow, flags=""):
    """Serves `flow`. Yields the server's URL and its directory in /proc."""
    find_program("wrk")
    # wrk resets its connections when it stops.
    bench.model.handle_error = lambda *_: None
    path = bench.write_file("served.json", flow)
    command = bench.heddle_command(f"serve {path} --listen 127.0.0.1:0 {flags}")
    env = {**bench.env, "HEDDLE_AUTH_TOKEN": TOKEN}
    log_path = bench.directory / "serve.stderr"
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, cwd=bench.directory, env=env, stderr=log) as process,
    ):
        try:
            while not (
                match := re.search(r"Listening on (\S+)\n", log_path.read_text())
            ):
                if process.poll() is not None:
                    raise CommandError(log_path.read_text())
                time.sleep(0.01)
            yield match[1], Path(f"/proc/{process.pid}")
        finally:
            process.terminate()


def run_wrk(bench, url, body=None, connections=16, seconds=1, flags=()):
    """Returns the request count, the rate per second and the median latency in ms."""
    body_text = json.dumps(body) if body else ""
    script = f"body = [[{body_text}]]\n{WRK_SCRIPT % TOKEN}"
    command = [find_program("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", *flags]
    command += ["--timeout=20s", "-s", bench.write_file("wrk.lua", script), url]
    fields = bench.run_command(command).split("RESULT")[1].split()
    request_count, duration_us, median_us, error_count = map(int, fields)
    if error_count or not request_count:
        raise CommandError(f"{error_count} of {request_count} requests to {url} failed")
    return request_count, request_count / duration_us * 1e6, median_us / 1000


def compare_targets(bench, targets, index, connections):
    """Returns for each (URL, body) the median of field `index` of interleaved wrk runs."""
    rounds = [
        [run_wrk(bench, url, body, connections)[index] for url, body in targets]
        for _ in range(5)
    ]
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


def read_memory(proc_directory, field):
    status = (proc_directory / "status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / MIB


def bench_serve_rate(bench):
    """Requests per second for a flow without a model, against /healthz."""
    with start_server(bench, flows.build_branching_chain(3)) as (url, _):
        for connections in [16, 256]:
            targets = [(f"{url}/v1/runs", RUN_BODY), (f"{url}/healthz", None)]
            rate, peer_rate = compare_targets(bench, targets, 1, connections)
            cells = [f"{rate:,.0f}/s", f"{peer_rate:,.0f}/s", "/healthz"]
            cells += [f"{rate / peer_rate:.2f}x", "", ">= 0.5x", ""]
            missed = ["rate"] if rate < peer_rate / 2 else []
            bench.print_row(
                f"serve: runs, {connections} connections", cells, [], missed
            )


def bench_serve_latency(bench):
    """A run with one model call, against the call alone."""
    chat_body = {"model": "bench", "messages": [{"role": "user", "content": "Hello"}]}
    with start_server(bench, flows.build_agent_flow()) as (url, _):
        targets = [
            (f"{url}/v1/runs", RUN_BODY),
            (f"{url}/v1/chat/completions", chat_body),
            (f"{bench.model.get_url()}/chat/completions", chat_body),
        ]
        *latencies, peer_latency = compare_targets(bench, targets, 2, 1)
    for name, latency in zip(["a run", "a chat completion"], latencies, strict=True):
        cells = [f"{latency:.2f} ms", f"{peer_latency:.2f} ms", "the call alone"]
        missed = ["time"] if latency > peer_latency + 1 else []
        cells += ["", "", "+1 ms", ""]
        bench.print_row(f"serve: {name} with one model call", cells, [], missed)


def bench_serve_streams(bench):
    """Peak memory with concurrent streams, each of which waits 1 s for 200 deltas."""
    flags = f"--model-url {bench.model.get_url(deltas=200, delay_ms=1000)}"
    for count in [32, 256]:
        with start_server(bench, flows.build_agent_flow(), flags) as (url, proc):
            run_wrk(bench, f"{url}/v1/runs?stream=true", RUN_BODY, count, seconds=4)
            peak = read_memory(proc, "VmHWM")
        cells = ["", "", "", "", "", "64 MiB", f"{peak:.1f} MiB"]
        missed = ["memory"] if peak > 64 else []
        bench.print_row(f"serve: {count} concurrent streams", cells, [], missed)


def bench_serve_leaks(bench):
    """Memory and descriptors after 100,000 requests with a model call, against the first ones."""
    with start_server(bench, flows.build_agent_flow()) as (url, proc):

        def send_requests(count):
            while count > 0:
                for flags in [[], ["-H", "Connection: close"]]:
                    count -= run_wrk(bench, f"{url}/v1/runs", RUN_BODY, flags=flags)[0]
            time.sleep(0.5)
            return read_memory(proc, "VmRSS"), len(list((proc / "fd").iterdir()))

        first_memory, first_descriptors = send_requests(10_000)
        memory, descriptors = send_requests(100_000)
    cells = [f"{descriptors} fds", f"{first_descriptors} fds", "after 10,000"]
    cells += ["", "", "flat", f"{memory:.1f} MiB"]
    # The pool of model connections varies by at most one for each client.
    is_flat = memory < first_memory + 2 and descriptors <= first_descriptors + 16
    notes = [f"from {first_memory:.1f} MiB"]
    bench.print_row("serve: 100,000 runs", cells, notes, [] if is_flat else ["growth"])


def bench_frames(bench):
    """Streamed deltas as frames, against the same run without output."""
    flow = bench.write_file("ask.json", flows.build_chain([flows.build_llm_node()]))
    for count in [5000, 50_000]:
        arguments = f"run {flow} --model-url {bench.model.get_url(count)}"
        peer = "the run with -q", bench.heddle_command(f"{arguments} -q")
        work = f"{count:,} streamed deltas as frames"
        bench.compare_with_peer(
            work, f"{arguments} --protocol heddle", peer, metric="cpu"
        )


ROWS = [
    bench_serve_rate,
    bench_serve_latency,
    bench_serve_streams,
    bench_serve_leaks,
    bench_frames,
]

"""Rows for model calls over https, with the system's authorities plus a test authority."""

import os
import queue
import socket
import threading
import time

import flows
from bench import find_program, shell_command
from inputs import MissingDependency
from model_server import ModelServer

SYSTEM_CA_DIRECTORY = "/etc/ssl/certs"
CREATE_AUTHORITY = f"""
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench \
  -addext subjectAltName=IP:127.0.0.1 -keyout key -out ca
cat key ca >identity
rm -rf certs; cp -RL {SYSTEM_CA_DIRECTORY} certs
cat ca >>certs/ca-certificates.crt
cp ca "certs/$(openssl x509 -hash -noout -in ca).0"
"""


def start_https_server(bench):
    """Returns a model server, and the options under which the system trusts its certificate."""
    if not os.path.exists(f"{SYSTEM_CA_DIRECTORY}/ca-certificates.crt"):
        raise MissingDependency(f"{SYSTEM_CA_DIRECTORY}/ca-certificates.crt")
    bench.run_command(shell_command(CREATE_AUTHORITY, "openssl", "curl"))
    bind = f'mount --bind certs {SYSTEM_CA_DIRECTORY} && exec "$@"'
    prefix = [find_program("unshare"), "-rm", "sh", "-c", bind, "sh"]
    return ModelServer(bench.directory / "identity"), {"prefix": prefix}


def forward_with_delay(source, target, delay):
    """Copies the socket `source` to `target`, each read `delay` seconds after it arrived."""
    pending = queue.SimpleQueue()

    def send_pending():
        with target:
            while (item := pending.get())[1]:
                time.sleep(max(0, item[0] - time.monotonic()))
                target.sendall(item[1])

    threading.Thread(target=send_pending, daemon=True).start()
    try:
        while data := source.recv(65536):
            pending.put((time.monotonic() + delay, data))
    except OSError:
        pass
    pending.put((0, b""))


def start_latency_proxy(port, round_trip_ms):
    """Returns the port of a loopback proxy that adds `round_trip_ms` on the way to `port`."""
    listener = socket.create_server(("127.0.0.1", 0))

    def accept_connections():
        while client := listener.accept()[0]:
            server = socket.create_connection(("127.0.0.1", port))
            for source, target in [(client, server), (server, client)]:
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                args = (source, target, round_trip_ms / 2000)
                threading.Thread(
                    target=forward_with_delay, args=args, daemon=True
                ).start()

    threading.Thread(target=accept_connections, daemon=True).start()
    return listener.getsockname()[1]


def bench_https(bench):
    """Sequential model calls over https, on loopback and with a 40 ms round trip."""
    server, options = start_https_server(bench)
    port = server.server_address[1]
    delayed_url = server.get_url().replace(
        str(port), str(start_latency_proxy(port, 40))
    )
    for suffix, url, metric, goal, counts in [
        ("", server.get_url(), "cpu", 2.5, [20, 200]),
        (", 40 ms round trip", delayed_url, "wall", 1.2, [20, 60]),
    ]:
        for count in counts:
            nodes = (flows.build_llm_node(f"ask-{index}") for index in range(count))
            flow = bench.write_file("calls.json", flows.build_chain(nodes))
            curl = [find_program("curl"), "-qsSf", "-d{}", *[f"{url}/chat"] * count]
            bench.compare_with_peer(
                f"{count} https model calls{suffix}",
                f"run {flow} --model-url {url}",
                ("one curl for all", curl),
                goal,
                metric=metric,
                **options,
            )


def bench_https_lines(bench):
    """--input-lines with one https model call of 100 ms for each line."""
    server, options = start_https_server(bench)
    url = server.get_url(delay_ms=100)
    flow = bench.write_file("ask.json", flows.build_chain([flows.build_llm_node()]))
    for count, width in [(128, 32), (1024, 256)]:
        lines = bench.write_file("lines.jsonl", "{}\n" * count)
        curl = [find_program("curl"), "-qsSf", "-d{}", "--parallel", "--parallel-max"]
        bench.compare_with_peer(
            f"{count:,} lines over https, {width} at once",
            f"run {flow} --model-url {url} --input-lines {lines} --max-parallel {width}",
            ("curl --parallel", [*curl, str(width), *[f"{url}/chat"] * count]),
            1.5,
            metric="cpu",
            check_memory=width <= 32,
            **options,
        )


ROWS = [bench_https, bench_https_lines]

"""Rows for pulling a bundle from docker-registry on loopback."""

import hashlib
import os
import socket
import subprocess
import time

import flows
from bench import MIB, find_program


def bench_pull(bench):
    """A pull with an empty cache, against curl for the same blob."""
    program, curl = find_program("docker-registry"), find_program("curl")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    host = "{}:{}".format(*address)
    storage = {"filesystem": {"rootdirectory": str(bench.directory / "registry")}}
    config = bench.write_file(
        "registry.yml", {"version": "0.1", "storage": storage, "http": {"addr": host}}
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [program, "serve", config], cwd=bench.directory, **quiet
    ) as server:
        try:
            for _ in range(100):
                with socket.socket() as connection:
                    if not connection.connect_ex(address):
                        break
                time.sleep(0.1)
            flow = bench.write_file("pulled.json", flows.build_chain([]))
            for size_mib in [20, 200]:
                (bench.directory / "weights").write_bytes(os.urandom(size_mib * MIB))
                reference = f"oci://{host}/bench:{size_mib}"
                bench.run_command(
                    bench.heddle_command(
                        f"bundle {flow} --mount weights -o pushed.heddle"
                    )
                )
                bench.run_command(
                    bench.heddle_command(f"push pushed.heddle {reference}")
                )
                digest = hashlib.sha256(
                    (bench.directory / "pushed.heddle").read_bytes()
                ).hexdigest()
                blob_url = f"http://{host}/v2/bench/blobs/sha256:{digest}"
                bench.compare_with_peer(
                    f"pull {size_mib} MiB from a registry",
                    f"pull {reference} -o pulled.heddle",
                    ("curl", [curl, "-qsSf", "-o", "pulled.heddle", blob_url]),
                    1.2,
                    output="pulled.heddle",
                    cache="pull-cache",
                    env={"HEDDLE_CACHE_DIR": str(bench.directory / "pull-cache")},
                )
        finally:
            server.kill()


ROWS = [bench_pull]

"""Starts llama-server for a test."""

import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager


@contextmanager
def start_server(model, extra_flags):
    """Serves the GGUF file `model` on loopback, and yields the base URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t 1 -np 1 --temp 0 --offline --jinja"
    command = ["llama-server", "-m", model, *flags.split(), *extra_flags]
    proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                try:
                    proxyless_opener.open(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.2)
            else:
                log.seek(0)
                sys.exit(f"llama-server exited:\n{log.read()[-2000:]}")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
            process.wait()

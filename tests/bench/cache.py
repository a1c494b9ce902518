"""Rows for the cache of unpacked bundles, and for packing model weights."""

import random
import shutil
import struct
import subprocess
import sys

import flows
from bench import MIB, find_program, shell_command
from inputs import MissingDependency

# Confined tools get the system's interpreter, so every row uses that one.
PYTHON = "/usr/bin/python3"
TOOL = """#!{python}
import os, sys
sys.path.insert(0, os.path.dirname(os.path.realpath(__file__)) + "/lib")
import {package}
print("{{}}")
"""


def install_package(bench, package):
    """Writes a tool that imports `package`, installed beside it. Returns the tool's path."""
    python = find_program(PYTHON)
    version = bench.run_command([python, "--version"]).split()[1].rsplit(".", 1)[0]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    command += ["--only-binary=:all:", "--python-version", version, package]
    target = ["--target", bench.directory / package / "lib"]
    if subprocess.run(command + target, capture_output=True, check=False).returncode:
        raise MissingDependency(f"{package} from pip")
    script = TOOL.format(python=python, package=package)
    return bench.write_file(f"{package}/step.py", script)


def bench_cached_python(bench):
    """Repeated runs of a bundle that vendors a Python package."""
    for package in ["numpy", "pandas"]:
        tool = str(bench.directory / install_package(bench, package))
        for count, flags, goal in [(1, "", 1.3), (5, "--safe", 1.5)]:
            flow = bench.write_file("calls.json", flows.build_tool_chain(count))
            pack = f"bundle {flow} --tools-dir {package} -o calls.heddle"
            bench.run_command(bench.heddle_command(pack))
            # Both sides compile their modules once, before the timing starts.
            bench.run_command(bench.heddle_command(f"run calls.heddle {flags}"))
            bench.run_command([tool])
            loop = shell_command(f"for call in {'1 ' * count}; do {tool}; done")
            peer = ("the tool in place", [tool]) if count == 1 else ("shell loop", loop)
            bench.compare_with_peer(
                f"cached {package}, {count} x {flags or 'unconfined'}",
                f"run calls.heddle {flags}",
                peer,
                goal,
                metric="cpu",
                check_memory=False,
            )


def bench_large_file(bench):
    """Packing 16-bit weights, and running the bundle a second time."""
    generator = random.Random(1)
    values = [generator.gauss(0, 0.02) for _ in range(MIB // 2)]
    weights = struct.pack(f"{len(values)}e", *values)
    bench.write_file("model/step.sh", "#!/bin/sh\necho {}\n")
    flow = bench.write_file("model.json", flows.build_tool_chain(1))
    pack = f"bundle {flow} --tools-dir model -o"
    bench.run_command(bench.heddle_command(f"{pack} small.heddle"))
    for size_mib in [100, 1000]:
        with open(bench.directory / "model/weights", "wb") as file:
            file.writelines([weights] * size_mib)
        script = "tee packed <model/weights | openssl dgst -sha256"
        peer = "copy and SHA-256", shell_command(script, "openssl")
        work = f"{size_mib} MiB of weights"
        bench.compare_with_peer(
            f"pack {work}", f"{pack} packed", peer, 1.2, output="packed"
        )
        bench.run_command(bench.heddle_command(f"{pack} model.heddle"))
        peer = "without weights", bench.heddle_command("run small.heddle")
        bench.compare_with_peer(f"second run, {work}", "run model.heddle", peer, 2)
    bench.run_command(bench.heddle_command("cache clean"))
    shutil.rmtree(bench.directory / "model")
    for name in ["packed", "model.heddle"]:
        (bench.directory / name).unlink(missing_ok=True)


ROWS = [bench_cached_python, bench_large_file]

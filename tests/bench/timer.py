"""Times commands in alternation. Reads a job as JSON on stdin and prints the figures as JSON.

It is a program of its own so that it can be started with the network cut.
"""

import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

# Rounds continue for MIN_SECONDS, and for up to MAX_SECONDS until there are three.
MIN_SECONDS, MAX_SECONDS = 0.6, 2.5

# A process starts with its parent's peak, so a small shell starts the command. The resource usage of
# the shell's children survives its exec.
REPORT_PEAK = "import resource as r; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
THROUGH_SHELL = f'"$@" >/dev/null; exec "$0" -S -c "{REPORT_PEAK}"'


def time_command(command, job, expected=0, stdout=os.devnull):
    """The wall time and the processor time of one run, which must end as expected."""
    if job["output"]:
        Path(job["output"]).unlink(missing_ok=True)
    if job["cache"]:
        shutil.rmtree(job["cache"], ignore_errors=True)
    with open(stdout, "wb") as out, open("stderr", "wb") as errors:
        streams = [
            (os.POSIX_SPAWN_DUP2, file.fileno(), n)
            for n, file in [(1, out), (2, errors)]
        ]
        start = time.perf_counter()
        child = os.posix_spawn(command[0], command, job["env"], file_actions=streams)
        _, status, usage = os.wait4(child, 0)
        wall = time.perf_counter() - start
    if os.waitstatus_to_exitcode(status) != expected:
        sys.exit(f"{' '.join(command)} failed: {Path('stderr').read_text()[-600:]}")
    return wall, usage.ru_utime + usage.ru_stime


def measure_peak_memory(command, job):
    """Returns the peak resident size in bytes of the command or of any one of its children."""
    time_command(
        ["/bin/sh", "-c", THROUGH_SHELL, sys.executable, *command], job, stdout="peak"
    )
    return int(Path("peak").read_text()) * (1 if sys.platform == "darwin" else 1024)


def measure_commands(job):
    commands = job["commands"]
    # This run also warms the caches.
    memory = measure_peak_memory(commands[0], job)
    times, sizes = [[] for _ in commands], [None for _ in commands]
    start = time.monotonic()
    while time.monotonic() - start < (
        MAX_SECONDS if len(times[0]) < 3 else MIN_SECONDS
    ):
        for index, command in enumerate(commands):
            times[index].append(
                time_command(command, job, 0 if index else job["status"])
            )
            sizes[index] = job["output"] and os.path.getsize(job["output"])
    walls = [statistics.median(wall for wall, _ in runs) for runs in times]
    cpu_times = [statistics.median(cpu for _, cpu in runs) for runs in times]
    return {"wall": walls, "cpu": cpu_times, "sizes": sizes, "memory": memory}


if __name__ == "__main__":
    json.dump(measure_commands(json.load(sys.stdin)), sys.stdout)

"""The benchmark harness: a scratch directory, the timer and the printed table."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from inputs import MissingDependency
from model_server import ModelServer

MIB = 1 << 20
MAX_MEMORY = 32 * MIB
# The largest time ratio for ten times the work: 20% above linear, for caches and noise.
MAX_SCALING_RATIO = 12
COLUMNS = "{:<50}{:>10}{:>10}  {:<22}{:>7}{:>7}{:>10}{:>11}  {}"
HEADINGS = ["work", "heddle", "peer", "", "wall", "cpu", "goal", "memory", ""]


class CommandError(Exception):
    """A command of a row failed."""


def find_program(name):
    if path := shutil.which(name):
        return path
    raise MissingDependency(name)


def shell_command(script, *required_programs):
    for name in required_programs:
        find_program(name)
    return ["/bin/sh", "-ec", script]


class Bench:
    def __init__(self, binary, directory):
        self.binary, self.directory = binary, directory
        self.model, self.missed_goals = ModelServer(), []
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory / "home"),
            "TMPDIR": str(directory / "tmp"),
            "HEDDLE_LIBRARY": str(directory / "library"),
            "HEDDLE_MODEL_URL": self.model.get_url(),
        }
        for name in ["home", "tmp", "library"]:
            (directory / name).mkdir()

    def heddle_command(self, arguments):
        return [str(self.binary), *shlex.split(arguments)]

    def write_file(self, name, content):
        """Writes a string as text and any other value as JSON, and returns `name`.

        A file that starts with `#!` is made executable.
        """
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
        return name

    def run_command(self, command, stdin=""):
        """Returns the stdout of `command`. Raises CommandError if it fails."""
        options = {"cwd": self.directory, "env": self.env, "capture_output": True}
        result = subprocess.run(command, input=stdin, text=True, check=False, **options)
        if result.returncode:
            raise CommandError(result.stderr.strip())
        return result.stdout

    def time_commands(
        self, commands, output=None, env=None, status=0, prefix=(), cache=None
    ):
        """Returns the measurements of timer.py, which runs under the command `prefix`.

        The file `output` and the directory `cache` are removed before each run.
        """
        variables = {**self.env, **(env or {})}
        env = {name: value for name, value in variables.items() if value}
        job = {
            "commands": commands,
            "output": output,
            "env": env,
            "status": status,
            "cache": cache,
        }
        timer = [sys.executable, "-S", str(Path(__file__).with_name("timer.py"))]
        return json.loads(self.run_command([*prefix, *timer], json.dumps(job)))

    def compare_with_peer(
        self,
        work,
        arguments,
        peer,
        goal=None,
        *,
        metric="wall",
        check_memory=True,
        size_goal=None,
        **options,
    ):
        """Prints a row for heddle with `arguments` against `peer`, a name and a command.

        `goal` is the largest ratio of `metric`, "wall" or "cpu". `size_goal` is the largest
        ratio of the sizes of the file `output`.
        """
        commands = [self.heddle_command(arguments), peer[1]]
        result = self.time_commands(commands, **options)
        ratios = {name: result[name][0] / result[name][1] for name in ["wall", "cpu"]}
        notes, missed = [], []
        if goal and ratios[metric] > goal:
            missed.append("time")
        if check_memory and result["memory"] > MAX_MEMORY:
            missed.append("memory")
        if result["sizes"][0]:
            size_ratio = result["sizes"][0] / result["sizes"][1]
            notes.append(f"size {size_ratio:.3f}x")
            missed += ["size"] if size_goal and size_ratio > size_goal else []
        cells = [
            *(
                f"{time * 1000:.{2 if time < 0.1 else 0}f} ms"
                for time in result[metric]
            ),
            peer[0],
            *(f"{ratio:.2f}x" for ratio in ratios.values()),
            f"{goal}x {metric}" if goal else "",
            f"{result['memory'] / MIB:.1f} MiB",
        ]
        self.print_row(work, cells, notes, missed)

    def compare_sizes(self, work, sizes, prepare, *, check_memory=False):
        """Compares each size with the previous one. `prepare(size)` returns the arguments."""
        previous_arguments = prepare(sizes[0])
        for size in sizes[1:]:
            arguments = prepare(size)
            peer = ("a tenth of it", self.heddle_command(previous_arguments))
            self.compare_with_peer(
                work.format(size),
                arguments,
                peer,
                MAX_SCALING_RATIO,
                check_memory=check_memory,
            )
            previous_arguments = arguments

    def print_row(self, work, cells, notes=(), missed=()):
        """Prints `cells`, one for each of HEADINGS between the first and the last."""
        self.missed_goals += [f"{work} ({goal})" for goal in missed]
        notes = [*notes, *(f"MISSED {goal}" for goal in missed)]
        print(COLUMNS.format(work, *cells, ", ".join(notes)).rstrip(), flush=True)

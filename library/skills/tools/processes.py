"""Runs the programs that the user has approved."""

import os
import subprocess
import tempfile
from pathlib import Path

MAX_OUTPUT_BYTES = 20_000
MODEL_KEYS = {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "HEDDLE_MODEL_KEY"}


def run_program(command: list[str]) -> dict[str, object]:
    """Runs `command` in the mount `project`, if any. Returns its status and its last output."""
    env = {name: value for name, value in os.environ.items() if name not in MODEL_KEYS}
    env.update(SKILLS=str(Path("skills").resolve()), PYTHONDONTWRITEBYTECODE="1")
    directory = "project" if os.path.isdir("project") else None
    # Reading a pipe would also wait for background processes of the command.
    with tempfile.TemporaryFile() as log:
        status = subprocess.call(
            command, cwd=directory, env=env, stdout=log, stderr=log
        )
        log.seek(max(log.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES, 0))
        return {
            "status": status,
            "output": log.read().decode(errors="backslashreplace"),
        }

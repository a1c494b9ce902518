#!/usr/bin/env python3
"""Runs a script of a skill. heddle has asked the user first."""

import os
import sys
from collections.abc import Sequence

import catalog
from processes import run_program

INTERPRETERS = {".py": sys.executable, ".sh": "bash", ".js": "node", ".mjs": "node"}


def run_skill_script(
    name: str, path: str, arguments: Sequence[str] = ()
) -> dict[str, object]:
    if isinstance(arguments, str):
        raise TypeError("arguments must be an array of strings")
    script = catalog.resolve_file(catalog.get_skill(name).directory, path)
    command = [str(script), *map(str, arguments)]
    # Archives and checkouts often lose the executable bit.
    is_executable = os.access(script, os.X_OK) and script.read_bytes().startswith(b"#!")
    if not is_executable and script.suffix in INTERPRETERS:
        command.insert(0, INTERPRETERS[script.suffix])
    return run_program(command)


catalog.run_tool(run_skill_script)

#!/usr/bin/env python3
"""Runs the tests. The project's files determine the command, and the model has no input."""

import re
from importlib.util import find_spec

import project

COMMANDS_BY_FILE = {
    "Cargo.toml": "cargo test",
    "go.mod": "go test ./...",
    "package.json": "npm test",
}


def detect_test_command() -> str:
    makefile = project.ROOT / "Makefile"
    if makefile.is_file() and re.search(rb"(?m)^test *:", makefile.read_bytes()):
        return "make test"
    for name, test_command in COMMANDS_BY_FILE.items():
        if (project.ROOT / name).is_file():
            return test_command
    if not any(
        re.search(r"(^|/)test[^/]*\.py$|_test\.py$", name)
        for name in project.list_files(".")
    ):
        raise ValueError("found no tests; name the command with run_command")
    if find_spec("pytest"):
        return "python3 -m pytest -q -p no:cacheprovider"
    return "python3 -m unittest" + (
        " discover tests" * (project.ROOT / "tests").is_dir()
    )


project.run_tool(lambda **_: project.run_command(detect_test_command()))

"""Shared code of the tools: access to the mount `project`, and confinement to it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path("project").resolve()
# The maximum number of characters in one result.
PAGE_LENGTH = 12_000
# Secrets, and git's metadata, where a hook or a setting could run code without approval.
PROTECTED_NAMES = re.compile(
    r"\.git|\.env(\..*)?|\.ssh|\.(net|npm|pypi)rc|.*\.(pem|key)", re.IGNORECASE
)
GENERATED_DIRECTORIES = {
    "__pycache__",
    "node_modules",
    "target",
    ".venv",
    ".mypy_cache",
    ".pytest_cache",
}


def run_tool(tool: Callable[..., object]) -> None:
    """Calls `tool` with the model's arguments. An error exits with a one-line message."""
    try:
        print(json.dumps(tool(**json.load(sys.stdin.buffer))))
    except (OSError, TypeError, ValueError) as error:
        sys.exit(str(error).replace(f"{ROOT}/", ""))


def resolve_path(name: str) -> Path:
    """Returns the real path of `name`. Raises ValueError if it is outside or protected."""
    path = (ROOT / name).resolve()
    if not path.is_relative_to(ROOT):
        raise ValueError(f"{name} is outside the project")
    if any(map(PROTECTED_NAMES.fullmatch, path.relative_to(ROOT).parts)):
        raise ValueError(
            f"{name} is protected: it may contain secrets or git's metadata"
        )
    return path


def list_files(name: str) -> list[str]:
    """Returns the regular files under `name`, without generated and protected ones."""
    root = resolve_path(name)
    paths = [] if root.is_dir() else [root.resolve(strict=True)]
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = [
            n
            for n in subdirectories
            if n not in GENERATED_DIRECTORIES and not PROTECTED_NAMES.fullmatch(n)
        ]
        paths += [Path(directory, n) for n in names if not PROTECTED_NAMES.fullmatch(n)]
    return sorted(
        str(p.relative_to(ROOT)) for p in paths if p.is_file() and not p.is_symlink()
    )


def format_page(lines: list[str]) -> dict[str, object]:
    """Returns as many of `lines` as fit in one result, and the number left over."""
    text, count = "", 0
    while count < len(lines) and len(text) < PAGE_LENGTH:
        text, count = text + lines[count][:PAGE_LENGTH] + "\n", count + 1
    return {"text": text, "lines_left": len(lines) - count}


def run_command(command: str) -> dict[str, object]:
    """Runs `command` in a shell, and returns its status and the end of its output."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "HEDDLE_MODEL_KEY")
    }
    # Every file in the project is written back to the user's directory, so keep caches out.
    env.update(
        PYTHONDONTWRITEBYTECODE="1", CARGO_TARGET_DIR=str(ROOT.parent / "target")
    )
    # Reading a pipe would also wait for background processes of the command.
    with tempfile.TemporaryFile() as log:
        status = subprocess.call(
            command, shell=True, cwd=ROOT, env=env, stdout=log, stderr=log
        )
        log.seek(max(log.seek(0, os.SEEK_END) - PAGE_LENGTH, 0))
        return {
            "command": command,
            "status": status,
            "output": log.read().decode(errors="replace"),
        }

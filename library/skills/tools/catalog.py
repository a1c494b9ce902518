"""Finds and parses the Agent Skills of the mount `skills`."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("skills")
MAX_DEPTH = 4
IGNORED_DIRECTORIES = {".git", "node_modules", "__pycache__"}
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(?:\n|\Z)(.*)", re.DOTALL)
VALID_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")


class Skill(NamedTuple):
    name: str
    description: str
    instructions: str
    directory: Path


def read_field(front_matter: str, key: str) -> str:
    """Returns the top-level YAML scalar `key` on one line, or "" if there is none.

    A plain scalar may contain ": ", which YAML forbids but many skills have.
    """
    match = re.search(
        rf"^{key}[ \t]*:(.*(?:\n(?:[ \t].*)?$)*)", front_matter, re.MULTILINE
    )
    value = match[1].strip() if match else ""
    if block := re.fullmatch(r"[|>][-+\d]*[ \t]*(?:#[^\n]*)?\n(.*)", value, re.DOTALL):
        return " ".join(block[1].split())
    value = " ".join(value.split())
    if quoted := re.fullmatch(r"'((?:[^']|'')*)'(?: #.*)?", value):
        return quoted[1].replace("''", "'")
    if quoted := re.fullmatch(r'("(?:[^"\\]|\\.)*")(?: #.*)?', value):
        try:
            return str(json.loads(quoted[1]))
        except ValueError:
            return quoted[1][1:-1]
    return f" {value}".split(" #")[0].strip()


def find_skill_files(
    directory: Path, warnings: list[str], depth: int = 0
) -> Iterator[Path]:
    """Yields each SKILL.md under `directory`. A linked directory counts only if it is a skill."""
    children = sorted(directory.iterdir())
    skill_files = [child for child in children if child.name.lower() == "skill.md"]
    yield from skill_files[:1]
    if skill_files or directory.is_symlink() or depth == MAX_DEPTH:
        return
    for child in children:
        if child.is_dir() and child.name not in IGNORED_DIRECTORIES:
            yield from find_skill_files(child, warnings, depth + 1)
        elif not child.exists():
            warnings.append(f"{child} is skipped: its link target is outside the mount")


def parse_skill(path: Path) -> Skill:
    """Raises ValueError if `path` is not UTF-8, or has no front matter with a description."""
    directory = path.parent.resolve()
    match = FRONT_MATTER.fullmatch(
        resolve_file(directory, path.name).read_text("utf-8-sig")
    )
    if not match:
        raise ValueError("it does not start with front matter between --- lines")
    if not (description := read_field(match[1], "description")):
        raise ValueError("its front matter has no description")
    name = read_field(match[1], "name") or path.parent.name
    return Skill(name, description[:1024], match[2].strip(), directory)


def load_skills() -> tuple[dict[str, Skill], list[str]]:
    """Returns the skills by name, and a warning for each that is skipped or misnamed."""
    if not ROOT.is_dir():
        raise ValueError(
            "the mount skills is a file; mount the directory that contains it"
        )
    skills: dict[str, Skill] = {}
    warnings: list[str] = []
    for path in find_skill_files(ROOT, warnings):
        try:
            skill = parse_skill(path)
        except (OSError, ValueError) as error:
            warnings.append(f"{path} is skipped: {error}")
            continue
        if skills.setdefault(skill.name, skill) is not skill:
            warnings.append(f"{path} is skipped: another skill is named {skill.name!r}")
        elif not VALID_NAME.fullmatch(skill.name):
            warnings.append(
                f"{path}: the name {skill.name!r} is not lower-case words and hyphens"
            )
    return skills, warnings


def get_skill(name: str) -> Skill:
    skills, _ = load_skills()
    if name not in skills:
        raise ValueError(
            f"there is no skill {name!r}; the skills are {', '.join(skills)}"
        )
    return skills[name]


def resolve_file(directory: Path, relative_path: str) -> Path:
    """Returns the real path of a skill's file. Raises ValueError if it is missing or outside."""
    path = (directory / relative_path).resolve()
    if not (path.is_relative_to(directory) and path.is_file()) or is_hidden(
        path, directory
    ):
        raise ValueError(f"{relative_path!r} is not a file of the skill")
    return path


def is_hidden(path: Path, directory: Path) -> bool:
    return any(part.startswith(".") for part in path.relative_to(directory).parts)


def list_files(directory: Path) -> list[str]:
    paths = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = set(subdirectories) - IGNORED_DIRECTORIES
        paths += [Path(parent, name) for name in names]
    visible = (path for path in paths if not is_hidden(path, directory))
    return sorted(str(path.relative_to(directory)) for path in visible)


def run_tool(tool: Callable[..., object]) -> None:
    """Calls `tool` with the JSON arguments on stdin. An error exits with a one-line message."""
    try:
        print(json.dumps(tool(**json.load(sys.stdin.buffer))))
    except (OSError, TypeError, ValueError) as error:
        sys.exit(str(error))

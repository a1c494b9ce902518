#!/usr/bin/env python3
"""Returns a skill's instructions and the paths of its files."""

import os

import catalog

MAX_LISTED_FILES = 200


def load_skill(name: str) -> dict[str, object]:
    skill = catalog.get_skill(name)
    files = catalog.list_files(skill.directory)
    if len(files) > MAX_LISTED_FILES:
        files[MAX_LISTED_FILES:] = [f"and {len(files) - MAX_LISTED_FILES} more"]
    # The workspace's path changes with each run, so a variable keeps recordings valid.
    directory = "$SKILLS/" + os.path.relpath(skill.directory, catalog.ROOT.resolve())
    return {"instructions": skill.instructions, "directory": directory, "files": files}


catalog.run_tool(load_skill)

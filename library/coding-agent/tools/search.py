#!/usr/bin/env python3
"""Finds a text in the project's files."""

import project


def search_files(text: str, path: str) -> dict[str, object]:
    matches = []
    for name in project.list_files(path):
        content = project.resolve_path(name).read_text("utf-8", "replace")
        for line_number, line in enumerate(
            [] if "\0" in content else content.split("\n"), 1
        ):
            if str(text).lower() in line.lower():
                matches.append(f"{name}:{line_number}: {line.strip()[:200]}")
    return project.format_page(matches)


project.run_tool(search_files)

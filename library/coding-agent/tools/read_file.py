#!/usr/bin/env python3
"""Returns a page of a file."""

import project


def read_file(path: str, line: int) -> dict[str, object]:
    lines = project.resolve_path(path).read_text("utf-8").removesuffix("\n").split("\n")
    return project.format_page(lines[max(int(line), 1) - 1 :])


project.run_tool(read_file)

#!/usr/bin/env python3
"""Returns a page of a skill's text file."""

import catalog

PAGE_LENGTH = 20_000


def read_skill_file(name: str, path: str, line: int = 1) -> dict[str, object]:
    file = catalog.resolve_file(catalog.get_skill(name).directory, path)
    lines = file.read_text("utf-8-sig").splitlines(keepends=True)[
        max(int(line), 1) - 1 :
    ]
    text, line_count = "", 0
    while line_count < len(lines) and len(text) < PAGE_LENGTH:
        text, line_count = text + lines[line_count], line_count + 1
    return {"text": text, "lines_left": len(lines) - line_count}


catalog.run_tool(read_skill_file)

#!/usr/bin/env python3
"""Replaces one occurrence of a string in a file, or creates a file."""

import project


def edit_file(path: str, old: str, new: str) -> dict[str, str]:
    file = project.resolve_path(path)
    text = file.read_bytes().decode() if old or file.exists() else ""
    # The model sees LF line endings, and the file keeps CRLF.
    if "\r\n" in text and ("\n" not in old or old not in text):
        old, new = (
            part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new)
        )
    if text and not old:
        raise ValueError(f"{path} exists; give the text to replace as `old`")
    if text.count(old) != 1:
        raise ValueError(
            f"{path} has `old` {text.count(old)} times; it must match exactly once"
        )
    content = text.replace(old, new).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return {"written": path}


project.run_tool(edit_file)

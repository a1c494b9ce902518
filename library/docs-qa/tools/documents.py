"""Lists and reads the documents of the mount `docs`."""

from __future__ import annotations

import html
import os
import re
from pathlib import Path

ROOT = Path("docs")
MARKUP = re.compile(r"<(script|style)\b.*?</\1>|<[^<>]*>", re.DOTALL | re.IGNORECASE)


def list_documents() -> dict[str, Path]:
    """Returns the paths by name, without hidden ones. The tools open no other path."""
    if ROOT.is_file():
        return {ROOT.name: ROOT}
    paths = {}
    for directory, subdirectories, names in os.walk(ROOT):
        subdirectories[:] = [name for name in subdirectories if name[0] != "."]
        for name in subdirectories + names:
            path = Path(directory, name)
            if name[0] != "." and (path.is_symlink() or path.is_file()):
                relative_path = os.fsencode(path.relative_to(ROOT))
                paths[relative_path.decode(errors="backslashreplace")] = path
    return dict(sorted(paths.items()))


def read_lines(path: Path) -> list[str] | None:
    """Returns the lines of `path`, or None if it is a symbolic link or not UTF-8 text."""
    try:
        text = None if path.is_symlink() else path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        return None
    if text is None or "\0" in text or text.startswith(("%PDF", "{\\rtf")):
        return None
    if path.suffix.lower() in (".html", ".htm"):
        # A tag's line breaks are kept, so that line numbers match the file.
        text = html.unescape(
            MARKUP.sub(lambda tag: "\n" * tag[0].count("\n") or " ", text)
        )
    return text.removesuffix("\n").split("\n")

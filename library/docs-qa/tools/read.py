#!/usr/bin/env python3
"""Returns a page of a document, with line numbers to cite."""

import json
import re
import sys

from documents import list_documents, read_lines

PAGE_LENGTH = 6000

arguments = json.load(sys.stdin.buffer)
# Models often pass a whole source, FILE:FIRST-LAST.
name, *start = re.split(r":(\d+)(?:-\d+)?$", str(arguments.get("file")))
path = list_documents().get(name)
if path is None:
    sys.exit(f"there is no document {name!r}; search gives their names")
lines = read_lines(path)
if lines is None:
    sys.exit(f"the document {name!r} is a symbolic link or is not UTF-8 text")
first_line = max(int(arguments.get("line") or 1), int(start[0]) if start else 1, 1)
page = ""
for line_number, line in enumerate(lines[first_line - 1 :], first_line):
    if len(page) > PAGE_LENGTH:
        break
    page += f"{line_number}: {line[:PAGE_LENGTH]}\n"
print(json.dumps({"text": page, "lines": len(lines)}))

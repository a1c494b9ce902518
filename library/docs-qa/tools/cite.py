#!/usr/bin/env python3
"""Appends the passages that an answer cites, and marks sources that do not exist."""

import json
import re
import sys
import textwrap

from documents import list_documents, read_lines

MAX_QUOTE_LENGTH = 1600
BRACKETS = re.compile(r"\[([^\[\]\n]+)\]")
SOURCE = re.compile(r"[,; ]*(.+?):(\d{1,9})(?:[-\u2013](\d{1,9}))?")

state = json.load(sys.stdin.buffer)
answer, documents = str(state["result"]).strip(), list_documents()
citations = [
    citation
    for bracketed in BRACKETS.findall(answer)
    for citation in SOURCE.findall(bracketed)
]
parts, sources = [answer], []
for name, first, last in dict.fromkeys(citations):
    source = f"{name}:{first}-{last or first}"
    lines = (read_lines(documents[name]) if name in documents else None) or []
    text = "\n".join(lines[max(int(first), 1) - 1 : int(last or first)]).strip()
    if text:
        sources.append(source)
        text = (
            text if len(text) <= MAX_QUOTE_LENGTH else text[:MAX_QUOTE_LENGTH] + "..."
        )
        parts.append(f"[{source}]\n" + textwrap.indent(text, "> ", lambda _: True))
    else:
        parts.append(f"[{source}] is not in the documents: do not rely on it.")
if not sources:
    best_sources = ", ".join(passage["source"] for passage in state.get("passages", []))
    parts.append(
        "This answer cites no passage."
        + (best_sources and f" The best matches: {best_sources}")
    )
if state.get("skipped"):
    parts.append(
        "Not searched, as they are links or not UTF-8 text: "
        + ", ".join(state["skipped"])
    )
print(json.dumps({"result": "\n\n".join(parts), "sources": sources}))

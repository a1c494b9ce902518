#!/usr/bin/env python3
"""Ranks the documents' passages against a question, by BM25 over word stems."""

import json
import re
import sqlite3
import sys
import textwrap
from collections.abc import Iterator

from documents import list_documents, read_lines

RESULT_COUNT = 5
MAX_SKIPPED_NAMES = 20
PASSAGE_LENGTH = 800
STOP_WORDS = re.compile(
    r"an?|and|are|can|do|does|for|how|i|in|is|it|my|of|on|or|the|to|we|wh(at|en|ere|ich|o|y)"
)
# Scripts without spaces are searched character by character.
CJK_CHARACTER = re.compile("[\u3040-\u30ff\u3400-\u9fff]")


def separate_cjk_characters(text: str) -> str:
    return CJK_CHARACTER.sub(r" \g<0> ", text)


def split_passages(lines: list[str]) -> Iterator[tuple[int, int, str, str]]:
    """Yields (first line, last line, heading, text), split at headings and paragraphs."""
    first_line, last_line, heading, text, is_fenced = 0, 0, "", "", False
    for line_number, line in enumerate(lines, 1):
        is_fenced ^= line.startswith("```")
        is_heading = not is_fenced and re.match(r"#+ ", line)
        for segment in (
            textwrap.wrap(line, PASSAGE_LENGTH)
            if len(line) > PASSAGE_LENGTH
            else [line]
        ):
            if text and (
                is_heading
                or len(text)
                > (PASSAGE_LENGTH if segment.strip() else PASSAGE_LENGTH / 2)
            ):
                yield first_line, last_line, heading, text.strip()
                text = ""
            if is_heading:
                heading = line
            if segment.strip():
                first_line, last_line = first_line if text else line_number, line_number
                text += segment + "\n"
    if text:
        yield first_line, last_line, heading, text.strip()


def search_documents(question: str) -> dict[str, object]:
    index = sqlite3.connect("")
    index.execute(
        "CREATE VIRTUAL TABLE passage USING fts5(title, words, source UNINDEXED,"
        " text UNINDEXED, tokenize='porter unicode61 remove_diacritics 2')"
    )
    skipped = []
    for name, path in list_documents().items():
        lines = read_lines(path)
        if lines is None:
            skipped.append(name)
        for first_line, last_line, heading, text in split_passages(lines or []):
            row = (
                separate_cjk_characters(f"{name} {heading}"),
                separate_cjk_characters(text),
                f"{name}:{first_line}-{last_line}",
                text,
            )
            index.execute("INSERT INTO passage VALUES (?, ?, ?, ?)", row)
    if len(skipped) > MAX_SKIPPED_NAMES:
        skipped[MAX_SKIPPED_NAMES:] = [f"and {len(skipped) - MAX_SKIPPED_NAMES} more"]
    if not index.execute("SELECT 1 FROM passage").fetchone():
        sys.exit(
            "the mount docs contains no UTF-8 text; convert these files first: "
            + (", ".join(skipped) or "none found")
        )
    words = re.findall(r"\w+", separate_cjk_characters(question.lower()))
    # Quoting keeps FTS5 from reading a word as an operator.
    terms = " OR ".join(f'"{word}"' for word in words if not STOP_WORDS.fullmatch(word))
    rows = index.execute(
        "SELECT source, text FROM passage(?) ORDER BY bm25(passage, 2, 1), rowid LIMIT ?",
        (terms or '""', RESULT_COUNT),
    )
    passages = [{"source": source, "text": text} for source, text in rows]
    return {"passages": passages, "skipped": skipped}


print(
    json.dumps(search_documents(str(json.load(sys.stdin.buffer).get("question", ""))))
)

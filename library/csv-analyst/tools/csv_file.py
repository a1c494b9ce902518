"""Finds a CSV file's separator and header, and streams its rows in batches."""

from __future__ import annotations

import bisect
import contextlib
import csv
import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import cells

HEAD_CHARACTERS = 200_000
BATCH_CELLS = 10_000
SAMPLE_BLOCK_COUNT = 40
SAMPLE_BLOCK_BYTES = 8_000
UNIT_CELL = re.compile(rf"[(\[]\D*[)\]]|{cells.CURRENCY}|%")
SEPARATOR_HINT = re.compile(r"sep=.\n")

# The line number of each row, and the cells of all rows in one flat list.
Batch = tuple[Sequence[int], list[str]]

csv.field_size_limit(16 << 20)


def score_separator(text: str, separator: str) -> int:
    """Returns the number of rows of `text` that have the most common width above 1."""
    rows = list(csv.reader(io.StringIO(text), delimiter=separator))
    widths = Counter(len(row) for row in rows if len(row) > 1)
    count, width = max(((n, width) for width, n in widths.items()), default=(0, 1))
    # In a single column of decimal commas, only the header has no separator.
    is_numeric = all(re.fullmatch(r"[-\d., ]*", ",".join(row)) for row in rows[1:])
    return 0 if is_numeric and rows and len(rows[0]) < width else count


def is_unit_row(row: list[str], next_row: list[str]) -> bool:
    """Returns whether `row`, the first below the header, only has units such as `(EUR)` or `kg`."""
    pairs = [
        (cell, below)
        for cell, below in zip(row, next_row + [""] * len(row))
        if cell.lower() not in cells.MISSING_VALUES
    ]
    return 0 < len(pairs) < len(row) and all(
        UNIT_CELL.fullmatch(cell)
        or (not row[0] and re.fullmatch(r"\D{1,6}", cell) and cells.is_amount(below))
        for cell, below in pairs
    )


class CsvFile:
    """One file. Each method exits with a message if the file is malformed."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.name, self.encoding = path, path.name, encoding
        self.notes: list[str] = []
        with self.open_text() as file:
            self.head = file.read(HEAD_CHARACTERS).lstrip("\ufeff")
        if "\0" in self.head:
            sys.exit(
                f"{self.name} contains NUL bytes; if it is CSV, try --set encoding=utf-16-le"
            )
        if hint := SEPARATOR_HINT.match(self.head):
            self.head = self.head[hint.end() - 1 :]
        # The comma loses a tie, because it also occurs in numbers and in prose.
        self.separator = max(
            "\t;|,", key=lambda it: score_separator(self.head[:50_000], it)
        )
        self.read_header()

    @contextlib.contextmanager
    def open_text(self) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding=self.encoding) as file:
                yield file
        except (UnicodeError, LookupError) as error:
            sys.exit(
                f"{self.name}: {error}. Save it as CSV UTF-8, or give its encoding:"
                " --set encoding=cp1252 for Excel's plain CSV, utf-16 for its Unicode text"
            )

    def parse_rows(self, text: str) -> Iterator[tuple[int, list[str]]]:
        """Yields each non-blank row of `text` with its last line number. Ignores bad quotes."""
        reader = csv.reader(
            io.StringIO(text), delimiter=self.separator, skipinitialspace=True
        )
        for row in reader:
            if any(row):
                yield reader.line_num, row

    def read_header(self) -> None:
        """Sets `header`, `titles` and `header_line`, skipping a title and merging a row of units."""
        rows = [
            (line, cells.normalize_cells(row))
            for line, row in itertools.islice(self.parse_rows(self.head), 50)
        ]
        if not rows:
            sys.exit(f"{self.name} is empty")
        # A title fills one cell, or far fewer than the rows below it.
        filled_counts = [sum(map(bool, row)) for _, row in rows]
        index = next(
            (i for i, n in enumerate(filled_counts) if 2 * n > max(filled_counts)), 0
        )
        width = len(rows[index][1])
        if (
            index
            and width == 2
            and len(rows[index - 1][1]) == 2
            and not rows[index - 1][1][0]
        ):
            # An exported index column has no name.
            index -= 1
        self.header_line, self.header = rows[index]
        self.titles = self.header
        # Years and small counts can be column names, but not the first one.
        numbers = [
            title
            for title in self.titles
            if cells.is_amount(title) and not title[-1].isalpha()
        ]
        is_first_a_value = self.titles[0] in numbers or cells.parse_date(
            self.titles[0], "dmy"
        )
        if numbers and (
            is_first_a_value or any(re.search(r"[.,]\d\d$", n) for n in numbers)
        ):
            sys.exit(
                f"{self.name}, line {self.header_line}: these look like values; add a row of column names"
            )
        if index:
            self.notes.append(
                f"{self.name}: the text above line {self.header_line} is taken as a title."
            )
        for line, row in rows[index + 1 : index + 2]:
            if is_unit_row(row, rows[min(index + 2, len(rows) - 1)][1]):
                units = itertools.chain(row, itertools.repeat(""))
                self.titles = [
                    f"{title} {unit}".strip() for title, unit in zip(self.titles, units)
                ]
                self.header_line = line

    def read_batches(self) -> Iterator[Batch]:
        """Yields all data rows, padded to the header's width."""
        batch_rows = max(1, BATCH_CELLS // len(self.header))
        with self.open_text() as file:
            for _ in range(self.header_line):
                file.readline()
            reader = csv.reader(
                file, delimiter=self.separator, skipinitialspace=True, strict=True
            )
            while True:
                first_line = self.header_line + reader.line_num + 1
                rows: list[list[str]] = []
                try:
                    rows.extend(itertools.islice(reader, batch_rows))
                except csv.Error as error:
                    line = number_lines(rows, first_line)[-1]
                    sys.exit(
                        f"{self.name}, line {line}: {error}; check the quotes there"
                    )
                if not rows:
                    return
                lines: Sequence[int] = range(first_line, first_line + len(rows))
                if lines[-1] != self.header_line + reader.line_num:
                    lines = number_lines(rows, first_line)[:-1]
                yield self.flatten_rows(lines, rows)

    def flatten_rows(self, lines: Sequence[int], rows: list[list[str]]) -> Batch:
        """Returns `rows` as a batch, without blank rows and repeated headers."""
        width = len(self.header)
        if set(map(len, rows)) == {width}:
            flat = list(itertools.chain.from_iterable(rows))
            if {"", self.header[0]}.isdisjoint(flat[::width]):
                return lines, flat
        kept_lines, flat = [], []
        for line, row in zip(lines, rows):
            if len(row) != width:
                if any(cell.strip() for cell in row[width:]):
                    sys.exit(
                        f"{self.name}, line {line}: {len(row)} cells under {width} column names;"
                        f" put quotes around a value that contains {self.separator!r}"
                    )
                row = row[:width] + [""] * (width - len(row))
            is_header = (
                row[0] == self.header[0]
                and [cell.strip() for cell in row] == self.header
            )
            if any(row) and not is_header:
                kept_lines.append(line)
                flat += row
        return kept_lines, flat

    def read_sample(self) -> tuple[Batch, int]:
        """Returns rows from the head and from evenly spaced blocks, and an estimated row count."""
        size = self.path.stat().st_size
        texts = ["".join(io.StringIO(self.head).readlines()[self.header_line : -1])]
        # A block can start anywhere only if a newline is always the same single byte.
        if "\n".encode(self.encoding) == b"\n":
            with self.path.open("rb") as file:
                for index in range(1, SAMPLE_BLOCK_COUNT + 1):
                    file.seek((size - SAMPLE_BLOCK_BYTES) * index // SAMPLE_BLOCK_COUNT)
                    # The last lines are omitted: they may be partial, or the file's totals.
                    block_lines = file.read(SAMPLE_BLOCK_BYTES).splitlines()[1:-4]
                    texts.append(
                        b"\n".join(block_lines).decode(self.encoding, "replace")
                    )
        rows = [
            row
            for text in texts
            for _, row in self.parse_rows(text)
            if len(row) == len(self.header)
        ]
        sample_bytes = len("".join(texts).encode(self.encoding, "replace"))
        return self.flatten_rows(range(len(rows)), rows), len(rows) * size // max(
            1, sample_bytes
        )


def select_lines(batch: Batch, selected_lines: Iterable[int]) -> Batch:
    """Returns the rows of `batch` that start at `selected_lines`."""
    (lines, flat), selected = batch, sorted(set(selected_lines))
    width = len(flat) // len(lines)
    starts = [bisect.bisect_left(lines, line) * width for line in selected]
    return selected, [cell for start in starts for cell in flat[start : start + width]]


def number_lines(rows: Iterable[list[str]], first_line: int) -> list[int]:
    """Returns the first line of each row, followed by that of the next row."""
    line_counts = (1 + "".join(row).count("\n") for row in rows)
    return list(itertools.accumulate(line_counts, initial=first_line))

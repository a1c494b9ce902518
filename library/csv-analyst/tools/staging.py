"""A SQLite table with a file's cells as text. Its rowid is the line number."""

from __future__ import annotations

import sqlite3
from collections import Counter
from typing import Any

import cells
from csv_file import Batch

TABLE_PREFIX = "_staging_"
# A column with more distinct shapes than this is text.
MAX_SHAPES = 3000
# The limit of SQLite before 3.32.
MAX_PARAMETERS = 999


class StagingTable:
    """Stores the file's column at each of `indices` as `c{index}`."""

    def __init__(
        self,
        database: sqlite3.Connection,
        indices: list[int],
        counted_indices: list[int],
    ) -> None:
        (table_count,) = database.execute(
            "SELECT count(*) FROM sqlite_master"
        ).fetchone()
        self.database, self.name, self.indices = (
            database,
            f"{TABLE_PREFIX}{table_count}",
            indices,
        )
        self.shape_counts: dict[int, Counter[bytes]] = {
            index: Counter() for index in counted_indices
        }
        self.row_count = 0
        columns = "".join(f", c{index} TEXT" for index in indices)
        database.execute(
            f"CREATE TABLE {self.name} (line INTEGER PRIMARY KEY{columns})"
        )

    def insert_batch(self, batch: Batch) -> None:
        """Inserts the rows of `batch`, and counts the shapes of their cells."""
        lines, flat = batch
        if not lines:
            return
        columns = {
            index: cells.normalize_cells(flat[index :: len(flat) // len(lines)])
            for index in self.indices
        }
        for index, counts in self.shape_counts.items():
            if len(counts) <= MAX_SHAPES:
                counts.update(cells.count_shapes(columns[index]))
        width = 1 + len(self.indices)
        values: list[object] = [None] * (width * len(lines))
        values[::width] = lines
        for offset, index in enumerate(self.indices, 1):
            values[offset::width] = columns[index]
        # One statement with many rows is about twice as fast as one statement for each row.
        start, placeholders = 0, f"({','.join('?' * width)})"
        for row_count in (max(1, MAX_PARAMETERS // width), 1):
            step = row_count * width
            starts = range(start, len(values) - step + 1, step)
            self.database.executemany(
                f"INSERT INTO {self.name} VALUES {','.join([placeholders] * row_count)}",
                (values[offset : offset + step] for offset in starts),
            )
            start += step * len(starts)
        self.row_count += len(lines)

    def select_rows(
        self, expressions: str, clauses: str = "", *parameters: object
    ) -> list[Any]:
        sql = f"SELECT {expressions} FROM {self.name} {clauses}"
        return self.database.execute(sql, parameters).fetchall()

    def delete_row(self, line: int) -> None:
        for index, counts in self.shape_counts.items():
            ((cell,),) = self.select_rows(f"c{index}", "WHERE line = ?", line)
            counts.subtract(cells.count_shapes([cell]))
        self.database.execute(f"DELETE FROM {self.name} WHERE line = ?", (line,))
        self.row_count -= 1

    def get_shapes(self, index: int) -> dict[str, int]:
        """Returns the number of cells of each shape in a column, or nothing if there are too many."""
        counts = self.shape_counts.get(index, Counter())
        if len(counts) > MAX_SHAPES:
            return {}
        return {shape.decode(): count for shape, count in counts.items() if count > 0}

    def describe_cell(self, index: int, shape: str) -> str:
        """Returns the line and the text of the column's first cell of `shape`."""
        pattern = "".join(
            "[0-9]" if c == "1" else f"[{c}]" if c in "*?[" else c for c in shape
        )
        rows = self.select_rows(
            f"line, c{index}", f"WHERE c{index} GLOB ? LIMIT 1", pattern[:2000]
        )
        return f"line {rows[0][0]}: {rows[0][1][:40]!r}" if rows else repr(shape[:40])

#!/usr/bin/env python3
"""Describes the tables in enough detail for a model to write a query."""

from __future__ import annotations

import json
import re
import sys

from cells import format_value
from columns import Column
from tables import Table, load_tables

# A column with at most this many distinct values has them all listed.
MAX_LISTED_VALUES = 20
COMMON_VALUE_COUNT = 5


def describe_column(table: Table, column: Column) -> str:
    name = column.name
    low, high, distinct_count, null_count = table.database.execute(
        f"SELECT min({name}), max({name}), count(DISTINCT {name}), count(*) - count({name}) FROM {table.name}"
    ).fetchone()
    values = f"from {format_value(low)} to {format_value(high)}"
    if distinct_count and column.kind not in ("number", "date"):
        limit = (
            MAX_LISTED_VALUES
            if distinct_count <= MAX_LISTED_VALUES
            else COMMON_VALUE_COUNT
        )
        rows = table.database.execute(
            f"SELECT {name} FROM {table.name} WHERE {name} NOT NULL GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {limit}"
        )
        values = ", ".join(repr(format_value(value)[:60]) for (value,) in rows)
        if distinct_count > limit:
            values += f" and {distinct_count - limit} others"
    if null_count:
        values += f"; {null_count} NULL"
    return f"- {name} ({'number' if column.kind == 'number' else 'text'}): {values}"


def describe_table(table: Table) -> list[str]:
    size = f"{table.staging.row_count} rows"
    if table.is_sample:
        size = (
            f"about {table.estimated_row_count} rows, described from a sample of {size}"
        )
    return [
        f"Table {table.name}, {size}:",
        *(describe_column(table, column) for column in table.columns),
    ]


def main() -> None:
    state = json.load(sys.stdin.buffer)
    for key, value in state.items():
        is_file_name = key != "question" and str(value).lower().endswith(
            (".csv", ".tsv")
        )
        if is_file_name or re.fullmatch("(?i)(csv|data|file|path|table|text)s?", key):
            sys.exit(
                f"the input {key!r} is not read; give your data with --mount FILE:data"
            )
    _, tables = load_tables(state)
    lines = [line for table in tables for line in describe_table(table)]
    # The line numbers of a sample are not those of the file.
    notes = [
        note
        for table in tables
        for note in table.notes
        if not (table.is_sample and "line " in note)
    ]
    print(
        json.dumps(
            {
                "tables": "\n".join(lines + notes),
                "notes": notes,
                "mistakes": "",
                "tries": 0,
            }
        )
    )


main()

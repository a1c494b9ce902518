#!/usr/bin/env python3
"""Runs the model's SQL with read-only access. An error in the SQL is returned to the model."""

from __future__ import annotations

import json
import re
import sqlite3
import sys
import time

from arithmetic import is_used_as_number, tokenize_sql
from cells import format_value
from staging import TABLE_PREFIX
from tables import Table, load_tables

MAX_ATTEMPTS = 3
MAX_ROWS = 100
TIMEOUT_SECONDS = 60
# SELECT, READ, FUNCTION and RECURSIVE. This excludes ATTACH, PRAGMA, VACUUM and all writes.
ALLOWED_ACTIONS = (21, 20, 31, 33)


def execute_read_only(
    database: sqlite3.Connection, sql: str
) -> tuple[list[list[str]], dict[str, set[str]]]:
    """Returns the header and rows of the result, and the columns read from each table."""
    read_columns: dict[str, set[str]] = {}

    def authorize(
        action: int, table: str | None, column: str | None, *_: str | None
    ) -> int:
        if table and action == sqlite3.SQLITE_READ:
            read_columns.setdefault(table.lower(), set()).add(column or "")
        return sqlite3.SQLITE_OK if action in ALLOWED_ACTIONS else sqlite3.SQLITE_DENY

    deadline = time.monotonic() + TIMEOUT_SECONDS
    database.set_authorizer(authorize)
    database.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
    cursor = database.execute(sql)
    rows = [
        [column[0] for column in cursor.description or ()],
        *cursor.fetchmany(MAX_ROWS + 1),
    ]
    cursor.close()
    database.set_authorizer(lambda *_: sqlite3.SQLITE_OK)
    database.set_progress_handler(None, 0)
    return [[format_value(value) for value in row] for row in rows], read_columns


def prepare_table(table: Table, column_names: set[str], sql: str) -> None:
    """Loads the columns that `sql` reads. Exits if one is ambiguous, and raises ValueError if
    `sql` computes with text."""
    if table.is_sample:
        words = [token.text for token in tokenize_sql(sql) if token.clause == "from"]
        # A join or a subquery needs a real table, which SQLite can index.
        table.load_columns(
            column_names, words.count("from") == 1 and {",", "join"}.isdisjoint(words)
        )
    if table.error:
        sys.exit(table.error)
    for column in table.columns:
        if column.name not in column_names:
            continue
        if column.error:
            sys.exit(f"{table.file.name}, {column.error}")
        if column.kind != "number" and is_used_as_number(sql, column):
            if column.ambiguity:
                sys.exit(
                    f"{table.file.name}: the query uses {column.name} as a number, but {column.ambiguity}"
                )
            raise ValueError(
                f"{column.name} is text, so arithmetic on it is meaningless; for dates use julianday()"
            )


def run_query(
    database: sqlite3.Connection, tables: list[Table], sql: str
) -> list[list[str]]:
    """Returns the header and rows of the result. Raises sqlite3.Error or ValueError for bad SQL."""
    # SQLite treats a misspelled "name" as a string, whose sum is 0. A `name` must exist.
    sql = re.sub(
        r"""'[^']*'|"([^"`]*)["]""",
        lambda match: f"`{match[1]}`" if match[1] else match[0],
        sql,
    )
    _, read_columns = execute_read_only(database, f"EXPLAIN {sql}")
    # The authorizer does not report the columns of a USING or NATURAL join.
    words = {token.text for token in tokenize_sql(sql)}
    is_implicit_join = bool(words & {"using", "natural"})
    read_tables = [
        it
        for it in tables
        if it.name in read_columns or (is_implicit_join and it.name in words)
    ]
    if not read_tables or any(name.startswith(TABLE_PREFIX) for name in read_columns):
        raise ValueError("the query reads no table")
    for table in read_tables:
        column_names = read_columns.get(table.name, set())
        if is_implicit_join:
            column_names |= {
                it.name
                for it in table.columns
                if it.name in words or "natural" in words
            }
        prepare_table(table, column_names, sql)
    return execute_read_only(database, sql)[0]


def format_markdown(rows: list[list[str]]) -> str:
    lines = [[cell.replace("|", r"\|") for cell in row] for row in rows[: MAX_ROWS + 1]]
    lines.insert(1, ["---"] * len(rows[0]))
    suffix = "\n\nThere are more rows than these." if len(rows) > MAX_ROWS + 1 else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + suffix


def run_attempt(state: dict[str, str]) -> dict[str, object]:
    """Returns the tool's output. Exits if the last attempt fails."""
    sql, attempt = state["sql"].strip(), int(state["tries"]) + 1
    if not sql:
        return {"step": "done", "table": "The tables cannot answer this question."}
    database, tables = load_tables(state)
    try:
        rows = run_query(database, tables, sql)
    except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
        if attempt == MAX_ATTEMPTS:
            sys.exit(
                f"the model wrote no valid SQL in {MAX_ATTEMPTS} attempts; the last was {sql!r}: {error}"
            )
        mistakes = f"{state['mistakes']}\nYou tried: {sql}\nThat failed: {error}"
        return {"step": "retry", "table": "", "mistakes": mistakes, "tries": attempt}
    notes = [note for table in tables if not table.is_sample for note in table.notes]
    return {"step": "done", "table": format_markdown(rows), "notes": notes}


print(json.dumps(run_attempt(json.load(sys.stdin.buffer))))

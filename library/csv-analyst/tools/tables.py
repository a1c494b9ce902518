"""Loads the files of the mount `data` into SQLite, one table for each.

A large file is described from a sample. It is read in full once, when a query needs it, and then
only the columns that the query and the search for totals need are stored.
"""

from __future__ import annotations

import gc
import re
import sqlite3
import sys
from collections import deque
from collections.abc import Collection, Iterable
from pathlib import Path

import cells
import totals
from columns import Column, ColumnAnalyzer, compare_versions
from csv_file import Batch, CsvFile, select_lines
from staging import StagingTable

DATA_PATH = Path("data")
OPTION_VALUES = {
    "decimal": (".", ","),
    "dates": ("dmy", "mdy"),
    "totals": ("keep", "drop"),
}
MAX_UNSAMPLED_BYTES = 1 << 20
# Up to this many rows, each one is compared with the sums of the others.
MAX_FULL_SEARCH_ROWS = 1000
# Rows with an empty label are no sign of a total once there are this many.
MAX_SPARSE_ROWS = 20_000
CURRENCY_NAME = re.compile(
    r"(^|_)(currency|ccy|währung|devise|moneda|valuta|unit|uom)(_code)?$"
)


def to_identifier(title: str, used_names: Collection[str]) -> str:
    """Returns a name for `title` that SQL accepts without quotes and that is not in `used_names`."""
    name = (
        re.sub(r"\W+", "_", title.lower().replace("%", " percent")).strip("_")
        or "unnamed"
    )
    name = "_" * name[0].isdigit() + name
    value: object
    try:
        (value,) = (
            sqlite3.connect(":memory:")
            .execute(f"SELECT {name} FROM (SELECT 7 AS {name})")
            .fetchone()
        )
    except sqlite3.Error:
        value = None
    # A keyword is an error, or like `current_date` has a value of its own.
    if value != 7:
        name += "_"
    while name in used_names:
        name += "_2"
    return name


def format_lines(lines: Iterable[int]) -> str:
    numbers = sorted(lines)
    return (
        "line "
        + ", ".join(map(str, numbers[:10]))
        + (f" and {len(numbers) - 10} more" if numbers[10:] else "")
    )


class Table:
    """One file as a SQLite table. `notes` describes how it was read."""

    def __init__(
        self,
        database: sqlite3.Connection,
        path: Path,
        name: str,
        options: dict[str, str],
    ) -> None:
        self.database, self.name, self.options = database, name, options
        self.file = CsvFile(path, options["encoding"])
        self.is_sample = path.stat().st_size > MAX_UNSAMPLED_BYTES
        self.notes = list(self.file.notes)
        # Why no query can use the table.
        self.error = ""
        self.column_names: list[str] = []
        for title in self.file.titles:
            self.column_names.append(to_identifier(title, self.column_names))
        indices = list(range(len(self.column_names)))
        self.label_indices: list[int] = []
        self.number_indices: list[int] = []
        self.dense_indices: list[int] = []
        self.file_marks: set[str] = set()
        self.sparse_row_count = 0
        if self.is_sample:
            sample, self.estimated_row_count = self.file.read_sample()
            batches = [sample]
        else:
            batches = list(self.file.read_batches())
        self.staging = StagingTable(database, indices, indices)
        for batch in batches:
            self.staging.insert_batch(batch)
        self.initial_analyzers = self.create_analyzers(indices)
        self.choose_search_columns()
        if not self.is_sample:
            self.remove_totals(
                self.staging,
                [line for batch in batches for line in self.find_candidates(batch)],
            )
        analyzers = self.initial_analyzers
        self.create_table(
            [i for i in indices if self.file.titles[i] or analyzers[i].shapes], False
        )

    def load_columns(self, names: Collection[str], is_scanned_once: bool) -> None:
        """Replaces the sample with all rows of the columns in `names`."""
        indices = sorted({it.index for it in self.columns if it.name in names}) or [0]
        # Two columns are enough to verify a total, and measures usually come last.
        self.number_indices = [
            i
            for i in self.number_indices
            if i in indices or i in self.number_indices[-2:]
        ]
        self.staging = StagingTable(
            self.database, sorted({*indices, *self.number_indices}), indices
        )
        # Only the rows that the search for totals examines are stored with all their cells.
        candidates = StagingTable(
            self.database, list(range(len(self.column_names))), []
        )
        candidate_lines: list[int] = []
        last_batches: deque[Batch] = deque(maxlen=2)
        for batch in filter(lambda it: it[0], self.file.read_batches()):
            self.staging.insert_batch(batch)
            lines = self.find_candidates(batch) + (
                [] if last_batches else [batch[0][0]]
            )
            candidates.insert_batch(select_lines(batch, lines))
            candidate_lines += lines
            last_batches.append(batch)
        stored_lines = set(candidate_lines[-100_000:])
        for batch in last_batches:
            candidates.insert_batch(select_lines(batch, set(batch[0]) - stored_lines))
        self.is_sample, self.notes = False, list(self.file.notes)
        self.remove_totals(candidates, candidate_lines)
        self.create_table(indices, is_scanned_once)

    def create_analyzers(self, indices: list[int]) -> dict[int, ColumnAnalyzer]:
        analyzers = {
            i: ColumnAnalyzer(self.staging, self.column_names[i], i, self.options)
            for i in indices
        }
        self.file_marks.update(
            *(it.decimal_marks for it in analyzers.values() if it.is_mostly_numeric())
        )
        for analyzer in analyzers.values():
            analyzer.default_marks = (
                self.file_marks if len(self.file_marks) == 1 else set()
            )
            analyzer.is_comma_separated = self.file.separator == ","
        return analyzers

    def choose_search_columns(self) -> None:
        """Chooses the columns that the search for totals reads."""
        analyzers, row_count = self.initial_analyzers, self.staging.row_count
        self.number_indices = [
            i for i, analyzer in analyzers.items() if analyzer.is_mostly_numeric()
        ]
        text_indices = [i for i in analyzers if i not in self.number_indices]
        self.numeric_label_indices = {0} & {*self.number_indices}
        is_small = row_count <= MAX_FULL_SEARCH_ROWS and not self.is_sample
        self.label_indices = sorted(
            {0, *[i for i in text_indices if not analyzers[i].date_shapes][:2]}
        )
        for index in text_indices if is_small else self.label_indices:
            ((filled_count,),) = self.staging.select_rows(
                f"count(nullif(c{index}, ''))"
            )
            if filled_count >= row_count * (0.3 if is_small else 0.9):
                self.dense_indices.append(index)
        self.min_magnitudes = {}
        for index in self.number_indices:
            # In a large table, a total is far larger than the values of the first rows.
            largest = f"max(abs({analyzers[index].build_number_expression()}))"
            ((value,),) = self.staging.select_rows(
                largest, "WHERE line BETWEEN 20 AND 900"
            )
            self.min_magnitudes[index] = 2 * (value or 0)

    def find_candidates(self, batch: Batch) -> list[int]:
        """Returns the lines of `batch` that have a summary word or an unusual empty label."""
        (lines, flat), width = batch, len(self.column_names)
        candidate_lines = []
        for index in self.label_indices:
            column = flat[index::width]
            if index in self.numeric_label_indices and not re.search(
                r"[^-\d.,]", "".join(column)
            ):
                continue
            labels = set(column)
            matches = set()
            if totals.contains_summary_word(" ".join(labels)):
                matches = set(filter(totals.contains_summary_word, labels))
            if (
                "" in labels
                and index in self.dense_indices
                and self.sparse_row_count < MAX_SPARSE_ROWS
            ):
                self.sparse_row_count += column.count("")
                matches.add("")
            if matches:
                candidate_lines += [
                    line for line, cell in zip(lines, column) if cell in matches
                ]
        return candidate_lines

    def remove_totals(
        self, candidates: StagingTable, candidate_lines: list[int]
    ) -> None:
        """Deletes totals and footnotes from the staged rows. Sets `error` if a row is ambiguous."""
        analyzers = {
            **self.initial_analyzers,
            **self.create_analyzers(list(self.staging.shape_counts)),
        }
        expressions = {
            i: analyzers[i].build_number_expression() for i in self.number_indices
        }
        finder = totals.TotalFinder(
            self.staging,
            candidates,
            expressions,
            self.dense_indices,
            self.options["totals"],
        )
        if self.staging.row_count <= MAX_FULL_SEARCH_ROWS:
            finder.find_rows([line for (line,) in candidates.select_rows("line")], None)
        else:
            finder.find_rows(
                candidate_lines, [self.min_magnitudes[i] for i in expressions]
            )
        for reason, lines in (
            ("a total", finder.totals),
            ("a footnote", finder.footnotes),
        ):
            for line in lines:
                self.staging.delete_row(line)
            if lines:
                self.notes.append(
                    f"{self.file.name}: left out as {reason}: {format_lines(lines)}."
                )
        if finder.kept_rows:
            self.notes.append(
                f"{self.file.name}: counted as data, although it resembles a total: {format_lines(finder.kept_rows)}."
            )
        for line, row in sorted(finder.ambiguous_rows.items())[:1]:
            self.error = (
                f"{self.file.name}, line {line}: the row {' '.join(row.labels)[:40]!r} may be a total or data;"
                " add --set totals=drop or --set totals=keep"
            )

    def create_table(self, indices: list[int], is_view: bool) -> None:
        """Converts the staged columns at `indices` to the table that queries read."""
        self.columns: list[Column] = []
        for analyzer in self.create_analyzers(indices).values():
            column = analyzer.infer_column()
            self.columns.append(column)
            subject = f"{self.file.name}: {column.name}"
            if column.null_examples:
                text_name = to_identifier(f"{column.name} text", self.column_names)
                self.columns.append(Column(text_name, column.index, analyzer.source))
                examples = ", ".join(
                    repr(cell[:40]) for cell in column.null_examples[:3]
                )
                self.notes.append(
                    f"{subject} is NULL for {examples}; {text_name} has it as written."
                )
            if column.unit:
                self.notes.append(f"{subject} is in {column.unit}.")
            if column.ambiguity and column.is_unordered:
                self.notes.append(
                    f"{subject} is text and allows no arithmetic, because {column.ambiguity}"
                )
        for analyzer in self.initial_analyzers.values():
            if CURRENCY_NAME.search(analyzer.name) and len(analyzer.shapes) > 1:
                self.notes.append(
                    f"{self.file.name}: rows differ in {analyzer.name}, so a sum is meaningful only within one {analyzer.name}."
                )
        self.database.execute(f"DROP TABLE IF EXISTS {self.name}")
        values = ", ".join(column.format_selection() for column in self.columns)
        selection = f"SELECT {values} FROM {self.staging.name}"
        if is_view:
            self.database.execute(f"CREATE VIEW {self.name} AS {selection}")
            return
        definitions = ", ".join(map(Column.format_definition, self.columns))
        self.database.execute(f"CREATE TABLE {self.name} ({definitions})")
        self.database.execute(f"INSERT INTO {self.name} {selection}")


def load_tables(options: dict[str, str]) -> tuple[sqlite3.Connection, list[Table]]:
    """Returns a temporary database and its tables. Exits if an option or a file is invalid."""
    for option, values in OPTION_VALUES.items():
        if options[option] not in ("", *values):
            sys.exit(
                f"{option} must be {values[0]!r} or {values[1]!r}, not {options[option]!r}"
            )
    paths = (
        [DATA_PATH]
        if DATA_PATH.is_file()
        else sorted(DATA_PATH.glob("[!.]*.[cCtT][sS][vV]"))
    )
    if not paths:
        sys.exit("the mount data contains no .csv or .tsv file")
    # Rows contain no reference cycles, and collections would scan each batch many times.
    gc.disable()
    database = sqlite3.connect("")
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000")
    database.create_function("parse_date", 2, cells.parse_date)
    database.create_collation("version", compare_versions)
    tables: list[Table] = []
    for path in paths:
        name = to_identifier(path.stem, [table.name for table in tables])
        tables.append(Table(database, path, name, options))
    return database, tables

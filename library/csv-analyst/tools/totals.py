"""Finds the rows that are not data: totals, which would be counted twice, and footnotes.

A row is a total if its values equal the sums of the rows before it or after it. Its label and its
empty cells decide whether such a match is proof or could be a coincidence.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import cells
from cells import to_word_set
from staging import StagingTable

TOTAL_WORDS = to_word_set("""total totals subtotal subtotals grandtotal sum summe gesamt gesamtsumme gesamtergebnis
    ergebnis zwischensumme insgesamt totaux totale totali subtotale totaal eindtotaal subtotaal
    totales totais suma soma somme somma totalt summa totalsumma delsumma alt yhteensä kokku kopā
    viso razem ogółem łącznie celkem spolu skupaj ukupno összesen összeg végösszeg toplam jumlah
    tổng σύνολο итого итог всего сумма разом всього усього общо укупно المجموع الإجمالي
    إجمالي مجموع جمع סה"כ סה״כ סהכ कुल योग মোট""")
# These are common in data as well, so they count only together with matching sums.
GENERIC_WORDS = to_word_set("all alle overall combined world ensemble todos tous tutti")
AVERAGE_WORDS = to_word_set(
    "average avg mean durchschnitt mittelwert moyenne promedio media"
)
SUMMARY_WORDS = TOTAL_WORDS | GENERIC_WORDS | AVERAGE_WORDS
# These scripts do not separate words with spaces.
UNSPACED_TOTAL = re.compile("合計|総計|小計|合计|总计|小计|總計|합계|총계|소계|รวม")
FOOTNOTE = re.compile(
    r"(?i)[*©#`]|(source|note|quelle|generated|exported|copyright)s?\b|(\S+ ){5}"
)
PUNCTUATION = bytes.maketrans(b"\0:.()*_-", b"        ")
# How many of the latest totals can start the range that a later total covers.
MAX_RANGES = 40


def split_words(text: str) -> list[str]:
    return text.lower().encode().translate(PUNCTUATION).decode().split()


def contains_summary_word(text: str) -> bool:
    if not text.isascii() and UNSPACED_TOTAL.search(text):
        return True
    return not SUMMARY_WORDS.isdisjoint(split_words(text))


class Row(NamedTuple):
    line: int
    # The cells of the label columns that are not numbers.
    labels: list[str]
    # Whether a usually filled text cell is empty, or a numeric column contains the label.
    is_sparse: bool
    values: Sequence[float | None]
    is_single_label: bool

    def has_word(self, words: frozenset[str]) -> bool:
        """Returns whether a short label contains one of `words`."""
        labels = [split_words(label) for label in self.labels]
        return any(len(label) <= 6 and not words.isdisjoint(label) for label in labels)

    def has_total_label(self) -> bool:
        return self.has_word(TOTAL_WORDS) or any(
            map(UNSPACED_TOTAL.search, self.labels)
        )


class Match(NamedTuple):
    """How well a row's values equal the sums of a range of rows."""

    addend_count: int
    digit_count: int
    column_count: int


def is_close(value: float, expected: float, addend_count: int) -> bool:
    """Returns whether the difference is within the rounding of the addends."""
    last_place = 10.0 ** -len(f"{value:.6f}".rstrip("0").partition(".")[2])
    tolerance = min(last_place * (1 + math.sqrt(addend_count)) / 2, abs(value) / 500)
    return abs(value - expected) <= max(tolerance, abs(value) / 1e11)


def match_sums(row: Row, sums: Sequence[float], start_sums: Sequence[float]) -> Match:
    """Compares `row` with `sums - start_sums`. Both list each column's sum, then its count of addends."""
    addend_count = digit_count = column_count = 0
    for index, value in enumerate(row.values):
        total, count = (sums[i] - start_sums[i] for i in (2 * index, 2 * index + 1))
        if not value or not count:
            continue
        if is_close(value, total, int(count)) or (
            row.labels
            and is_close(value, total / count, 0)
            and row.has_word(AVERAGE_WORDS)
        ):
            addend_count = max(addend_count, int(count))
            digit_count += len(re.sub(r"\D", "", f"{value:.6f}").strip("0"))
            column_count += 1
    return Match(addend_count, digit_count, column_count)


class TotalFinder:
    """Sets `totals`, `footnotes`, `ambiguous_rows` and `kept_rows` for one staged table."""

    def __init__(
        self,
        staging: StagingTable,
        candidates: StagingTable,
        number_expressions: dict[int, str],
        dense_indices: list[int],
        option: str,
    ) -> None:
        self.staging, self.number_expressions = staging, number_expressions
        # The rows to examine, with all their cells.
        self.candidates = candidates
        self.dense_indices, self.option = dense_indices, option
        self.totals: set[int] = set()
        self.footnotes: list[int] = []
        self.ambiguous_rows: dict[int, Row] = {}
        # Rows that are labelled like a total, or equal a sum, but count as data.
        self.kept_rows: dict[int, Row] = {}

    def read_row(self, line: int) -> Row:
        indices = self.candidates.indices
        expressions = [f"c{index}" for index in indices] + [
            *self.number_expressions.values()
        ]
        (fields,) = self.candidates.select_rows(
            ", ".join(expressions), "WHERE line = ?", line
        )
        texts = dict(zip(indices, fields))
        labels = {
            i: text for i, text in texts.items() if text and not cells.is_amount(text)
        }
        first_index = next(iter(labels), None)
        is_sparse = not all(texts[index] for index in self.dense_indices) or (
            first_index == 0 and 0 in self.number_expressions
        )
        is_single_label = (
            len(indices) > 1 and len(labels) == sum(map(bool, texts.values())) == 1
        )
        return Row(
            line,
            list(labels.values()),
            is_sparse,
            fields[len(indices) :],
            is_single_label,
        )

    def find_rows(
        self, lines: list[int], min_magnitudes: Sequence[float] | None
    ) -> None:
        """Examines the rows at `lines`. `min_magnitudes` limits the search in a large table: a full
        row without a summary word is examined only if one of its values exceeds its entry."""
        tail = [
            self.read_row(line)
            for (line,) in self.candidates.select_rows(
                "line", "ORDER BY line DESC LIMIT 20"
            )
        ]
        if not tail:
            return
        trailing = []
        while len(tail) > 1 and tail[0].is_single_label:
            trailing.append(tail.pop(0))
        ((first_line,),) = self.candidates.select_rows("min(line)")
        edge_lines = [first_line, tail[0].line]
        if self.option != "keep" and self.number_expressions:
            lines = sorted({*lines, *edge_lines})
            if min_magnitudes is not None:
                lines = [
                    line for line in lines if self.could_be_total(line, min_magnitudes)
                ]
            self.scan_rows(lines, tail[0].line, True)
            self.scan_rows(
                [line for line in reversed(lines) if line not in self.totals],
                first_line,
                False,
            )
        previous_line, is_after_data = tail[0].line, tail[0].line in self.totals
        for row in reversed(trailing):
            is_after_data |= row.line > previous_line + 1 or bool(
                FOOTNOTE.match(row.labels[0])
            )
            if is_after_data and row.line not in self.totals:
                self.footnotes.append(row.line)
            previous_line = row.line

    def could_be_total(self, line: int, min_magnitudes: Sequence[float]) -> bool:
        row = self.read_row(line)
        is_large = any(
            abs(value or 0) > limit for value, limit in zip(row.values, min_magnitudes)
        )
        return is_large or row.is_sparse or any(map(contains_summary_word, row.labels))

    def scan_rows(self, lines: list[int], edge_line: int, is_forward: bool) -> None:
        """Compares each row with the sums of the rows that precede it in the order of `lines`."""
        aggregates = ", ".join(
            f"total({it}), count(*)" for it in self.number_expressions.values()
        )
        sums = [0.0] * (2 * len(self.number_expressions))
        range_starts = [sums]
        previous_line = -1 if is_forward else 1 << 60
        # The backward scan omits the totals that the forward scan found.
        skipped_lines = sorted(self.totals)
        for line in lines:
            low, high = sorted((previous_line, line))
            while skipped_lines and skipped_lines[-1] > line:
                sums = self.add_range(sums, aggregates, skipped_lines[-1], high)
                high = skipped_lines.pop()
            sums, previous_line = self.add_range(sums, aggregates, low, high), line
            row = self.read_row(line)
            starts = [range_starts[0], *range_starts[-MAX_RANGES:]]
            if not (row.is_sparse or line == edge_line or row.has_total_label()):
                starts = starts[-1:]
            match = max(
                (match_sums(row, sums, start) for start in starts),
                key=lambda it: it[::-1],
            )
            if self.is_total(row, match, line == edge_line, is_forward, sums):
                self.totals.add(line)
                self.ambiguous_rows.pop(line, None)
                self.kept_rows.pop(line, None)
                range_starts.append(sums)
            else:
                addends = [x for value in row.values for x in (value or 0, bool(value))]
                sums = [total + addend for total, addend in zip(sums, addends)]

    def add_range(
        self, sums: list[float], aggregates: str, low: int, high: int
    ) -> list[float]:
        """Returns `sums` plus the aggregates of the rows strictly between the lines `low` and `high`."""
        if high - low <= 1:
            return sums
        (addends,) = self.staging.select_rows(
            aggregates, "WHERE line > ? AND line < ?", low, high
        )
        return [total + addend for total, addend in zip(sums, addends)]

    def is_total(
        self, row: Row, match: Match, is_edge: bool, is_forward: bool, sums: list[float]
    ) -> bool:
        """Returns whether `row` is a total. Records it if it is ambiguous or worth a note."""
        has_total_label = row.has_total_label()
        if has_total_label or row.has_word(SUMMARY_WORDS):
            if match.addend_count > 1 or (
                match.addend_count and has_total_label and (row.is_sparse or is_edge)
            ):
                return True
            if not has_total_label:
                return False
            if row.is_sparse and not any(row.values):
                return True
            # A stale or partial total is at least about as large as the sum.
            is_plausible = (
                is_edge
                and is_forward
                and any(
                    value
                    and sums[2 * i + 1] > 1
                    and abs(value) >= 0.9 * abs(sums[2 * i])
                    for i, value in enumerate(row.values)
                )
            )
            # "Total Energies" is a name, whereas "North total" is not.
            is_name = any(
                len(words := split_words(label)) > 1
                and words[-1] not in TOTAL_WORDS
                and words[0] in TOTAL_WORDS
                for label in row.labels
            )
            is_suspect = row.is_sparse and not is_name
            return self.resolve_doubt(
                row, is_suspect or is_plausible or match.addend_count > 0
            )
        value_count = sum(map(bool, row.values))
        if match.addend_count < 2 or 2 * match.column_count < value_count:
            return False
        is_strong = match.digit_count >= (3 if match.addend_count > 2 else 5)
        if row.is_sparse and (is_strong or (is_edge and not row.labels)):
            return True
        if self.resembles_data(row):
            return is_strong and is_edge and self.resolve_doubt(row, True)
        if is_edge and is_strong:
            return True
        if row.is_sparse or is_edge:
            return self.resolve_doubt(row, is_forward)
        return (
            is_forward
            and is_strong
            and match.addend_count > 2
            and self.resolve_doubt(row, True)
        )

    def resolve_doubt(self, row: Row, is_ambiguous: bool) -> bool:
        """Returns True if the option says to drop an ambiguous `row`, and otherwise records it."""
        if is_ambiguous and self.option == "drop":
            return True
        (self.ambiguous_rows if is_ambiguous else self.kept_rows)[row.line] = row
        return False

    def resembles_data(self, row: Row) -> bool:
        """Returns whether the row's first label is a letter, is numbered or dated, or is repeated."""
        if not row.labels:
            return not row.is_sparse
        label = row.labels[0]
        if (
            (len(label) == 1 and label.isascii())
            or label[-1].isdigit()
            and len(label) <= 20
            and " " not in label
        ):
            return True
        columns = ", ".join(f"c{index}" for index in self.candidates.indices)
        condition = f"WHERE line != ? AND ? IN ({columns}) LIMIT 1"
        return not row.is_sparse and bool(
            self.candidates.select_rows("1", condition, row.line, label)
        )

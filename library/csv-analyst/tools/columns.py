"""Infers the type of a column, and the SQL expression that converts its text."""

from __future__ import annotations

import dataclasses
import re

import cells
from staging import StagingTable

CODE = re.compile(r"0[01]+|1{16,}")
ISO_DATE = re.compile(r"1111-[01]1-[01]1( 11:11:11)?")
DOTTED_NUMBERS = re.compile(r"v?[01]+(\.1+)*")
VERSION_NAME = re.compile(
    r"(^|_)(versi[oó]n\w*|vers[aã]o|versie|ver|release|build|firmware|revision|section"
    r"|chapter|clause|wbs|code|sku|id)$"
)
QUANTITY_NAME = re.compile(
    "price|amount|cost|revenue|total|sales|value|rate|weight|fee|tax|qty|quantity|balance"
    "|net|gross|score|hours|length|height|discount|profit|percent|preis|betrag|prix|precio"
)
# More distinct units than this indicate free text, such as street addresses.
MAX_UNITS = 6


@dataclasses.dataclass
class Column:
    name: str
    index: int
    expression: str
    # One of text, number, date and version.
    kind: str = "text"
    # Why arithmetic on the column is refused, although it contains numbers.
    ambiguity: str = ""
    # Whether the order of the text differs from the order of the numbers in it.
    is_unordered: bool = False
    # Why every use of the column is refused.
    error: str = ""
    # Some of the cells that convert to NULL.
    null_examples: list[str] = dataclasses.field(default_factory=list)
    unit: str = ""
    has_codes: bool = False

    def get_sql_type(self) -> tuple[str, str]:
        """Returns the type and the collation. A number is a float, so that division keeps fractions."""
        types = {"number": ("REAL", "BINARY"), "version": ("TEXT", "version")}
        return types.get(self.kind, ("TEXT", "NOCASE"))

    def format_definition(self) -> str:
        return "{} {} COLLATE {}".format(self.name, *self.get_sql_type())

    def format_selection(self) -> str:
        sql_type, collation = self.get_sql_type()
        return (
            f"CAST({self.expression} AS {sql_type}) COLLATE {collation} AS {self.name}"
        )


def quote_sql(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def compare_versions(left: str, right: str) -> int:
    first, second = (
        [[int(n) for n in re.findall(r"\d+", text)], [*map(ord, text)]]
        for text in (left, right)
    )
    return (first > second) - (first < second)


class ColumnAnalyzer:
    """Groups the shapes of one staged column by what they could be."""

    def __init__(
        self, staging: StagingTable, name: str, index: int, options: dict[str, str]
    ) -> None:
        self.staging, self.name, self.index, self.options = (
            staging,
            name,
            index,
            options,
        )
        self.source = f"c{index}"
        self.all_shapes = staging.get_shapes(index)
        self.shapes = {
            s: n
            for s, n in self.all_shapes.items()
            if s.lower() not in cells.MISSING_VALUES
        }
        self.date_shapes = [s for s in self.shapes if cells.parse_date(s, "dmy")]
        self.amount_shapes = [
            s for s in self.shapes if cells.is_amount(s) and s not in self.date_shapes
        ]
        self.is_version = (
            bool(VERSION_NAME.search(name))
            and any(
                "." in shape and DOTTED_NUMBERS.fullmatch(shape)
                for shape in self.shapes
            )
            and not any(shape.endswith(".1111") for shape in self.date_shapes)
        )
        self.decimal_marks = (
            set() if self.is_version else cells.find_decimal_marks(self.amount_shapes)
        )
        # The marks to use if the column's own cells allow either one.
        self.default_marks: set[str] = set()
        self.is_comma_separated = False

    def get_share(self, shapes: list[str]) -> float:
        """Returns the fraction of the non-missing cells that have one of `shapes`."""
        return sum(self.shapes[shape] for shape in shapes) / max(
            1, sum(self.shapes.values())
        )

    def is_mostly_numeric(self) -> bool:
        return not self.is_version and self.get_share(self.amount_shapes) >= 0.5

    def get_decimal_marks(self) -> set[str]:
        return set(self.options["decimal"]) or self.decimal_marks or self.default_marks

    def parse_amounts(self) -> tuple[str, dict[str, cells.Amount]]:
        """Returns the most likely decimal mark, and the amount of each shape that is valid for it."""
        mark = max(self.get_decimal_marks() or ".")
        amounts = {
            shape: cells.parse_amount(shape, mark) for shape in self.amount_shapes
        }
        return mark, {shape: amount for shape, amount in amounts.items() if amount}

    def build_number_expression(self) -> str:
        """Returns SQL that converts the column's amounts to floats, and cells without digits to NULL."""
        mark, amounts = self.parse_amounts()
        prefixes, digits, suffixes = (
            {c for amount in amounts.values() for c in amount[part]}
            for part in range(3)
        )
        value = self.source
        is_sign_plain = all(
            a.prefix in ("", "-") and not {*"-)"} & {*a.suffix}
            for a in amounts.values()
        )
        if not is_sign_plain:
            value = f"ltrim({value}, {quote_sql(''.join(prefixes | {'-'}))})"
        for separator in sorted(digits & set(".,'\u2019 ") - {mark}):
            value = f"replace({value}, {quote_sql(separator)}, '')"
        if mark == ",":
            value = f"replace({value}, ',', '.')"
        # CAST ignores the suffix.
        value = f"CAST({value} AS REAL)"
        if not is_sign_plain and (prefixes | suffixes) & set("-(\u2212"):
            unsigned = (
                f"replace(lower({self.source}), 'e-', 'e')"
                if "-" in digits
                else self.source
            )
            value = (
                f"CASE WHEN {unsigned} GLOB '*[-(\u2212]*' THEN -1 ELSE 1 END * {value}"
            )
        if len(amounts) < len(self.all_shapes):
            value = f"CASE WHEN {self.source} GLOB '*[0-9]*' THEN {value} END"
        return value

    def infer_column(self) -> Column:
        column = Column(self.name, self.index, f"nullif({self.source}, '')")
        if self.is_version:
            column.kind = "version"
            column.ambiguity = "it contains version numbers, in which 1.10 is not 1.1"
        elif self.get_share(self.date_shapes) > 0.5:
            self.infer_date(column)
        elif "date" in self.name.split("_") and self.has_only_serial_dates():
            column.kind = "date"
            column.expression = (
                f"date('1899-12-30', nullif(0 + {self.source}, 0) || ' days')"
            )
        elif all(re.fullmatch("[01]+", shape) for shape in self.shapes) and any(
            map(CODE.fullmatch, self.shapes)
        ):
            column.has_codes = True
        elif self.amount_shapes:
            self.infer_number(column)
        return column

    def has_only_serial_dates(self) -> bool:
        """Returns whether every cell is a spreadsheet's count of days, from 1954 to 2064."""
        outside = f"WHERE {self.source} GLOB '[016-9]*' LIMIT 1"
        return list(self.shapes) == ["11111"] and not self.staging.select_rows(
            "1", outside
        )

    def describe_cell(self, shape: str) -> str:
        return self.staging.describe_cell(self.index, shape)

    def infer_number(self, column: Column) -> None:
        _, amounts = self.parse_amounts()
        others = [shape for shape in self.shapes if shape not in amounts]
        malformed = [shape for shape in others if re.search(r"\d", shape)]
        shapes_by_unit = {
            a.unit.lower() if a.unit[1:] else a.unit: s
            for s, a in reversed(amounts.items())
        }
        units = [amounts[shape].unit for shape in shapes_by_unit.values()]
        if any(re.fullmatch(cells.CURRENCY, unit) for unit in units):
            # A currency is often written on only some rows. Another unit changes the scale.
            shapes_by_unit.pop("", None)
        if len(units) > MAX_UNITS or (malformed and self.get_share([*amounts]) < 0.25):
            return
        if malformed or not self.is_mostly_numeric():
            column.ambiguity = f"{self.describe_cell((malformed or others)[0])} is not a number in the format of the other cells"
        elif len(shapes_by_unit) > 1:
            examples = " and ".join(
                map(self.describe_cell, list(shapes_by_unit.values())[:-3:-1])
            )
            column.ambiguity = f"it mixes units or currencies ({examples})"
        elif self.resembles_versions():
            column.ambiguity = "a value such as 1.10 may be a version or a number; for numbers, add --set decimal=."
        else:
            column.error = self.find_decimal_error(amounts)
        if column.ambiguity or column.error:
            column.is_unordered = self.get_share([*amounts, *malformed]) > 0.5
            return
        column.kind, column.expression = "number", self.build_number_expression()
        column.unit, column.null_examples = max(units), others

    def resembles_versions(self) -> bool:
        """Returns whether the column has values like both 1.9 and 1.10, and no name of a quantity."""
        if self.options["decimal"] or QUANTITY_NAME.search(self.name):
            return False
        fraction_lengths = {
            len(shape.partition(".")[2]) for shape in self.amount_shapes
        }
        return (
            all(re.fullmatch(r"[01]1?(\.11?)?", shape) for shape in self.amount_shapes)
            and {1, 2} <= fraction_lengths
            and bool(
                self.staging.select_rows(
                    "1", f"WHERE {self.source} GLOB '*.[1-9]0' LIMIT 1"
                )
            )
        )

    def find_decimal_error(self, amounts: dict[str, cells.Amount]) -> str:
        """Returns an error if a cell such as 1.234 depends on an unknown decimal mark."""
        if len(self.get_decimal_marks()) == 1:
            return ""
        for shape, amount in amounts.items():
            # A comma-separated file uses decimal points, but a price rarely has three decimals.
            is_price = "." in amount.digits and re.fullmatch(
                cells.CURRENCY, amount.unit
            )
            if {*".,"} & {*amount.digits} and (is_price or not self.is_comma_separated):
                return f"{self.describe_cell(shape)} can be read in two ways; add --set decimal=. or --set decimal=,"
        return ""

    def infer_date(self, column: Column) -> None:
        others = [shape for shape in self.shapes if shape not in self.date_shapes]
        if all(map(ISO_DATE.fullmatch, self.date_shapes)) and not others:
            column.kind = "date"
            column.expression = (
                f"CASE WHEN {self.source} GLOB '[0-9]*' THEN {self.source} END"
            )
            return
        time_start = f"instr({self.source} || '  :', ':') - 3"
        rows = self.staging.select_rows(
            f"DISTINCT rtrim(substr({self.source}, 1, {time_start}), ' ,T')",
            "LIMIT 50000",
        )
        values = [value for (value,) in rows if cells.DATE.fullmatch(value.lower())]
        orders = [self.options["dates"]] if self.options["dates"] else ["dmy", "mdy"]
        readings = {
            order: {
                value: date
                for value in values
                if (date := cells.parse_date(value, order))
            }
            for order in orders
        }
        orders.sort(key=lambda order: len(readings[order]))
        best, other = readings[orders[-1]], readings[orders[0]]
        if 2 * len(best.keys() | other.keys()) <= len(values):
            return
        if len(best) == len(other) or other.keys() - best.keys():
            for value in (value for value in best if best[value] != other.get(value)):
                ((line,),) = self.staging.select_rows(
                    "min(line)", f"WHERE instr({self.source}, ?) = 1", value
                )
                column.error = f"line {line}: {value!r} can be read in two ways; add --set dates=dmy or --set dates=mdy"
                return
        column.kind = "date"
        column.expression = f"parse_date({self.source}, '{orders[-1]}')"
        column.null_examples = [value for value in values if value not in best] + others

"""Recognizes numbers and dates in the formats that spreadsheets export.

A cell's *shape* is its text with every digit replaced by 1, except a leading zero.
A column has few distinct shapes, so its type is inferred from those.
"""

from __future__ import annotations

import calendar
import datetime
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

MISSING_VALUES = {
    "",
    "-",
    "\u2013",
    "\u2014",
    "n/a",
    "#n/a",
    "na",
    "nan",
    "null",
    "none",
}
CURRENCY = (
    r"[A-Z]{0,2}[$\u00a3\u00a5\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY|BRL"
    r"|MXN|SEK|NOK|DKK|PLN|CZK|HUF|RUB|TRY|ZAR|NZD|SGD|HKD|AED|kr\.?|Rs\.?|Rp|z\u0142|K\u010d"
)
CURRENCY_CODES = {"$": "USD", "US$": "USD", "\u20ac": "EUR", "\u00a3": "GBP"}
AMOUNT = re.compile(
    rf"([-+(\u2212]? ?({CURRENCY}|%)? ?[-(\u2212]?)"
    r"([0-9.,'\u2019 ]*[0-9](?:[eE][-+]?[0-9]{1,3})?)"
    r"(\)? ?([^\d\s.,:()+-][^\d:()-]{0,11})?[-)]?)"
)
DIGITS_BY_MARK = {
    mark: re.compile(
        rf"(0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}([{group}'\u2019 ]\d\d\d?)*[{group}'\u2019 ]\d{{3}})?"
        rf"([{mark}]\d+)?([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})([-/. ]) ?(\d\d?|[a-z]{3,9})[-/., ]+(\d{1,4})"
    r"(?:[t, ]+(\d\d?):(\d\d)(:\d\d)?(?:\.\d+)? ?([ap]m)?(z|[-+]\d\d:?\d\d)?)?"
)
MONTH_NUMBERS = {
    name.lower(): str(month)
    for names in (calendar.month_abbr, calendar.month_name)
    for month, name in enumerate(names)
}
SHAPE_TABLE = bytes.maketrans(b"\x01023456789", b"0111111111")
IRREGULAR_SPACES = "\t\n\xa0\u2009\u202f\u3000"
FULL_WIDTH = re.compile("[\uff0d\uff0e\uff10-\uff19\uff21-\uff3a\uff41-\uff5a]+")


class Amount(NamedTuple):
    """A number's text, split around its digits. `prefix` and `suffix` include signs."""

    prefix: str
    digits: str
    suffix: str
    unit: str


def to_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def normalize_cells(cells: list[str]) -> list[str]:
    """Returns `cells` with whitespace and Unicode normalized, so equal text compares equal."""
    original = text = "\0".join(["", *cells, ""])
    if not text.isascii():
        text = FULL_WIDTH.sub(
            lambda match: unicodedata.normalize("NFKC", match[0]), text
        )
        text = unicodedata.normalize("NFC", text)
    has_extra_space = " " in text and any(it in text for it in ("  ", " \0", "\0 "))
    if has_extra_space or any(space in text for space in IRREGULAR_SPACES):
        text = " ".join(text.split()).replace(" \0", "\0").replace("\0 ", "\0")
    return cells if text is original else text.split("\0")[1:-1]


def count_shapes(cells: list[str]) -> Counter[bytes]:
    """Returns the number of `cells` of each shape. The keys are UTF-8."""
    text = "\0".join(["", *cells]).encode()
    text = text.replace(b"\x000", b"\0\1").replace(b"-0", b"-\1")
    return Counter(text.translate(SHAPE_TABLE).split(b"\0")[1:])


def parse_amount(cell: str, decimal_mark: str) -> Amount | None:
    """Returns the parts of a number, or None for other text, including codes such as 007."""
    match = AMOUNT.fullmatch(cell)
    if not match or not DIGITS_BY_MARK[decimal_mark].fullmatch(match[3]):
        return None
    prefix, prefix_unit, digits, suffix, suffix_unit = match.groups("")
    if ("(" in prefix) != (")" in suffix):
        return None
    unit = f"{prefix_unit} {suffix_unit}".strip()
    return Amount(prefix, digits, suffix, CURRENCY_CODES.get(unit, unit))


def is_amount(cell: str) -> bool:
    return any(parse_amount(cell, mark) for mark in ".,")


def find_decimal_marks(shapes: Iterable[str]) -> set[str]:
    """Returns each decimal mark that is the only valid one for some shape."""
    marks = set()
    for shape in shapes:
        valid_marks = [mark for mark in ".," if parse_amount(shape, mark)]
        if len(valid_marks) == 1:
            marks.update(valid_marks)
    return marks


@functools.lru_cache(maxsize=20_000)
def parse_date(cell: str, order: str) -> str | None:
    """Returns the date in ISO form, or None. `order`, dmy or mdy, resolves 01/02/2025."""
    match = DATE.fullmatch(cell.lower())
    if not match:
        return None
    day, separator, month, year, hour, minute, second, noon, zone = match.groups("")
    if separator == "." and len(day + month + year) < 6:
        # 1.2.10 is a version.
        return None
    if day.isdigit() and len(day) == 4:
        day, year = year, day
    elif day in MONTH_NUMBERS or (
        order == "mdy" and separator != "." and month.isdigit()
    ):
        day, month = month, day
    if len(year) == 2:
        year = ("20" if year < "69" else "19") + year
    try:
        month_number = int(MONTH_NUMBERS.get(month, month))
        text = datetime.date(int(year), month_number, int(day)).isoformat()
    except ValueError:
        return None
    if hour:
        hours = int(hour) % 12 + 12 * (noon == "pm") if noon else int(hour)
        text += f" {hours:02}:{minute}{second or ':00'}{zone.upper()}"
    return text if len(year) == 4 else None


def format_value(value: object) -> str:
    """Returns `value` for a table or a prompt, without a float's rounding noise."""
    if isinstance(value, float):
        if abs(value) < 1:
            return f"{float(f'{value + 0.0:.6g}'):.15g}"
        decimals = min(6, max(2, 12 - len(f"{abs(value):.0f}")))
        return f"{round(value, decimals):.15g}"
    text = "NULL" if value is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value))
    return text if len(text) <= 200 else text[:200] + "..."

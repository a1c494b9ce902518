"""Finds where SQL treats a text column as a number. SQLite would read '1,200 kg' as 1."""

from __future__ import annotations

import re
from typing import NamedTuple

from cells import to_word_set
from columns import Column

TOKEN = re.compile(r"'[^']*'|--.*|/\*[\s\S]*?\*/|[`\[]?(\w+)[`\]]?|([<>!=]=|<>|\S)")
OPERATORS = set("+-*/%")
ORDER_OPERATORS = {"<", ">", "<=", ">=", "between"}
EQUALITY_OPERATORS = to_word_set("= == != <> in is like glob not isnull notnull when")
NUMERIC_FUNCTIONS = to_word_set(
    "sum avg total round abs floor ceil ceiling pow power sqrt ln log"
)
# The result of these is a valid operand whatever text their argument has.
SAFE_FUNCTIONS = to_word_set(
    "count length instr typeof strftime julianday unixepoch over filter in using"
)
CLAUSES = to_word_set("select from where on group having order limit")


class Token(NamedTuple):
    text: str
    # The index of the enclosing `(`, or -1.
    parent: int
    clause: str
    # The position in the clause's comma-separated list, from 1.
    position: int


def tokenize_sql(sql: str) -> list[Token]:
    """Returns the tokens of `sql`, between two empty ones, without comments and table qualifiers."""
    tokens, scopes = [Token("", -1, "", 0)], [Token("", -1, "", 1)]
    for match in TOKEN.finditer(sql.lower()):
        text = match[1] or match[0]
        if text.startswith(("--", "/*")) or text == "distinct":
            continue
        if tokens[-1].text == "." and not text.isdigit():
            del tokens[-2:]
        if text == ")" and len(scopes) > 1:
            scopes.pop()
        elif text in CLAUSES:
            scopes[-1] = scopes[-1]._replace(clause=text, position=1)
        elif text == ",":
            scopes[-1] = scopes[-1]._replace(position=scopes[-1].position + 1)
        tokens.append(scopes[-1]._replace(text=text))
        if text == "(":
            scopes.append(Token("", len(tokens) - 1, "", 1))
    return [*tokens, tokens[0], tokens[0]]


def is_used_as_number(sql: str, column: Column) -> bool:
    """Returns whether `sql` computes with the text `column` or an alias of it, or relies on an
    order that the column lacks."""
    tokens, names = tokenize_sql(sql), {column.name}
    if column.ambiguity:
        # `WITH t(a, b) AS (...)` may rename the column to any name in the list.
        for name_list in re.findall(r"\(([\w\s,]+)\)\s*as\s*\(", sql.lower()):
            names.update(re.findall(r"\w+", name_list))
    name_count = 0
    # An alias can be used before the subquery that defines it.
    while name_count < len(names):
        name_count = len(names)
        if find_numeric_use(tokens, names, column):
            return True
    return False


def find_numeric_use(tokens: list[Token], names: set[str], column: Column) -> bool:
    """Returns whether one of `names` is used as a number. Adds their aliases to `names`."""
    sort_positions = {
        token.text
        for index, token in enumerate(tokens)
        if token.clause == "order" and tokens[index - 1].text in ("by", ",")
    }
    for index, token in enumerate(tokens):
        if (
            token.text not in names
            or tokens[index - 1].text == "as"
            or tokens[index + 1].text == "("
        ):
            continue
        start = end = index
        while True:
            # tokens[start:end + 1] is an expression whose value is still the column's text.
            current, before, after = (
                tokens[start],
                tokens[start - 1].text,
                tokens[end + 1].text,
            )
            function = tokens[current.parent - 1].text if current.parent > 0 else ""
            is_sorted = current.clause == "order" or (
                current.clause == "select" and str(current.position) in sort_positions
            )
            is_compared = bool({before, after} & ORDER_OPERATORS)
            if {before, after} & OPERATORS:
                return True
            if after in EQUALITY_OPERATORS or before in ("=", "==", "!=", "<>", "like"):
                break
            if column.is_unordered and (
                is_sorted or is_compared or function in ("min", "max")
            ):
                return True
            if current.clause == "select" and (
                after == "as" or tokens[end + 2].text in (",", "from")
            ):
                names.add(
                    tokens[end + 2].text
                    if after == "as"
                    else after
                    if after.isidentifier()
                    else column.name
                )
            if (
                is_compared
                or current.clause
                or current.parent < 0
                or function in SAFE_FUNCTIONS
            ):
                break
            is_cast = (
                function == "cast" and after == "as" and tokens[end + 2].text != "text"
            )
            if function in NUMERIC_FUNCTIONS or (is_cast and not column.has_codes):
                return True
            if is_cast or (
                function in ("substr", "substring", "replace") and not column.ambiguity
            ):
                break
            start = current.parent - (
                function.isidentifier()
                and function not in CLAUSES | {"by", "then", "else", "and", "or"}
            )
            end = next(
                (
                    i
                    for i in range(end, len(tokens))
                    if i > current.parent
                    and tokens[i].parent == tokens[current.parent].parent
                ),
                len(tokens) - 3,
            )
    return False

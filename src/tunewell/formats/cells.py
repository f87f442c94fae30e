"""A value as the text of a table's cell, and back. Whatever is written reads back unchanged, type and all."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any

from tunewell.store.codec import Invalid, compact, require_plain
from tunewell.store.json_text import loads

MOST_NUMBER_LETTERS = 400

_WORDS = {"none": None, "null": None, "true": True, "false": False}
_SPELLINGS = {spelt: value for word, value in _WORDS.items() for spelt in (word, word.title(), word.upper())}
_INTEGER = re.compile(r"[-+]?[0-9]+")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]++[.,]?[0-9]*+|[.,][0-9]++)(?:[eE][-+]?[0-9]+)?")
_ASCII = {0x2212: "-"} | {0xFEE0 + ord(letter): letter for letter in "0123456789+-.,"}  # Full-width forms.
_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?]|#+)")
_GAP = " '_\u00a0\u2009\u202f\u2019"
_GROUPED = re.compile(
    rf"([-+]?[1-9][0-9]{{0,2}}([.,{_GAP}])[0-9]{{3}}(?:\2[0-9]{{3}})*)(?:(?!\2)[.,]([0-9]+))?"
)
# What a spreadsheet would run, or turn into a number or a date, or a reader would take for another type.
_RISKY = re.compile(r"""[-=+@"'\[{(#\s\uff1d]|[-+0-9.,:/eE%\s'_\u2019]*$|.*[^\S ]|.*\s$""", re.DOTALL)
_ACTIVE = re.compile(r"""[-=+@"\s\uff1d]|.*\s$|[0-9]+[eE][0-9]+$|0[0-9]+$|[0-9]{12,}$""", re.DOTALL)


class Ambiguous(Invalid):
    """`1,234` or `1.234`, in a file that does not show whether it is near one or near a thousand."""


def write_value(value: Any) -> str:
    if type(value) is str:
        return (
            json.dumps(value)
            if _RISKY.match(value.translate(_ASCII)) or value in _SPELLINGS or not value.isprintable()
            else value
        )
    if type(value) is float and _GROUPED.fullmatch(text := repr(value)):
        return text + "0"  # So that no reader, and no re-saved copy, takes 1.234 for 1234.
    return compact(value) if isinstance(value, list | dict) else repr(value)


def write_text(text: str) -> str:
    """For a column that only ever holds text."""
    return json.dumps(text) if _ACTIVE.match(text) or not text.isprintable() else text


def read_text(cell: str) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        try:
            return str(json.loads(cell))
        except ValueError:
            pass
    return cell


def read_value(cell: str, decimal_mark: Callable[[str], str]) -> Any:
    """The value of a cell that is not empty. `decimal_mark` is asked only about an ambiguous number."""
    cell = cell.strip()
    if cell in _SPELLINGS:
        return _SPELLINGS[cell]
    if cell[0] in "[{(":
        return _structure(cell)
    number = read_number(cell, decimal_mark)
    return read_text(cell) if number is None else number


def read_number(cell: str, decimal_mark: Callable[[str], str]) -> int | float | None:
    text = cell if cell.isascii() else cell.translate(_ASCII)
    if len(text) > MOST_NUMBER_LETTERS:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if grouped := _GROUPED.fullmatch(text):
        whole, separator, fraction = grouped.groups()
        if separator == "_":
            return None
        sure = fraction or separator in _GAP or whole.count(separator) > 1
        if sure or decimal_mark(text) != separator:
            digits = whole.replace(separator, "")
            return float(f"{digits}.{fraction}") if fraction else int(digits)
    if _DECIMAL.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        return number
    return None


def is_spreadsheet_error(cell: str) -> bool:
    return bool(_ERROR.fullmatch(cell))


def mark_shown_by(cell: str) -> str | None:
    """The decimal mark that this cell proves its file to use, if it proves one."""
    text = cell.strip()
    if grouped := _GROUPED.fullmatch(text):
        whole, _, fraction = grouped.groups()
        return text[len(whole)] if fraction else None
    if _DECIMAL.fullmatch(text):
        return "," if "," in text else "." if "." in text else None
    return None


def _structure(cell: str) -> Any:
    """A list or an object, as JSON or as Python prints it. Anything else in brackets is text."""
    try:
        try:
            value = loads(cell)
        except json.JSONDecodeError:
            import ast

            if len(cell) > 10_000:
                return cell
            value = json.loads(json.dumps(ast.literal_eval(cell)))
    except Invalid as cause:
        raise Invalid(f"a cell {cause}") from None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell
    require_plain("a cell", value)
    return value if isinstance(value, list | dict) else cell

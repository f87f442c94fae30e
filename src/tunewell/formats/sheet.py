"""Rows of a delimited text file as people and spreadsheets really save it."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from tunewell.core.errors import FormatError
from tunewell.formats.cells import (
    MOST_NUMBER_LETTERS,
    Ambiguous,
    is_spreadsheet_error,
    mark_shown_by,
    read_number,
    read_text,
    read_value,
)
from tunewell.formats.input_file import InputFile
from tunewell.store.codec import Invalid
from tunewell.store.limits import MOST_LINE_BYTES

# How many of a row's cells name known columns, or 0 if the row is not the header.
Score = Callable[[list[str]], int]

MOST_CELL_LETTERS = 1 << 22
MOST_COLUMNS = 1 << 14  # As in a spreadsheet.
_MOST_CELLS = 1 << 20  # In a row, where they take up to 20 times the size of their text.
_QUOTED = re.compile(r'"[^"]*"')
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_SAMPLE_ROWS = 1000
_BATCH_LETTERS = 1 << 16
_MOST_SURVEYED = 100_000
_NUMERALS = re.compile(r"[-+]?[0-9]+(?:,[0-9]+)+")
_WHOLE = re.compile(r"[-+]?[0-9]+|[1-9][0-9,]*,0[0-9]{2}(?:,[0-9]{3})*")  # No list holds a number like 024.


class _Survey(NamedTuple):
    mark: str | None  # The decimal mark, if the cells agree on one. The times' word outweighs the rest.
    with_numbers: set[int]  # Columns that have a cell which can only be an integer.
    with_pairs: set[int]  # Columns that have a cell like `64,32`.


def find_header(source: InputFile, score: Score) -> tuple[int, str] | None:
    """The number of lines above the header, and the delimiter."""
    best, found = 0, None
    for above, line in enumerate(itertools.islice(io.StringIO(source.head, newline=""), _MOST_TITLE_LINES)):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            # A title may mention a column, but the header names more of them.
            if (points := score([read_text(cell) for cell in cells])) > best:
                # One column shows no delimiter, and a comma in its cells is then part of a value.
                best, found = points, (above, delimiter if len(cells) > 1 else ";")
    return found


class _Rows:
    """One pass over a file's rows. Quotes can join any number of lines, so a row has a line's limit too."""

    def __init__(self, source: InputFile, above: int, delimiter: str) -> None:
        self._source, self._above, self._delimiter = source, above, delimiter
        self._letters = self._cells = 0  # Those that have been read since a row was last complete.
        batches = self._batches()
        self.close = batches.close  # Or a pass that stops early would keep the whole file in memory.
        lines = itertools.islice(itertools.chain.from_iterable(batches), above, None)
        self._reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    @property
    def line(self) -> int:
        return self._above + self._reader.line_num

    def __iter__(self) -> Iterator[list[str]]:
        for row in self._reader:
            self._letters = self._cells = 0
            yield row

    def _batches(self) -> Generator[list[str], None, None]:
        text, last_line = self._source.lines(), 0
        while batch := text.readlines(_BATCH_LETTERS):
            if self._letters > MOST_LINE_BYTES:
                cause = f"the row is over the limit of {MOST_LINE_BYTES >> 20} MiB. Close its quotes"
                raise self._source.fault(self.line, cause)
            whole, last_line = "".join(batch), last_line + len(batch)
            self._letters += len(whole)
            unquoted = _QUOTED.sub("", whole) if len(whole) > _MOST_CELLS else whole
            self._cells += unquoted.count(self._delimiter)
            if self._cells > _MOST_CELLS:
                cause = f"the row is over the limit of {_MOST_CELLS:,} cells. Split or remove it"
                raise self._source.fault(last_line, cause)
            yield batch


class Sheet:
    """`header`, then `rows()`, each as wide as the header. `line` is where the latest row ended."""

    def __init__(self, source: InputFile, above: int, delimiter: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_LETTERS))
        self._source, self._above, self._delimiter = source, above, delimiter
        self._rows = _Rows(source, above, delimiter)
        try:
            self._header_cells: list[str] = next(iter(self._rows), [])
        except csv.Error as error:
            raise self._malformed(error) from None
        if len(self._header_cells) > MOST_COLUMNS:
            raise self.fault(f"the header is over the limit of {MOST_COLUMNS:,} columns. Remove some")
        self.header = [read_text(cell) for cell in self._header_cells]
        # The columns that may show which decimal mark the file uses.
        self.value_columns: list[int] = []
        self.time_columns: list[int] = []
        self.needed = len(self.header)  # A row may stop short, but not of this many cells.
        self._surveys: dict[int | None, _Survey] = {}

    @property
    def line(self) -> int:
        return self._rows.line

    def fault(self, cause: object, kind: type[FormatError] = FormatError) -> FormatError:
        return self._source.fault(self.line, cause, kind)

    def rows(self) -> Iterator[list[str]]:
        width, first_name = len(self.header), self._header_cells[0]
        try:
            for row in self._rows:
                first = row[0].strip() if len(row) == width else ""
                if (first and first != first_name) or self._mend(row):
                    yield row
        except csv.Error as error:
            raise self._malformed(error) from None

    def column(self, at: int) -> Iterator[str]:
        """All of one column's cells, for a cell whose meaning depends on the others."""
        return (row[at] for row in self._looking_ahead(None) if at < len(row))

    def points_are_decimal(self) -> bool:
        """Whether `float` reads this file's fractions rightly."""
        return (self._survey(_SAMPLE_ROWS).mark or ("." if self._delimiter == "," else None)) == "."

    def time(self, cell: str, column: int) -> int | float | None:
        return read_number(cell.strip(), lambda text: self._decimal_mark(text, column))

    def value(self, cell: str, column: int) -> Any:
        """A cell, not empty, of a column that may hold any value."""
        text = cell.strip()
        if "\0" in text or (is_spreadsheet_error(text) and column in self.value_columns):
            raise Invalid(f"the cell under {self.header[column]} holds {text!r:.40}. Put the value back")
        if "," in text and self._is_pair(text, column):
            return text
        try:
            return read_value(text, lambda number: self._decimal_mark(number, column))
        except Ambiguous:
            if column in self.value_columns:
                raise
            return text  # A remark is no reason to refuse a row.

    def _is_pair(self, text: str, column: int) -> bool:
        """Whether a cell like `64,32` is another tool's list, and no number."""
        survey = self._survey(_SAMPLE_ROWS)
        if survey.mark == "," or not _NUMERALS.fullmatch(text):
            return False
        if mark_shown_by(text) == ",":
            return survey.mark == "." or column not in survey.with_numbers
        return column in survey.with_pairs and column not in survey.with_numbers

    def _decimal_mark(self, text: str, column: int) -> str:
        """For a number like `1,234` or `1.234`."""
        separator = "," if "," in text else "."
        if separator == "." and self.points_are_decimal():
            return "."
        survey = self._survey(_SAMPLE_ROWS)
        if not survey.mark:
            survey = self._survey(None)
        if survey.mark == "," or (survey.mark and (separator == "." or column in self.time_columns)):
            return survey.mark
        # A time is a fraction if it is spelt as such files usually spell one.
        if column in self.time_columns and (separator == "." or self._delimiter == ";"):
            return separator
        # Where a comma is no decimal mark, `64,128` could still be a pair.
        if separator == "," and (survey.mark or self._delimiter == ",") and column in survey.with_numbers:
            return "."
        whole, fraction = text.replace(separator, ""), text.replace(separator, ".")
        pair = f", or [{text}] for a list" if separator == "," and column not in self.time_columns else ""
        raise Ambiguous(
            f"{text!r} under {self.header[column]} could be {whole} or {fraction}. "
            f"Write {whole} or {fraction}0{pair}"
        )

    def _survey(self, most_rows: int | None) -> _Survey:
        if most_rows not in self._surveys:
            cells: dict[int, set[str]] = {column: set() for column in self.value_columns + self.time_columns}
            for row in self._looking_ahead(most_rows):
                for column, seen in cells.items():
                    if column < len(row) and len(seen) < _MOST_SURVEYED:
                        seen.add(row[column].strip()[:MOST_NUMBER_LETTERS])
            in_times, in_values = (
                {mark_shown_by(cell) for column in columns for cell in cells[column]} - {None}
                for columns in (self.time_columns, self.value_columns)
            )
            marks = in_times or in_values - {self._delimiter}
            self._surveys[most_rows] = _Survey(
                marks.pop() if len(marks) == 1 else None,
                {column for column in self.value_columns if any(map(_WHOLE.fullmatch, cells[column]))},
                {column for column in self.value_columns if "," in map(mark_shown_by, cells[column])},
            )
        return self._surveys[most_rows]

    def _looking_ahead(self, most_rows: int | None) -> Iterator[list[str]]:
        rows = _Rows(self._source, self._above, self._delimiter)
        # The reading itself will get to a malformed row, and name its line.
        with contextlib.closing(rows), contextlib.suppress(csv.Error):
            yield from itertools.islice(rows, 1, most_rows)

    def _mend(self, row: list[str]) -> bool:
        """Make an odd row as wide as the header. False if it holds no data."""
        width = len(self.header)
        if not "".join(row).strip() or row == self._header_cells:  # Joined files repeat their header.
            return False
        if row[0].startswith(("#", "```")) and len(row) < width:
            return False
        if "".join(row[width:]).strip():
            cause = (
                f"has {len(row)} cells, and the header {width}. "
                f"Put quotes round a cell that holds {self._delimiter!r}"
            )
        elif len(row) < self.needed or (len(row) < width and self._source.unended_line == self.line):
            cause = (
                f"has {len(row)} of the header's {width} cells. Complete the row, "
                "or restore a file that is cut short"
            )
        else:
            row[:] = (row + [""] * width)[:width]
            return True
        self._source.report(self.fault(cause))
        return False

    def _malformed(self, error: csv.Error) -> FormatError:
        if "field limit" in str(error):
            return self.fault(
                f"a cell is over the limit of {MOST_CELL_LETTERS:,} letters. Shorten it, or close its quotes"
            )
        return self.fault(
            f"cannot be split into cells ({error}). Close its quotes, or restore a file that is cut short"
        )


def folded(name: str) -> str:
    """A column's name without its case, spacing and punctuation: `Time (ms)` is `time_ms`."""
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


def require_distinct(names: list[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Invalid(f"two columns give {what} {repeated[0]!r}. Remove or rename one")

"""A table's `taken` column, which a spreadsheet rewrites in its own locale."""

from __future__ import annotations

import json

from tunewell.core.state import lazy
from tunewell.formats.cells import read_text
from tunewell.formats.dates import OURS, read_date, shows_day_first
from tunewell.formats.input_file import InputFile, LeftOut
from tunewell.formats.sheet import Sheet, folded
from tunewell.formats.table_columns import Columns
from tunewell.store.codec import Invalid, text_of
from tunewell.store.identity import MOST_MEMO_KEYS

_LIKELY_NAMES = frozenset({"date", "datetime", "date_time", "timestamp"})


def write_taken(taken: str) -> str:
    """Any other text goes in quotes, so that it reads back unchanged."""
    return taken if not taken or OURS.fullmatch(taken) else json.dumps(taken)


class Dates:
    """A cell that is no date costs only its row's date, so it is kept as text, with one warning."""

    def __init__(self, source: InputFile, sheet: Sheet, columns: Columns) -> None:
        self._source, self._sheet, self._column = source, sheet, columns.fields.get("taken")
        self._known: dict[str, str] = {}
        self._has_warned = False
        for name in columns.groups["notes"] if self._column is None else ():
            if folded(name) in _LIKELY_NAMES:
                source.remark(f"{source.path}: the column {name} is a note. To date the rows, name it taken.")

    def of(self, cell: str) -> str:
        if (taken := self._known.get(cell)) is None:
            if len(self._known) > MOST_MEMO_KEYS:
                self._known.clear()
            taken = self._known[cell] = self._read(cell.strip())
        return taken

    def _read(self, cell: str) -> str:
        if not cell or OURS.fullmatch(cell):
            return cell
        if not cell.startswith('"'):
            try:
                return read_date(cell, None if cell[:4].isdigit() else self._is_day_first)
            except Invalid as cause:
                self._warn(cause)
        return text_of("taken", read_text(cell))

    def _warn(self, cause: Invalid) -> None:
        if not self._has_warned:
            self._has_warned = True
            advice = "Such rows count as undated, and never grow old. Write dates as 2026-01-31 09:30"
            self._source.report(self._sheet.fault(f"under taken, {cause}. {advice}", LeftOut))

    @lazy
    def _is_day_first(self) -> bool | None:
        assert self._column is not None
        orders = set(map(shows_day_first, self._sheet.column(self._column))) - {None}
        return orders.pop() if len(orders) == 1 else None

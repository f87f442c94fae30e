"""Writes the table format. A column is there only if some row needs it."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from tunewell.core.errors import Error
from tunewell.core.records import NOTHING, Measurement, StoredDecision, canonical
from tunewell.formats.cells import write_text, write_value
from tunewell.formats.sheet import MOST_CELL_LETTERS, MOST_COLUMNS
from tunewell.formats.table import Fastest
from tunewell.formats.table_columns import BUILD_COLUMNS, GROUPS, column_name
from tunewell.formats.table_dates import write_taken
from tunewell.store.codec import NO_BUILD, Record, compact
from tunewell.store.identity import PerObject
from tunewell.store.limits import MOST_LINE_BYTES
from tunewell.store.whole_file import MOST_BYTES, too_large


def write(records: Iterable[Record], file: IO[bytes]) -> None:
    rows: list[Measurement] = []
    decisions: list[StoredDecision] = []
    problems: dict[str, Any] = {}
    one_object = PerObject(lambda problem: problems.setdefault(canonical(problem), problem))
    for record in records:
        if (problem := one_object(record.problem)) is not record.problem:
            record = record._replace(problem=problem)
        (rows if isinstance(record, Measurement) else decisions).append(record)  # type: ignore[arg-type]
    marks = None if _are_implied(rows, decisions) else _marks(rows, decisions)
    text = io.TextIOWrapper(file, "utf-8", newline="")
    # `writerow` returns the row's letters, and UTF-8 takes up to four bytes for one.
    write_row = csv.writer(text, lineterminator="\n").writerow
    for cells in _lines(rows, marks):
        letters = write_row(cells)
        if len(cells) > MOST_COLUMNS or (4 * letters > MOST_LINE_BYTES and _is_too_long(cells)):
            raise Error(
                f"A table's row is limited to {MOST_COLUMNS:,} columns and {MOST_LINE_BYTES >> 20} MiB, "
                "which these records exceed. Write a .db or .json file."
            )
    text.detach()
    if file.tell() > MOST_BYTES:
        raise Error(too_large("The table"))


def _is_too_long(cells: list[Any]) -> bool:
    csv.writer(line := io.StringIO()).writerow(cells)
    return len(line.getvalue().encode()) > MOST_LINE_BYTES


def _are_implied(rows: list[Measurement], decisions: list[StoredDecision]) -> bool:
    """Whether a plain table of these rows would read back with just these decisions."""
    if not any(row.config for row in rows):
        return False
    fastest = Fastest()
    if any(row.status == "ok" and row.time_ms is None for row in fastest.watch(iter(rows))):
        return False
    spelt = PerObject(canonical)

    def essence(each: StoredDecision) -> tuple[object, ...]:
        return *each[:4], id(each.problem), spelt(each.config), *each[6:9], bool(each.notes)

    return set(map(essence, fastest.decisions())) == set(map(essence, decisions))


def _marks(rows: list[Measurement], decisions: list[StoredDecision]) -> dict[int, str]:
    """The decision cell of each winner's row. A decision with no measurement gets a row that says so."""
    spelt = PerObject(compact)

    def key(each: Record) -> tuple[object, ...]:
        return each.kernel, each.device, each.build, id(each.problem), spelt(each.config)

    candidates: dict[tuple[object, ...], list[int]] = {key(decision): [] for decision in decisions}
    for number, row in enumerate(rows):
        if row.status == "ok" and (numbers := candidates.get(key(row))) is not None:
            numbers.append(number)
    marks: dict[int, list[dict[str, Any]]] = {}
    for decision in decisions:
        mark: dict[str, Any] = {"space": decision.space}
        if numbers := candidates[key(decision)]:
            number = max(
                numbers, key=lambda at: (rows[at].run == decision.run, rows[at].time_ms == decision.time_ms)
            )
        else:
            number, mark["measured"] = len(rows), False
            fields = *decision[:3], decision.problem, decision.config, "ok", decision.time_ms, None, NOTHING
            rows.append(Measurement(*fields, decision.run, decision.taken))
        for name in "time_ms", "run", "taken":
            if getattr(decision, name) != getattr(rows[number], name):
                mark[name] = getattr(decision, name)
        if decision.notes:
            mark["notes"] = decision.notes
        marks.setdefault(number, []).append(mark)
    return {number: _fitting(compact(own if len(own) > 1 else own[0])) for number, own in marks.items()}


def _lines(rows: list[Measurement], marks: dict[int, str] | None) -> Iterator[list[Any]]:
    problem, config, arguments, notes = (_Cells(group, rows) for group in GROUPS)
    has_kernel = any(row.kernel for row in rows)
    has_provenance = any(
        row.build != NO_BUILD or row.spread_ms is not None or row.run or row.taken for row in rows
    )
    header = [*["kernel"] * has_kernel, "device", *problem.header, *config.header, "time_ms", "status"]
    header += ["spread_ms", *BUILD_COLUMNS, "run", "taken"] * has_provenance
    yield [*header, *arguments.header, *notes.header, *["decision"] * (marks is not None)]
    text = PerObject(lambda each: _fitting(write_text(each)))
    taken = PerObject(lambda each: _fitting(write_taken(each)))
    for number, row in enumerate(rows):
        cells: list[Any] = [text(row.kernel)] if has_kernel else []
        cells += [text(row.device), *problem.of(row.problem), *config.of(row.config), row.time_ms, row.status]
        if has_provenance:
            cells += [row.spread_ms, *map(text, row.build), text(row.run), taken(row.taken)]
        if arguments.header or notes.header:
            cells += arguments.of(row.arguments) + notes.of(row.notes)
        if marks is not None:
            cells.append(marks.get(number))
        yield cells


class _Cells:
    """One group's columns: every name that any row has, in the order in which they first appear."""

    def __init__(self, group: str, rows: list[Measurement]) -> None:
        at = Measurement._fields.index(group)
        different: dict[int, Any] = {id(row[at]): row[at] for row in rows}
        self._names = list({name: None for values in different.values() for name in values})
        self.header = [column_name(group, name) for name in self._names]
        self._spell = PerObject(lambda value: _fitting(write_value(value)))
        self.of = PerObject(self._cells)

    def _cells(self, values: Mapping[str, Any]) -> list[str]:
        return [self._spell(values[name]) if name in values else "" for name in self._names]


def _fitting(cell: str) -> str:
    if len(cell) > MOST_CELL_LETTERS:
        raise Error(
            f"A value of {len(cell):,} letters is too long for a table's cell. Write a .db or .json file."
        )
    return cell

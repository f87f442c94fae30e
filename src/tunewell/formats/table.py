"""Reads the table format: a row for each measurement."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

from tunewell.core.records import NOTHING, Build, Config, Measurement, StoredDecision, canonical, describe
from tunewell.formats.cells import read_text
from tunewell.formats.input_file import InputFile, LeftOut
from tunewell.formats.sheet import Sheet, find_header, folded
from tunewell.formats.table_columns import BUILD_COLUMNS, Columns, header_score, is_recased
from tunewell.formats.table_dates import Dates
from tunewell.store.codec import NO_BUILD, Invalid, Record, decision_of, spread_of, status_of, text_of
from tunewell.store.identity import MOST_MEMO_KEYS, Memo, natural_order
from tunewell.store.json_text import loads

_NO_TIME = frozenset({"", "-", "na", "n/a", "#n/a", "none", "null", "\u2013", "\u2014"})
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE)
_SUMMARIES = frozenset({"Total", "TOTAL", "Grand Total", "Average", "Mean"})
_SIGNS = ("time", "config", "problem", "device", "kernel", "status", "decision")


def detect(source: InputFile) -> bool:
    # Splitting lines in every way is slow for a file that cannot have a header.
    head = source.head.lower()
    return any(word in head for word in _SIGNS) and find_header(source, header_score) is not None


def has_lost_case(source: InputFile) -> bool:
    found = find_header(source, header_score)
    head = InputFile(source.path, source.head.encode())  # So that a large file is not decompressed for this.
    return found is not None and is_recased(Sheet(head, *found).header)


def read(source: InputFile) -> Iterator[Record]:
    """The measurements in the file's order, then the decisions."""
    found = find_header(source, header_score)
    assert found is not None
    sheet = Sheet(source, *found)
    try:
        columns = Columns(sheet.header, source.names)
    except Invalid as cause:
        raise sheet.fault(cause) from None
    return _Reader(source, sheet, columns).records()


class Fastest:
    """The decisions of a plain table: each problem's fastest `ok` row. Equal problems must be one object."""

    def __init__(self) -> None:
        self._best: dict[tuple[str, str], dict[int, Any]] = {}

    def watch(self, measurements: Iterator[Measurement]) -> Iterator[Measurement]:
        kernel = device = None
        for each in measurements:
            yield each
            if each.status == "ok" and (time_ms := each.time_ms) is not None:
                if each.device != device or each.kernel != kernel:
                    kernel, device = each.kernel, each.device
                    owned = self._best.setdefault((kernel, device), {})
                best = owned.get(id(each.problem))
                if best is None or time_ms < best[0] or (time_ms == best[0] and _wins_tie(each, *best[2:])):
                    owned[id(each.problem)] = time_ms, each.problem, each.config, each.taken

    def decisions(self) -> Iterator[StoredDecision]:
        for (kernel, device), owned in self._best.items():
            for time_ms, problem, config, taken in owned.values():
                yield StoredDecision(kernel, device, NO_BUILD, "", problem, config, time_ms, taken=taken)


def _wins_tie(row: Measurement, config: Config, taken: str) -> bool:
    """The smaller config, and of its rows the latest, so that the order of the rows does not matter."""
    return (natural_order(row.config), taken) < (natural_order(config), row.taken)


class _Group:
    """The cells of one group of columns as a dict, which rows with the same cells share."""

    def __init__(self, sheet: Sheet, columns: dict[str, int], *, lasting: bool = False) -> None:
        self._lasting = lasting
        self._columns = [
            (name, at, Memo(partial(_cell, sheet, at), bounded=True)) for name, at in columns.items()
        ]
        at = list(columns.values())
        self._cells = (
            itemgetter(*at) if len(at) > 1 else itemgetter(slice(at[0], at[0] + 1) if at else slice(0))
        )
        self._known: dict[str, dict[str, Any]] = {}

    def of(self, row: list[str]) -> dict[str, Any]:
        key = "\0".join(self._cells(row))
        values = self._known.get(key)
        if values is None:
            values, spelling = self._parse(row)
            if self._lasting:
                values = self._known.setdefault(spelling, values)  # 2, 2.0 and " 2" are one problem.
            elif len(self._known) > MOST_MEMO_KEYS:
                self._known.clear()
            self._known[key] = values
        return values

    def _parse(self, row: list[str]) -> tuple[dict[str, Any], str]:
        """The values, and for a lasting group a key that all rows with equal values share."""
        values, spellings = {}, []
        for name, at, cells in self._columns:
            value, spelling = cells[row[at]]
            spellings.append(spelling)
            if spelling:
                values[name] = value
        return values, "\1" + "\0".join(spellings) if self._lasting else ""


def _cell(sheet: Sheet, at: int, cell: str) -> tuple[Any, str]:
    """A value and its canonical text. That is empty for an empty cell, which gives no value."""
    return (value := sheet.value(cell, at), canonical(value)) if cell.strip() else (None, "")


class _Reader:
    def __init__(self, source: InputFile, sheet: Sheet, columns: Columns) -> None:
        self._source, self._sheet, self._fields = source, sheet, columns.fields
        groups = columns.groups
        self._problem = _Group(sheet, groups["problem"], lasting=True)
        self._config = _Group(sheet, groups["config"])
        self._arguments = _Group(sheet, groups["arguments"]) if groups["arguments"] else None
        self._notes = _Group(sheet, groups["notes"]) if groups["notes"] else None
        self._unnamed = [at for at in columns.unnamed if at]  # A first one is the index that pandas writes.
        texts = self._texts = Memo(lambda cell: text_of("a cell", read_text(cell)), bounded=True)
        self._dates = Dates(source, sheet, columns)
        self._builds = Memo(lambda cells: Build(*(texts[cell] for cell in cells)))
        self._decided: dict[object, tuple[int, StoredDecision]] = {}
        sheet.value_columns = [*groups["problem"].values(), *groups["config"].values()]
        sheet.time_columns = [self._fields[name] for name in ("time_ms", "spread_ms") if name in self._fields]
        sheet.needed = 1 + max(
            [*sheet.value_columns, *(self._fields.get(name, 0) for name in ("device", "status"))]
        )

    def records(self) -> Iterator[Record]:
        if "decision" in self._fields:
            yield from self._measurements()
            yield from (decision for _, decision in self._decided.values())
        else:
            fastest = Fastest()
            yield from fastest.watch(self._measurements())
            yield from fastest.decisions()

    def _measurements(self) -> Iterator[Measurement]:
        sheet, fields, texts = self._sheet, self._fields, self._texts
        kernel_at, device_at, status_at = fields.get("kernel"), fields.get("device"), fields.get("status")
        time_at, decision_at = fields["time_ms"], fields.get("decision")
        problem_of, config_of, new, infinity = self._problem.of, self._config.of, tuple.__new__, math.inf
        quick_times = sheet.points_are_decimal()
        has_provenance = bool(
            self._arguments
            or self._notes
            or self._unnamed
            or fields.keys() & {"spread_ms", "run", "taken", *BUILD_COLUMNS}
        )
        statuses = Memo(lambda cell: status_of(folded(cell) or "ok"), bounded=True)
        kernel = device = ""
        build, rest = NO_BUILD, (None, NOTHING, "", "", NOTHING)
        for row in sheet.rows():
            try:
                if kernel_at is not None:
                    kernel = texts[row[kernel_at]]
                if device_at is not None:
                    device = texts[row[device_at]]
                if not device and row[0] in _SUMMARIES and decision_at is None:
                    raise _Unusable("this row sums up the others, so it is left out. Remove it")
                status = "ok" if status_at is None else statuses[row[status_at]]
                time_ms: float | None
                try:
                    time_ms = float(row[time_at]) if quick_times else 0.0
                except ValueError:
                    time_ms = 0.0
                if not 0 < time_ms < infinity:
                    time_ms = self._time(row[time_at], status, may_lack=decision_at is not None)
                if has_provenance:
                    build, rest = self._provenance(row)
                head = kernel, device, build, problem_of(row), config_of(row), status, time_ms
                each = new(Measurement, head + rest)
                if (
                    decision_at is not None
                    and row[decision_at].strip()
                    and not self._decide(each, row[decision_at])
                ):
                    continue
            except _Unusable as cause:
                self._source.report(sheet.fault(cause, LeftOut))
            except Invalid as cause:
                self._source.report(sheet.fault(cause))
            else:
                yield each

    def _number(self, cell: str, name: str) -> float | None:
        text = cell.strip()
        if folded(text) == "ms":
            raise _Unusable("this row gives units, so it is left out. Remove it")
        text = text.removesuffix("ms").strip()
        if text.casefold() in _NO_TIME:
            return None
        if _NOT_FINITE.fullmatch(text):
            return float(text)
        number = self._sheet.time(text, self._fields[name])
        if number is None or abs(number) > 1e300:
            raise Invalid(f"{name} must be a number of milliseconds, not {cell!r:.40}. Correct that cell")
        return float(number)

    def _time(self, cell: str, status: str, *, may_lack: bool) -> float | None:
        time_ms = self._number(cell, "time_ms")
        if time_ms is not None and 0 < time_ms < math.inf:
            return time_ms
        if status != "ok" or (may_lack and time_ms is None):
            return None
        cause = "is empty" if time_ms is None else f"is {cell.strip()}"
        raise _Unusable(
            f"time_ms {cause}, so the row is left out. Give it a time above zero, or a status such as crash"
        )

    def _provenance(
        self, row: list[str]
    ) -> tuple[Build, tuple[Any, Mapping[str, Any], str, str, Mapping[str, Any]]]:
        for at in self._unnamed:
            if row[at].strip():
                raise Invalid(f"column {at + 1} holds {row[at]!r:.40} but has no name. Name it in the header")
        spread, run, taken, *digests = [
            row[self._fields[name]] if name in self._fields else ""
            for name in ("spread_ms", "run", "taken", *BUILD_COLUMNS)
        ]
        return self._builds[tuple(digests)], (
            spread_of(self._number(spread, "spread_ms")) if spread else None,
            (self._arguments and self._arguments.of(row)) or NOTHING,
            self._texts[run],
            self._dates.of(taken),
            (self._notes and self._notes.of(row)) or NOTHING,
        )

    def _decide(self, row: Measurement, cell: str) -> bool:
        """Take the decisions that a cell marks. False if the row is there only to carry them."""
        try:
            marks = loads(cell)
        except Invalid as cause:
            raise Invalid(f"the decision cell {cause}. Correct it") from None
        except ValueError:
            marks = None
        marks = marks if type(marks) is list else [marks]
        if not marks or any(type(mark) is not dict or not _MARK_FIELDS.issuperset(mark) for mark in marks):
            raise Invalid(
                f'decision must be empty or like {{"space": ""}}, not {cell!r:.40}. Correct that cell'
            )
        measured = all([mark.pop("measured", True) for mark in marks])  # noqa: C419
        shared: dict[str, Any] = {
            "kernel": row.kernel,
            "device": row.device,
            "problem": row.problem,
            "config": row.config,
        }
        shared |= {"build": row.build._asdict(), "time_ms": row.time_ms, "run": row.run, "taken": row.taken}
        for mark in marks:
            decision = decision_of(shared | mark)
            key = *decision[:4], id(decision.problem)
            line, earlier = self._decided.setdefault(key, (self._sheet.line, decision))
            if earlier is not decision and canonical(earlier.config) != canonical(decision.config):
                raise Invalid(
                    f"it decides on {describe(decision.config)}, "
                    f"but line {line} on {describe(earlier.config)}. "
                    "Clear one of the two decision cells"
                )
        return measured


_MARK_FIELDS = frozenset({"space", "time_ms", "run", "taken", "notes", "measured"})


class _Unusable(Invalid):
    """A row that can be read, but may not be kept."""

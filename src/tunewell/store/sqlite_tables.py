"""The tables of a SQLite database, their checksums, and how records become their rows.

Problems and documents are kept once each, under a digest. SQLite keeps no checksum of what a row holds, so
each record has one. It covers the record's own columns and the digests of the rows that it points to, not
their ids, so it also fails where an id has come to mean another row.
"""

from __future__ import annotations

import sqlite3
import struct
from collections.abc import Iterable
from typing import Any
from zlib import crc32

from tunewell.core.records import Measurement, digest
from tunewell.store.codec import Record, compact
from tunewell.store.identity import PerObject, quick_canonical, sorted_text
from tunewell.store.sqlite_file import APPLICATION_ID, VERSION

_pack = struct.Struct("<I16s16sdd").pack

CHECKSUM_COLUMN = "checksum INTEGER NOT NULL DEFAULT 0"  # SQLite adds a column only if it has a default.

# AUTOINCREMENT: a reader between two batches must never meet a pruned id that was given out again.
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE problems (
    id INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB NOT NULL UNIQUE, json TEXT NOT NULL);
CREATE TABLE documents (
    id INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB NOT NULL UNIQUE, json TEXT NOT NULL);
CREATE TABLE cases (
    id INTEGER PRIMARY KEY AUTOINCREMENT, kernel TEXT NOT NULL, device TEXT NOT NULL,
    problem_id INTEGER NOT NULL REFERENCES problems, UNIQUE (problem_id, kernel, device));
CREATE INDEX cases_by_kernel ON cases (kernel);
CREATE TABLE decisions (
    case_id INTEGER NOT NULL REFERENCES cases, source TEXT NOT NULL, target TEXT NOT NULL,
    toolchain TEXT NOT NULL, space TEXT NOT NULL, config_id INTEGER NOT NULL REFERENCES documents,
    time_ms REAL, run TEXT NOT NULL, taken TEXT NOT NULL, notes TEXT, {CHECKSUM_COLUMN},
    UNIQUE (case_id, source, target, toolchain, space));
CREATE TABLE measurements (
    case_id INTEGER NOT NULL REFERENCES cases, config_id INTEGER NOT NULL REFERENCES documents,
    context_id INTEGER NOT NULL REFERENCES documents, status TEXT NOT NULL, time_ms REAL, spread_ms REAL,
    taken TEXT NOT NULL, {CHECKSUM_COLUMN});
CREATE UNIQUE INDEX measurements_once ON measurements (
    case_id, config_id, context_id, status, ifnull(time_ms, 0), ifnull(spread_ms, -1), taken);
"""

_VALUES_AT_ONCE = 50_000
_MOST_REMEMBERED = 250_000
_VALUES_IN_A_STATEMENT = 900  # The oldest SQLite allows 999.
_NULL = -1  # Python takes several times as long to pass None as a number.

_Entry = tuple[int, bytes]  # The id and the digest of a problem or a document.


def problem_digest(problem: object) -> bytes:
    return bytes.fromhex(digest(quick_canonical(problem)))


def document_digest(document: object) -> bytes:
    return bytes.fromhex(digest(sorted_text(document)))


def case_checksum(kernel: str, device: str, problem: bytes) -> int:
    return crc32(f"{kernel}\0{device}".encode(), crc32(problem))


def record_checksum(
    case: int, config: bytes, context: bytes, time_ms: float | None, spread_ms: float | None, texts: str
) -> int:
    """`texts` are the row's text columns, with a NUL between them. A decision has no context or spread."""
    # Adding zero turns -0.0 into 0.0, as SQLite does.
    spread = -1.0 if spread_ms is None else spread_ms + 0.0
    return crc32(texts.encode(), crc32(_pack(case, config, context, time_ms or -1.0, spread)))


def insert(connection: sqlite3.Connection, records: Iterable[Record]) -> None:
    """Within a write transaction. A record that is there already, or whose key is, is passed over."""
    problems, documents = _Shared(connection, "problems"), _Shared(connection, "documents")
    cases = _Cases(connection)
    measurements = _Pending(connection, "measurements", "?,?,?,?,nullif(?,-1),nullif(?,-1),?,?")
    decisions = _Pending(connection, "decisions", "?,?,?,?,?,?,nullif(?,-1),?,?,nullif(?,''),?")
    tables = problems, documents, cases, measurements, decisions
    problem_of = PerObject(lambda problem: problems.entry(problem_digest(problem), problem))

    def document(value: object) -> _Entry:
        return documents.entry(document_digest(value), value)

    config_of, text_of = PerObject(document), PerObject(sorted_text)
    contexts: dict[object, _Entry] = {}
    measured, decided = measurements.values, decisions.values
    kernel = device = problem = build = arguments = run = notes = None
    case = case_sum = context = 0
    context_digest = b""
    each: Any
    for each in records:
        # Neighbours mostly share their case and their context, which saves looking them up.
        if each.problem is not problem or each.device != device or each.kernel != kernel:
            kernel, device, problem = each.kernel, each.device, each.problem
            problem_id, digest = problem_of(problem)
            case, case_sum = cases.id_of(kernel, device, problem_id), case_checksum(kernel, device, digest)
            if len(measured) + len(decided) > _VALUES_AT_ONCE:
                for table in tables:
                    table.flush()
                contexts.clear()
        (config, config_digest), time_ms = config_of(each.config), each.time_ms
        if type(each) is Measurement:
            if (
                each.notes is not notes
                or each.arguments is not arguments
                or each.run != run
                or each.build != build
            ):
                build, arguments, run, notes = each.build, each.arguments, each.run, each.notes
                if (key := (build, run, text_of(arguments), text_of(notes))) not in contexts:
                    fields = {"build": build._asdict(), "arguments": arguments, "run": run, "notes": notes}
                    contexts[key] = document(fields)
                context, context_digest = contexts[key]
            status, spread, taken = each.status, each.spread_ms, each.taken
            measured += (
                case,
                config,
                context,
                status,
                time_ms or _NULL,
                _NULL if spread is None else spread,
                taken,
                record_checksum(
                    case_sum, config_digest, context_digest, time_ms, spread, f"{status}\0{taken}"
                ),
            )
        else:
            before = *each.build, each.space
            after = each.run, each.taken, compact(each.notes) if each.notes else ""
            checksum = record_checksum(case_sum, config_digest, b"", time_ms, None, "\0".join(before + after))
            decided += case, *before, config, time_ms or _NULL, *after, checksum
    for table in tables:
        table.flush()


class _Pending:
    """Rows that wait as one flat list, since a statement for many is far quicker than one for each."""

    def __init__(self, connection: sqlite3.Connection, table: str, row: str) -> None:
        self.values: list[object] = []
        self._connection, self._table, self._row = connection, table, f"({row})"

    def flush(self) -> None:
        width = self._row.count("?")
        step = _VALUES_IN_A_STATEMENT // width * width
        for start in range(0, len(self.values), step):
            values = self.values[start : start + step]
            rows = ",".join([self._row] * (len(values) // width))
            self._connection.execute(f"INSERT OR IGNORE INTO {self._table} VALUES {rows}", values)
        self.values.clear()


class _Numbered(_Pending):
    """Rows that others point to. Their ids are given out here, so that they too can wait."""

    def __init__(self, connection: sqlite3.Connection, table: str, row: str, condition: str) -> None:
        super().__init__(connection, table, row)
        self._find = f"SELECT id FROM {table} WHERE {condition}"
        last = connection.execute("SELECT seq FROM sqlite_sequence WHERE name = ?", (table,)).fetchall()
        self._last = int(last[0][0]) if last else 0
        self._remembers_all = not last

    def _stored(self, *key: object) -> int | None:
        if self._remembers_all or not (found := self._connection.execute(self._find, key).fetchall()):
            return None
        return int(found[0][0])

    def _new(self, *columns: object) -> int:
        self._last += 1
        self.values += self._last, *columns
        return self._last


class _Shared(_Numbered):
    def __init__(self, connection: sqlite3.Connection, table: str) -> None:
        super().__init__(connection, table, "?,?,?", "digest = ?")
        self._known: dict[bytes, int] = {}

    def entry(self, digest: bytes, value: object) -> _Entry:
        if digest not in self._known:
            if len(self._known) == _MOST_REMEMBERED:
                self.flush()
                self._known.clear()
                self._remembers_all = False
            self._known[digest] = self._stored(digest) or self._new(digest, compact(value))
        return self._known[digest], digest


class _Cases(_Numbered):
    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(connection, "cases", "?,?,?,?", "kernel = ? AND device = ? AND problem_id = ?")
        self._known: dict[tuple[str, str], dict[int, int]] = {}

    def id_of(self, kernel: str, device: str, problem_id: int) -> int:
        known = self._known.get((kernel, device)) or self._known.setdefault((kernel, device), {})
        if problem_id not in known:
            key = kernel, device, problem_id
            known[problem_id] = self._stored(*key) or self._new(*key)
        return known[problem_id]

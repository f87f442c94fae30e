"""The rows of a SQLite database as records, each checked against its checksum."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tunewell.core.errors import FormatError
from tunewell.core.records import NOTHING, Build, Measurement, Problem, StoredDecision
from tunewell.store.codec import (
    Invalid,
    TooDeep,
    build_of,
    mapping_of,
    spread_of,
    status_of,
    text_of,
    time_of,
)
from tunewell.store.sqlite_file import version_of
from tunewell.store.sqlite_tables import case_checksum, document_digest, problem_digest, record_checksum

Row = tuple[int, Any, int]  # The row's id, its record, and the checksum of what it holds.
_Case = tuple[str, str, Problem, int]  # The kernel, the device, the problem, and their checksum.
_Batch = tuple[dict[int, _Case], list[Row]]

_CASES_AT_ONCE = 900  # No lock is held between batches, so a slow reader never holds up a writer.
_MOST_DOCUMENTS = 250_000

_COLUMNS = {
    "decisions": "rowid, case_id, source, target, toolchain, space, config_id, time_ms, run, taken, notes",
    "measurements": "rowid, case_id, config_id, context_id, status, time_ms, spread_ms, taken",
}


class Cursor:
    """Walks one table's matching rows, a batch of cases at a time."""

    def __init__(
        self,
        path: Path,
        table: str,
        kernel: str | None = None,
        device: str | None = None,
        problem: Problem | None = None,
    ) -> None:
        self._path, self._table = path, table
        wanted = {
            "kernel": kernel,
            "device": device,
            "digest": None if problem is None else problem_digest(problem),
        }
        self._wanted = {name: value for name, value in wanted.items() if value is not None}
        self._after = 0
        self._problems: dict[int, tuple[Problem, bytes]] = {}
        self._documents: dict[int, tuple[dict[str, Any], bytes]] = {}
        self._contexts: dict[int, tuple[Build, Any, str, Any, bytes]] = {}

    def batches(self, run: Callable[[Callable[[sqlite3.Connection], _Batch]], _Batch]) -> Iterator[list[Row]]:
        """`run` calls its argument in a transaction. It may call it again, which gives the same batch."""
        while True:
            cases, rows = run(self._batch)
            yield rows
            if len(cases) < _CASES_AT_ONCE:
                return
            self._after = max(cases)

    def _batch(self, connection: sqlite3.Connection) -> _Batch:
        if len(self._problems) + len(self._documents) > _MOST_DOCUMENTS:
            for known in self._problems, self._documents, self._contexts:
                known.clear()
        is_summed = version_of(connection, self._path) > 1
        cases, batch = self._next_cases(connection), []
        decode = self._decision if self._table == "decisions" else self._measurement
        for row in connection.execute(
            f"SELECT {_COLUMNS[self._table]}{', checksum' * is_summed} FROM {self._table} "
            f"WHERE case_id IN ({','.join(map(str, cases))}) ORDER BY case_id, rowid"
        ).fetchall():
            try:
                if row[1] not in cases:
                    raise Invalid("its case_id differs from its index, so the file is damaged")
                batch.append(found := decode(connection, cases[row[1]], row))
                if is_summed and found[2] != row[-1]:
                    raise Invalid("it does not match its checksum, so the file is damaged or was edited")
            except Invalid as cause:
                raise self._fault(self._table, row[0], cause) from None
        return cases, batch

    def _next_cases(self, connection: sqlite3.Connection) -> dict[int, _Case]:
        conditions = "".join(f" AND {name} = :{name}" for name in self._wanted)
        # CROSS JOIN fixes which table leads: the one that the look-up narrows most.
        tables = "problems CROSS JOIN cases" if "digest" in self._wanted else "cases CROSS JOIN problems"
        found = connection.execute(
            f"SELECT cases.id, kernel, device, problems.id, json, digest FROM {tables} "
            f"ON problems.id = problem_id WHERE cases.id > {self._after}{conditions} "
            f"ORDER BY cases.id LIMIT {_CASES_AT_ONCE}",
            self._wanted,
        ).fetchall()
        cases = {}
        for number, kernel, device, problem_id, text, stored in found:
            try:
                if problem_id not in self._problems:
                    problem = _mapping("its problem", text)
                    _require_digest("problem", problem_digest(problem), stored)
                    self._problems[problem_id] = problem, stored
                problem, digest = self._problems[problem_id]
                names = text_of("kernel", kernel), text_of("device", device)
                key = {"kernel": kernel, "device": device, "digest": digest}
                if key | self._wanted != key or type(number) is not int or number <= self._after:
                    raise Invalid("it is not the row that was asked for, so the file is damaged")
            except Invalid as cause:
                raise self._fault("cases", number, cause) from None
            cases[number] = *names, problem, case_checksum(*names, digest)
        return cases

    def _fault(self, table: str, row: int, cause: Invalid) -> FormatError:
        return FormatError(
            f"{self._path}: {table}, row {row}: {cause}. Restore the file, or remove that row."
        )

    def _decision(self, connection: sqlite3.Connection, case: _Case, row: Any) -> Row:
        source, target, toolchain, space, config_id, time_ms, run, taken, notes = row[2:11]
        config, config_digest = self._documents.get(config_id) or self._config(connection, config_id)
        record = StoredDecision(
            case[0],
            case[1],
            build_of({"source": source, "target": target, "toolchain": toolchain}),
            text_of("space", space),
            case[2],
            config,
            time_of(time_ms),
            text_of("run", run),
            text_of("taken", taken),
            NOTHING if notes is None else _mapping("notes", notes),
        )
        texts = "\0".join((source, target, toolchain, space, run, taken, notes or ""))
        return row[0], record, record_checksum(case[3], config_digest, b"", time_ms, None, texts)

    def _measurement(self, connection: sqlite3.Connection, case: _Case, row: Any) -> Row:
        config_id, context_id, status, time_ms, spread_ms, taken = row[2:8]
        config, config_digest = self._documents.get(config_id) or self._config(connection, config_id)
        context = self._contexts.get(context_id) or self._context(connection, context_id)
        build, arguments, run, notes, context_digest = context
        record = Measurement(
            case[0],
            case[1],
            build,
            case[2],
            config,
            "ok" if status == "ok" else status_of(status),
            time_of(time_ms),
            None if spread_ms is None else spread_of(spread_ms),
            arguments,
            run,
            "" if taken == "" else text_of("taken", taken),
            notes,
        )
        texts = f"{status}\0{taken}"
        return (
            row[0],
            record,
            record_checksum(case[3], config_digest, context_digest, time_ms, spread_ms, texts),
        )

    def _context(self, connection: sqlite3.Connection, number: int) -> tuple[Build, Any, str, Any, bytes]:
        fields, digest = _document(connection, "context", number)
        if type(fields) is not dict:
            raise Invalid("its context must be a JSON object")
        arguments, notes = (
            mapping_of(name, fields.get(name, {})) or NOTHING for name in ("arguments", "notes")
        )
        build, run = build_of(fields.get("build")), text_of("run", fields.get("run", ""))
        return self._contexts.setdefault(number, (build, arguments, run, notes, digest))

    def _config(self, connection: sqlite3.Connection, number: int) -> tuple[dict[str, Any], bytes]:
        config, digest = _document(connection, "config", number)
        return self._documents.setdefault(number, (mapping_of("config", config), digest))


def _document(connection: sqlite3.Connection, name: str, number: int) -> tuple[Any, bytes]:
    row = connection.execute("SELECT json, digest FROM documents WHERE id = ?", (number,)).fetchone()
    if not row:
        raise Invalid(f"its {name}, {number!r:.40}, is missing from the table documents")
    _require_digest(name, document_digest(value := _parsed(name, row[0])), row[1])
    return value, row[1]


def _require_digest(name: str, found: bytes, stored: object) -> None:
    if found != stored:
        raise Invalid(f"its {name} does not match its checksum, so the file is damaged or was edited")


def _mapping(name: str, text: object) -> dict[str, Any]:
    return mapping_of(name, _parsed(name, text))


def _parsed(name: str, text: object) -> Any:
    try:
        return json.loads(text_of(name, text))
    except RecursionError:
        raise Invalid(f"{name} {TooDeep()}") from None
    except ValueError as cause:
        raise Invalid(f"{name} is not JSON text ({cause})") from None

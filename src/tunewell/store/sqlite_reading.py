"""Reads a SQLite database without ever writing to it or beside it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunewell.core.errors import FormatError
from tunewell.core.records import Measurement, Problem, StoredDecision
from tunewell.store.sqlite_cursor import Cursor
from tunewell.store.sqlite_file import explained, structural_faults
from tunewell.store.sqlite_transactions import PrivateCopy, Transactions


class SqliteDatabase:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._copy: PrivateCopy | None = None

    def decisions(
        self, kernel: str | None = None, device: str | None = None, problem: Problem | None = None
    ) -> Iterator[StoredDecision]:
        return self._records("decisions", kernel, device, problem)

    def measurements(
        self, kernel: str | None = None, device: str | None = None, problem: Problem | None = None
    ) -> Iterator[Measurement]:
        return self._records("measurements", kernel, device, problem)

    def faults(self) -> list[FormatError]:
        """Damage that reading the records would not show, as in an index."""
        with self._reading() as transactions:
            return transactions.run(lambda connection: structural_faults(connection, self.path))

    def _records(
        self, table: str, kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[Any]:
        """A damaged index can hide rows, so a walk of a whole table is compared with the table itself."""
        is_whole = (kernel, device, problem) == (None, None, None)
        with self._reading() as transactions:

            def number(sql: str) -> Any:
                return transactions.run(lambda connection: connection.execute(sql).fetchone()[0]) or 0

            # Rows that writers add meanwhile get larger ids.
            last = number(f"SELECT max(rowid) FROM {table}") if is_whole else 0
            sum_of_ids = 0
            for batch in Cursor(self.path, table, kernel, device, problem).batches(transactions.run):
                for row, record, _ in batch:
                    sum_of_ids += row if row <= last else 0
                    yield record
            adding_up = f"SELECT total(rowid) FROM {table} NOT INDEXED WHERE rowid <= {last}"
            differs = is_whole and number(adding_up) != sum_of_ids
        if differs and (faults := self.faults()):  # With no fault, a writer has deleted rows meanwhile.
            raise faults[0]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Transactions]:
        with explained(self.path), contextlib.closing(Transactions(self.path, self._copy)) as transactions:
            try:
                yield transactions
            finally:
                self._copy = transactions.copy

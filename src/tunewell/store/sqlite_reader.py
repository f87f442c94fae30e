"""Reads a SQLite database without ever writing to it or beside it."""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tunewell.core.errors import FormatError
from tunewell.core.records import Build, Measurement, Problem
from tunewell.store.codec import AnyRecord
from tunewell.store.guard import file_guard
from tunewell.store.protocol import Database, Listing
from tunewell.store.sqlite_cursor import Cursor
from tunewell.store.sqlite_file import (
    companions,
    connect,
    explained,
    is_system_error,
    read_header,
    structural_faults,
)
from tunewell.store.sqlite_tables import problem_digest
from tunewell.store.whole_file import signature_of

Result = TypeVar("Result")

_LOCK_WAIT_SECONDS = 0.5
_MOST_WAIT_SECONDS = 10.0
_SHARED_LOCK = 510, 0x40000002  # The length and the start of the bytes that SQLite's readers lock.


class SqliteDatabase(Database):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._copy: PrivateCopy | None = None

    def lacks(self, problem: Problem) -> bool:
        sql, key = "SELECT id FROM problems WHERE digest = ?", [problem_digest(problem)]
        with self._reading() as transactions:
            return not transactions.run(lambda connection: connection.execute(sql, key).fetchall())

    def skim(self, kernels: Sequence[str], build: Build) -> Listing:
        from tunewell.store.sqlite_listing import skim

        with self._reading() as transactions:
            try:
                return transactions.run(lambda connection: skim(connection, kernels, build))
            except (ValueError, TypeError, RecursionError) as cause:
                raise FormatError(f"{self.path}: a row is damaged ({cause}). Restore the file.") from None

    def faults(self) -> list[FormatError]:
        """Damage that reading the records would not show, as in an index."""
        with self._reading() as transactions:
            return transactions.run(lambda connection: structural_faults(connection, self.path))

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        """A damaged index can hide rows, so a walk of a whole table is compared with the table itself."""
        table = "measurements" if kind is Measurement else "decisions"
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


class PrivateCopy(NamedTuple):
    state: object  # of the files that it was made from
    connection: sqlite3.Connection


class _Disturbed(Exception):
    """A writer has changed the files, or may have, so what was read cannot be trusted."""


class Transactions:
    """Those of one reading. `copy` is an earlier reading's, and is used if the files are as they were."""

    def __init__(self, path: Path, copy: PrivateCopy | None) -> None:
        self._path = path
        self._is_logged = read_header(path)[18] == 2  # Someone chose WAL mode.
        self.copy = copy if copy and copy.state == _state(path) else None
        self._direct: sqlite3.Connection | None = None
        self._inode: int | None = None

    def run(self, query: Callable[[sqlite3.Connection], Result]) -> Result:
        """`query` may be run again, if a writer came between."""
        deadline = time.monotonic() + _MOST_WAIT_SECONDS
        while time.monotonic() < deadline:
            with file_guard:
                if not self.copy:
                    inode = self._inode or self._path.stat().st_ino
                    try:
                        result = self._past_the_log(query) if self._is_logged else self._directly(query)
                        self._inode = inode
                        return result
                    except (sqlite3.Error, _Disturbed) as error:
                        if isinstance(error, sqlite3.Error) and not is_system_error(error):
                            raise
                    # A writer is at work, or was killed or stopped halfway, or the file system has no locks.
                    self._require_same_file()
                    self.copy = _recovered_copy(self._path)
                if self.copy:
                    return _in_transaction(self.copy.connection, query)
        raise TimeoutError(errno.ETIMEDOUT, "Writers kept the database busy", str(self._path))

    def close(self) -> None:
        if self._direct:
            with file_guard:
                self._direct.close()

    def _directly(self, query: Callable[[sqlite3.Connection], Result]) -> Result:
        self._direct = self._direct or connect(self._path, "mode=ro", _LOCK_WAIT_SECONDS)
        return _in_transaction(self._direct, query)

    def _past_the_log(self, query: Callable[[sqlite3.Connection], Result]) -> Result:
        """In WAL mode even a reader makes files, unless it promises SQLite that nothing will change.

        SQLite then keeps the pages that it has read, so the connection serves for one transaction only.
        """
        self._require_same_file()
        # Closing the connection would drop the lock, so it must outlast the check.
        with (
            contextlib.closing(connect(self._path, "mode=ro&immutable=1")) as connection,
            _unwritten(self._path),
        ):
            return _in_transaction(connection, query)

    def _require_same_file(self) -> None:
        """The ids that earlier transactions gave mean nothing in another file."""
        if self._inode not in (None, self._path.stat().st_ino):
            raise OSError(errno.ESTALE, "The database was replaced while it was read", str(self._path))


@contextlib.contextmanager
def _unwritten(path: Path) -> Iterator[None]:
    """Raises `_Disturbed` unless a database in WAL mode has no writer during the block.

    Every writer makes a log first, and none can delete it while a reader holds this lock.
    """
    import fcntl

    with open(path, "rb", buffering=0) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, *_SHARED_LOCK)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # Any other means that there are no locks here.
                raise _Disturbed from None
        before = signature_of(os.fstat(file.fileno()))
        if companions(path):
            raise _Disturbed
        try:
            yield
        finally:
            if companions(path) or signature_of(os.fstat(file.fileno())) != before:
                raise _Disturbed  # This replaces any error, which half of a change may have caused.


def _in_transaction(connection: sqlite3.Connection, query: Callable[[sqlite3.Connection], Result]) -> Result:
    connection.execute("BEGIN")
    try:
        return query(connection)
    finally:
        connection.rollback()


def _state(path: Path) -> object:
    try:
        files = [signature_of(each.stat()) for each in (path, *companions(path))]
    except FileNotFoundError:
        return object()
    return files, read_header(path)  # The header counts commits, which file times are too coarse to.


def _recovered_copy(path: Path) -> PrivateCopy | None:
    """A copy in which SQLite may undo an unfinished write. None if the files changed meanwhile."""
    import filecmp
    import shutil
    import tempfile

    state = _state(path)
    with tempfile.TemporaryDirectory(prefix="tunewell-") as folder:
        copies = {path: f"{folder}/copy"}
        copies |= {each: f"{folder}/copy-{each.name.rpartition('-')[2]}" for each in companions(path)}
        try:
            for original, copy in copies.items():
                shutil.copyfile(original, copy)
            still = all(filecmp.cmp(*pair, shallow=False) for pair in copies.items())
        except FileNotFoundError:
            return None
        if not still or state != _state(path):
            return None
        has_log = os.path.exists(f"{folder}/copy-wal")  # SQLite reads one only under locks.
        connection = connect(copies[path], "mode=rw" if has_log else "mode=rw&nolock=1")
        connection.execute("PRAGMA journal_mode = OFF")
    return PrivateCopy(state, connection)  # The open file outlives its name.

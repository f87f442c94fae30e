"""The SQLite store."""

from __future__ import annotations

import contextlib
import itertools
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from tunewell.core.records import Measurement, Problem, StoredDecision
from tunewell.store.codec import AnyRecord, Keep, Record, checked
from tunewell.store.guard import file_guard
from tunewell.store.protocol import Store
from tunewell.store.sqlite_cursor import Cursor
from tunewell.store.sqlite_file import (
    VERSION,
    companions,
    connect,
    explained,
    read_header,
    version_in,
)
from tunewell.store.sqlite_migration import migrate
from tunewell.store.sqlite_reader import SqliteDatabase
from tunewell.store.sqlite_tables import SCHEMA, insert
from tunewell.store.turns import Turn, in_turn

Result = TypeVar("Result")

LOCK_WAIT_SECONDS = 8.0
_LONGEST_HOLD_SECONDS = 1.0
_BUSY_POLL_SECONDS = 0.15  # A waiting SQLite tries again every 0.1 s.
_MIGRATED_BYTES_A_SECOND = 2e6  # On a slow machine.

_ORPHANS = (
    "DELETE FROM cases WHERE id NOT IN (SELECT case_id FROM decisions "
    "UNION SELECT case_id FROM measurements)",
    "DELETE FROM problems WHERE id NOT IN (SELECT problem_id FROM cases)",
    "DELETE FROM documents WHERE id NOT IN (SELECT config_id FROM decisions "
    "UNION SELECT config_id FROM measurements UNION SELECT context_id FROM measurements)",
)


class SqliteStore(SqliteDatabase, Store):
    """Changes the file in place where file locks work. Elsewhere it changes a copy, and swaps that in."""

    def add(self, measurements: Iterable[Measurement]) -> None:
        if fresh := list(map(checked, measurements)):
            self._write(lambda connection: insert(connection, fresh))

    def publish(self, decision: StoredDecision, *, supersede: bool = False) -> StoredDecision:
        offered = checked(decision)

        def offer(connection: sqlite3.Connection) -> StoredDecision:
            cursor = Cursor(self.path, "decisions", offered.kernel, offered.device, offered.problem)
            for row, standing, _ in itertools.chain(*cursor.batches(lambda query: query(connection))):
                if (standing.build, standing.space) == (offered.build, offered.space):
                    if not supersede:
                        return standing  # type: ignore[no-any-return]
                    connection.execute("DELETE FROM decisions WHERE rowid = ?", (row,))
            insert(connection, [offered])
            return decision

        return self._write(offer)

    def retain(self, keep: Keep) -> None:
        def delete(connection: sqlite3.Connection) -> None:
            rested = time.monotonic()

            def let_others_write() -> None:
                nonlocal rested
                if time.monotonic() - rested > _LONGEST_HOLD_SECONDS:
                    connection.commit()
                    time.sleep(_BUSY_POLL_SECONDS)
                    connection.execute("BEGIN IMMEDIATE")
                    rested = time.monotonic()

            for table in "measurements", "decisions":
                for batch in Cursor(self.path, table).batches(lambda query: query(connection)):
                    doomed = [(row,) for row, record, _ in batch if not keep(record)]
                    connection.executemany(f"DELETE FROM {table} WHERE rowid = ?", doomed)
                    let_others_write()
            for statement in _ORPHANS:
                connection.execute(statement)
                let_others_write()
            connection.commit()
            connection.execute("VACUUM")

        self._write(delete)

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        return super().select(kind, kernel, device, problem) if self.path.exists() else iter(())

    def _write(self, change: Callable[[sqlite3.Connection], Result]) -> Result:
        def migrate_and_change(connection: sqlite3.Connection) -> Result:
            migrate(connection, self.path)
            return change(connection)

        def write(turn: Turn) -> Result:
            if _locks_work(turn.path):
                with file_guard, contextlib.closing(connect(turn.path, "mode=rw", patience)) as connection:
                    return _committed(connection, migrate_and_change)
            try:
                return _write_copy(turn, migrate_and_change)
            except sqlite3.Error:
                turn.ticket.stat()  # If the turn was lost, that is the cause, and this starts another.
                raise

        patience = LOCK_WAIT_SECONDS
        if self.path.exists() and version_in(read_header(self.path)) < VERSION:
            # Another writer may be migrating it, which takes longer the larger it is.
            patience += self.path.stat().st_size / _MIGRATED_BYTES_A_SECOND
        with explained(self.path):
            return in_turn(self.path, write, rewrites=not _locks_work(self.path))


def write_new(path: Path, records: Iterable[Record]) -> None:
    """Make a database of checked records in a file that nobody else can see yet."""
    with explained(path), contextlib.closing(_unshared(path, "rwc")) as connection:
        connection.executescript(SCHEMA)
        _committed(connection, lambda _: insert(connection, records))


def settle(path: Path) -> None:
    """Undo a killed writer's half of a change. Its journal would damage a file that took this one's place."""
    if path.exists() and companions(path):
        options = "mode=rw" if _locks_work(path) else "mode=rw&nolock=1"
        with (
            explained(path),
            file_guard,
            contextlib.closing(connect(path, options, LOCK_WAIT_SECONDS)) as connection,
        ):
            connection.execute("PRAGMA journal_mode = DELETE")
            connection.execute("BEGIN EXCLUSIVE")
    elif not path.exists():
        for companion in companions(path):
            companion.unlink(missing_ok=True)


def _write_copy(turn: Turn, change: Callable[[sqlite3.Connection], Result]) -> Result:
    import shutil

    existed = turn.path.exists()
    turn.ticket.stat()  # A writer that lost its turn must not take a live writer's journal for a dead one's.
    settle(turn.path)
    if existed:
        with file_guard, open(turn.path, "rb") as old, open(turn.ticket, "r+b") as new:
            shutil.copyfileobj(old, new)
    with contextlib.closing(_unshared(turn.ticket, "rw")) as connection:
        if not existed:
            connection.executescript(SCHEMA)
        result = _committed(connection, change)
    turn.publish()
    return result


def _unshared(path: Path, mode: str) -> sqlite3.Connection:
    connection = connect(path, f"mode={mode}&nolock=1")
    for setting in "journal_mode = OFF", "synchronous = OFF", "cache_size = -32000":
        connection.execute(f"PRAGMA {setting}")
    return connection


def _committed(connection: sqlite3.Connection, change: Callable[[sqlite3.Connection], Result]) -> Result:
    connection.execute("BEGIN IMMEDIATE")
    result = change(connection)
    connection.commit()
    return result


def _locks_work(path: Path) -> bool:
    """Whether a lock on the file shuts out a second one. False if there is no file."""
    import fcntl
    import struct

    if not hasattr(fcntl, "F_OFD_SETLK"):  # Other kinds of lock cannot be tested within one process.
        return path.exists()
    # A byte that SQLite never locks, and that another process's test is unlikely to.
    request = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, int.from_bytes(os.urandom(3)), 1, 0)
    with contextlib.suppress(OSError), file_guard, open(path, "r+b") as first, open(path, "r+b") as second:
        fcntl.fcntl(first, fcntl.F_OFD_SETLK, request)
        try:
            fcntl.fcntl(second, fcntl.F_OFD_SETLK, request)
        except (BlockingIOError, PermissionError):
            return True
    return False

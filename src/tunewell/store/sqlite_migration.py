"""Brings a SQLite database of an earlier release up to today's version."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from tunewell.store.sqlite_cursor import Cursor
from tunewell.store.sqlite_file import structural_faults, version_of
from tunewell.store.sqlite_tables import CHECKSUM_COLUMN


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    """Within a write transaction, so the file changes wholly or not at all. `path` names it in errors."""
    if version_of(connection, path) == 1:
        _add_checksums(connection, path)


def _add_checksums(connection: sqlite3.Connection, path: Path) -> None:
    # A new checksum must not vouch for damage that can still be found.
    if faults := structural_faults(connection, path):
        raise faults[0]
    # Readers are shut out only once changed pages leave the cache, which may now take 512 MiB.
    connection.execute("PRAGMA cache_size = -524288")
    for table in "measurements", "decisions":
        connection.execute(f"ALTER TABLE {table} ADD COLUMN {CHECKSUM_COLUMN}")
        for batch in Cursor(path, table).batches(lambda query: query(connection)):
            checksums = [(checksum, row) for row, _, checksum in batch]
            connection.executemany(f"UPDATE {table} SET checksum = ? WHERE rowid = ?", checksums)
    connection.execute("PRAGMA user_version = 2")

"""What reading and writing a SQLite database share: its header, its connections and its errors."""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from tunewell.core.errors import FormatError, refuse_newer
from tunewell.store.guard import file_guard

APPLICATION_ID = int.from_bytes(b"tune")
VERSION = 2

_SYSTEM_ERRORS = {
    sqlite3.SQLITE_BUSY: errno.ETIMEDOUT,
    sqlite3.SQLITE_LOCKED: errno.ETIMEDOUT,
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_PERM: errno.EACCES,
    sqlite3.SQLITE_CANTOPEN: errno.EACCES,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_PROTOCOL: errno.EIO,
}


def connect(path: str | Path, options: str, wait_seconds: float = 0) -> sqlite3.Connection:
    escaped = "".join(f"%{byte:02x}" for byte in os.fsencode(os.path.abspath(path)))
    connection = sqlite3.connect(
        f"file:{escaped}?{options}",
        timeout=wait_seconds,
        isolation_level=None,
        check_same_thread=False,
        uri=True,
    )
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection


def companions(path: Path) -> list[Path]:
    """The files beside a database that SQLite needs to make it whole."""
    real = os.path.realpath(path)
    return [Path(real + suffix) for suffix in ("-journal", "-wal") if os.path.exists(real + suffix)]


def read_header(path: Path) -> bytes:
    """The first bytes of a database of ours. SQLite is never given any other file, which it might change."""
    with file_guard, open(path, "rb", buffering=0) as file:
        header = file.read(100)
    if len(header) < 100 or not header.startswith(b"SQLite format 3\0"):
        cause = "the SQLite header is cut short or damaged" if header else "the file is empty"
        raise FormatError(f"{path}: byte 0: {cause}. Delete or restore it.")
    if int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise FormatError(
            f"{path}: byte 68: is a SQLite file, but not a tunewell database. Name another file."
        )
    _require_known(version_in(header), path)
    # SQLite itself notices a missing page, but takes part of one for a whole one.
    if (size := path.stat().st_size) % 512 and not companions(path):
        raise FormatError(
            f"{path}: byte {size}: the file ends inside a page, so it is cut short. Restore it."
        )
    return header


def version_in(header: bytes) -> int:
    return int.from_bytes(header[60:64])


def version_of(connection: sqlite3.Connection, path: Path) -> int:
    """As this transaction sees it. A writer may have migrated the file since its header was read."""
    [(version,)] = connection.execute("PRAGMA user_version")
    _require_known(version, path)
    return int(version)


def _require_known(version: int, path: Path) -> None:
    refuse_newer(path, "the SQLite database", version, VERSION)
    if version < 1:
        raise FormatError(
            f"{path}: byte 60: there is no version {version} of the database. Restore the file."
        )


def structural_faults(connection: sqlite3.Connection, path: Path) -> list[FormatError]:
    """What SQLite's own checks find. They read the whole file."""
    checks = ("PRAGMA integrity_check(10)", "PRAGMA foreign_key_check")
    causes = [
        " ".join(str(row[0]).split())
        if len(row) == 1
        else f"{row[0]}, row {row[1]}: its {row[2]} row is missing"
        for sql in checks
        for row in connection.execute(sql)
    ]
    return [FormatError(f"{path}: {cause}. Restore the file.") for cause in causes if cause != "ok"]


def is_system_error(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _SYSTEM_ERRORS


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into an `OSError` or a `FormatError`."""
    try:
        yield
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if isinstance(error, sqlite3.Error) and is_system_error(error):
            cause = f"SQLite: {error}"
            # SQLite does not pass on the system's reason.
            if error.sqlite_errorcode == sqlite3.SQLITE_IOERR_WRITE:
                cause += " (a write failed, as at a disk quota or a limit on file size)"
            raise OSError(_SYSTEM_ERRORS[error.sqlite_errorcode & 0xFF], cause, str(path)) from None
        raise FormatError(
            f"{path}: its tables are damaged or cut short (SQLite: {error!s:.200}). "
            "Delete or restore the file."
        ) from None

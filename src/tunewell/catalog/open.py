"""Opens any path as a database, by what it holds. Imports wait, since a new process starts here."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from tunewell.core.errors import Error, FormatError, warn_once
from tunewell.core.text import decoded
from tunewell.store.codec import Report
from tunewell.store.folder import MARKER, RESULTS, FolderStore
from tunewell.store.protocol import Database, Store

SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")

# What a store that does not exist yet is taken for. Of the text files, only JSON can be one.
_KIND_BY_SUFFIX = {
    **dict.fromkeys(SQLITE_SUFFIXES, "sqlite"),
    **dict.fromkeys((".json", ".csv", ".tsv", ".gz", ".bz2", ".xz", ".zip"), "text"),
}
_ALSO_IN_A_HOME = frozenset({RESULTS, MARKER, "binaries", "pending", "misses", "peaks", "selectors"})


def open_store(path: str | os.PathLike[str]) -> Store:
    """The writable store at `path`. Nothing is made there before the first write."""
    path = Path(path)
    suffix = path.suffix.lower()
    kind = kind_of(path) or _KIND_BY_SUFFIX.get(suffix, "folder")
    if kind == "folder":
        return FolderStore(path)
    if kind == "sqlite":
        from tunewell.store.sqlite import SqliteStore

        return SqliteStore(path)
    if kind == "text" and (suffix == ".json" or decoded(_head(path)).lstrip().startswith("{")):
        from tunewell.store.json_file import JsonStore

        return JsonStore(path)
    raise Error(
        f"{path} cannot be the writable store, which is a .json file, a .db file or a folder. "
        "To only read it, list it in `databases`; or make a store of it with `tunewell convert`."
    )


def open_database(
    path: str | os.PathLike[str],
    *,
    kernel: str | None = None,
    device: str | None = None,
    names: Iterable[str] = (),
    report: Report | None = None,
) -> Database:
    """The database at `path`, only to be read: nothing in it or beside it is ever changed.

    `kernel` and `device` name what it leaves unsaid, and filter otherwise. `names` are the spellings to give
    a table's `problem.` and `config.` columns that differ from one only in case. `report` is told of each
    part that cannot be read while the rest can; without it, a folder's damaged file or a table's invalid
    time gives one warning, and any other damage is a `FormatError`.
    """
    path = Path(path)
    database = _open(path, tuple(names), report)
    if kernel is None and device is None:
        return database
    from tunewell.catalog.view import View

    return View(database, kernel, device)


def kind_of(path: Path) -> str | None:
    """`folder`, `sqlite`, `bundle`, or `text` for a file that is read whole. None if nothing is there."""
    if os.path.isdir(path):
        return "folder"
    if not os.path.exists(path):
        return None
    head = _head(path)
    if head.startswith(b"SQLite format 3\0"):
        # MIGraphX's cache is read whole, like its JSON forms. Its table is declared in the first page.
        return "text" if head[68:72] != b"tune" and b"problem_key" in _head(path, 1 << 16) else "sqlite"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "bundle"
    # What is left of a damaged one gets a better message from its own reader.
    looks_cut = b"SQLite format 3\0".startswith(head[:15]) or head.startswith(b"\0\0\0\0")
    return "sqlite" if looks_cut and path.suffix.lower() in SQLITE_SUFFIXES else "text"


def is_folder_database(path: Path) -> bool:
    names = [name for name in os.listdir(path) if not name.startswith(".")]
    if MARKER in names or _ALSO_IN_A_HOME.issuperset(names):
        return True
    # A `results` folder alone could be anyone's.
    return not (_ALSO_IN_A_HOME - {RESULTS}).isdisjoint(names)


def _open(path: Path, names: tuple[str, ...], report: Report | None) -> Database:
    def warn(fault: FormatError) -> None:
        advice = f"The rest is still used; `tunewell validate {path}` lists every fault."
        warn_once(("damaged", path), f"{fault} {advice}")

    kind = kind_of(path)
    if kind is None:
        raise FormatError(f"{path}: there is no such file or folder. Check the path of the database.")
    if kind == "folder":
        if not is_folder_database(path):
            from tunewell.formats.folders import ForeignFolder

            return ForeignFolder(path, names, report or warn)
        return FolderStore(path, report or warn)
    if kind == "sqlite":
        from tunewell.store.sqlite_reader import SqliteDatabase

        return SqliteDatabase(path)
    if kind == "bundle":
        from tunewell.catalog.bundle import Bundle

        return Bundle(path)
    from tunewell.formats.input_file import strictly
    from tunewell.formats.registry import TextDatabase

    return TextDatabase(path, names, report or strictly(warn))


def _head(path: Path, size: int = 72) -> bytes:
    if not os.path.isfile(path):  # Reading from a pipe would use it up.
        return b""
    from tunewell.store.guard import file_guard

    with file_guard, open(path, "rb", buffering=0) as file:
        return file.read(size)

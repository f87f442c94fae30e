"""Writes a whole folder database aside, and then swaps it in."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from tunewell.core.files import make_folder, mode_for, partial_beside
from tunewell.core.records import canonical
from tunewell.store.codec import Record
from tunewell.store.folder import RESULTS, SUFFIX, file_of, folder_of, write_marker
from tunewell.store.identity import PerObject
from tunewell.store.memory import MemoryStore

_RECORDS_IN_A_FILE = 50_000
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def replace_folder(root: Path, records: Iterable[Record], read_at_ns: int) -> None:
    """Make `records` the results of `root`. What is newer than `read_at_ns` stays, as does all else."""
    existed = root.exists()
    with partial_beside(root / RESULTS if existed else root) as draft:
        try:
            make_folder(draft.parent)
            draft.mkdir(mode_for(root))
            write_marker(draft)
            _fill(draft, MemoryStore(root, records))
            if not existed:
                draft.rename(root)
            elif not (root / RESULTS).exists():
                write_marker(root)
                (draft / RESULTS).rename(root / RESULTS)
            else:
                write_marker(root)
                _swap(draft / RESULTS, root / RESULTS)
                _rescue(draft / RESULTS, root / RESULTS, read_at_ns)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _fill(root: Path, content: MemoryStore) -> None:
    (root / RESULTS).mkdir()
    text_of = PerObject(canonical)
    for _, group in itertools.groupby(
        content.measurements(), lambda each: (*each[:2], text_of(each.problem))
    ):
        while batch := list(itertools.islice(group, _RECORDS_IN_A_FILE)):
            _put(root, batch)
    for decision in content.decisions():
        _put(root, [decision])


def _put(root: Path, records: Sequence[Record]) -> None:
    folder = folder_of(root, records[0])
    name, data = file_of(records)
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/{name}", "wb") as file:
        file.write(data)


def _swap(new: Path, old: Path) -> None:
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange is None or exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        # Not every file system can exchange two names in one step.
        aside = new.with_name("old")
        old.rename(aside)
        try:
            new.rename(old)
        except BaseException:
            aside.rename(old)
            raise
        aside.rename(new)


def _rescue(old: Path, new: Path, since_ns: int) -> None:
    """Carry over what running writers stored while the new results were being made."""
    for folder, _, names in os.walk(old):
        for path in (Path(folder, name) for name in names if name.endswith(SUFFIX)):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime_ns > since_ns:
                    target = new / path.relative_to(old)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    path.replace(target)
